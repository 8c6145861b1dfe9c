"""The differences between two JSON values."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from gateway.migration.paths import Paths, Place
from gateway.migration.recording.conversation import REDACTED
from gateway.wire import codec

ABSENT: Any = object()


@dataclass(slots=True, frozen=True)
class Change:
    """One place at which two JSON values differ."""

    place: Place
    recorded: Any
    replayed: Any


class Differ:
    """Lists the changes between two JSON values, apart from those that are ignored."""

    def __init__(self, paths: Iterable[str] = (), patterns: Iterable[re.Pattern[str]] = ()) -> None:
        self._ignored = Paths(paths)
        self._patterns = list(patterns)

    def changes(self, recorded: Any, replayed: Any, place: Place) -> Iterator[Change]:
        if self._ignored and self._ignored.match(place):
            return
        if isinstance(recorded, dict) and isinstance(replayed, dict):
            for key in recorded | replayed:
                yield from self.changes(recorded.get(key, ABSENT), replayed.get(key, ABSENT), (*place, key))
        elif isinstance(recorded, list) and isinstance(replayed, list):
            for index in range(max(len(recorded), len(replayed))):
                yield from self.changes(_item(recorded, index), _item(replayed, index), (*place, str(index)))
        elif isinstance(recorded, str) and isinstance(replayed, str):
            yield from self._in_text(recorded, replayed, place)
        elif not (recorded == REDACTED and replayed is not ABSENT) and not _same_scalar(recorded, replayed):
            yield Change(place, recorded, replayed)

    def _in_text(self, recorded: str, replayed: str, place: Place) -> Iterator[Change]:
        if recorded == replayed:
            return
        if (old := _as_json(recorded)) is not None and (new := _as_json(replayed)) is not None:
            yield from self.changes(old, new, place)
        elif not _fits(self._masked(recorded), self._masked(replayed)):
            yield Change(place, recorded, replayed)

    def _masked(self, text: str) -> str:
        for pattern in self._patterns:
            text = pattern.sub("\0", text)
        return text


def _item(items: list[Any], index: int) -> Any:
    return items[index] if index < len(items) else ABSENT


def _same_scalar(first: Any, second: Any) -> bool:
    if not all(isinstance(value, int | float) and not isinstance(value, bool) for value in (first, second)):
        return first is second
    spelt = [codec.dumps_text(value) for value in (first, second)]
    try:
        return Decimal(spelt[0]) == Decimal(spelt[1])
    except InvalidOperation:  # an exponent beyond any limit
        return spelt[0] == spelt[1]


def _as_json(text: str) -> Any:
    """Tools return JSON as text, and its layout is the SDK's choice."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        value = codec.loads(text.encode(errors="replace"))
    except codec.InvalidJsonError:
        return None
    return None if codec.nests_deeper_than(50, value) else value


def _fits(recorded: str, replayed: str) -> bool:
    """What was redacted stands for any text."""
    if REDACTED not in recorded:
        return recorded == replayed
    first, *middle, last = recorded.split(REDACTED)
    position, end = len(first), len(replayed) - len(last)
    if position > end or not replayed.startswith(first) or not replayed.endswith(last):
        return False
    for part in middle:
        if (found := replayed.find(part, position, end)) < 0:
            return False
        position = found + len(part)
    return True
