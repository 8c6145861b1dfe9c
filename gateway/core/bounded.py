"""Keeps a dictionary from growing without limit."""

from collections.abc import MutableMapping
from typing import Any


def drop_oldest(entries: MutableMapping[Any, Any], keep: int) -> None:
    """The oldest is the one that was inserted first, unless its owner has moved it to the end."""
    while len(entries) > keep:
        del entries[next(iter(entries))]
