"""Patterns for places in a recorded conversation, such as `result.content.*.text`."""

import glob
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from gateway.config.values import ConfigError

Place = tuple[str, ...]

_ROOTS = ("client", "params", "questions", "result", "error", "notifications")
_ANY_DEPTH = "**"


class Paths:
    """A pattern that starts with none of the conversation's own members matches at any depth."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._patterns = [_parse(pattern) for pattern in patterns]

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def match(self, place: Place) -> bool:
        return any(_matches(pattern, place) for pattern in self._patterns)


def spell(place: Place) -> str:
    """The pattern for exactly this place."""
    return ".".join(step.replace(".", r"\.") for step in place)


def last_name(pattern: str) -> str | None:
    """The name in which each matching place ends. None if the pattern ends in a wildcard."""
    last = _parse(pattern)[-1]
    return None if glob.has_magic(last) else last


def any_index(place: Place) -> Place:
    """The same place in every item of each list on the way."""
    return tuple("*" if step.isdigit() or not step else step for step in place)


def _parse(pattern: str) -> Place:
    dotted = re.sub(r"\[(\d+|\*)\]", r".\1", pattern.strip().removeprefix("$."))
    steps = tuple(step.replace(r"\.", ".") for step in re.split(r"(?<!\\)\.", dotted))
    if "" in steps:
        raise ConfigError(f"{pattern!r} is not a path: give names joined by dots, such as result.structuredContent.id")
    return steps if steps[0] in _ROOTS else (_ANY_DEPTH, *steps)


def _matches(pattern: Place, place: Place) -> bool:
    if not pattern:
        return not place
    if pattern[0] == _ANY_DEPTH:
        return any(_matches(pattern[1:], place[skipped:]) for skipped in range(len(place) + 1))
    if not place or not (place[0] == pattern[0] or fnmatchcase(place[0], pattern[0])):
        return False
    return _matches(pattern[1:], place[1:])
