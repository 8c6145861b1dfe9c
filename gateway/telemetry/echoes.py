"""Finds the values of an answer, so that they can be hidden where a server repeats them."""

import json
import sys
from collections.abc import Collection, Iterator

from gateway.core.wire import mcp

# Shorter values would be found by chance in unrelated text.
_SHORTEST_VALUE = 4
_DEEPEST = 32


def values_in(
    answer: object, but: Collection[str] = (), depth: int = 0, *, longest: int = sys.maxsize
) -> Iterator[str]:
    """Yields each value as plain text and as JSON spells it. The members named in `but` are passed over.

    So are values that are longer than `longest`, and a list's items after that many.
    """
    if isinstance(answer, dict):
        answer = [
            value
            for name, value in answer.items()
            if name not in but and not (name == "action" and value in mcp.ELICIT_ACTIONS)
        ]
    if isinstance(answer, list):
        for item in answer[:longest] if depth < _DEEPEST else ():
            yield from values_in(item, but, depth + 1, longest=longest)
    elif answer is not None and not isinstance(answer, bool) and _SHORTEST_VALUE <= len(text := str(answer)) <= longest:
        yield from (text, json.dumps(text)[1:-1])
