"""Bounded copies of payloads, with no credentials, answers or `requestState`."""

import math
import sys
from typing import Any

from gateway.core.wire import codec
from gateway.telemetry.redaction.scrubber import HIDDEN, Scrubber

_DEEPEST = 32
_LONGEST_NUMBER = 100


class BoundedCopy:
    """Copies one payload until about `room` characters are used, so a large one costs no more than a small one.

    `cut_mark` stands where something was left out for lack of room. Of a string beyond `longest`, only the length is
    given, since showing its start means searching all of it for secrets.
    """

    def __init__(self, scrubber: Scrubber, room: int, cut_mark: str = "… [cut]", longest: int = sys.maxsize) -> None:
        self._scrubber = scrubber
        self._room = room
        self._cut_mark = cut_mark
        self._longest = longest

    def of(self, value: Any, depth: int = 0, *, is_schema: bool = False) -> Any:
        self._room -= 2
        if isinstance(value, str):
            value = value if len(value) <= self._longest else f"[a string of {len(value)} characters]"
            text = self._scrubber.excerpt(value, max(self._room, 0), self._cut_mark)
            self._room -= len(text)
            return text
        if isinstance(value, codec.LazyObject):
            return f"[an object of {len(value.text)} bytes]"
        if isinstance(value, codec.ExactNumber) and (not math.isfinite(value) or len(value.text) > _LONGEST_NUMBER):
            return self.of(value.text, depth)
        if not isinstance(value, dict | list):
            return HIDDEN if isinstance(value, int | float) and str(value) in self._scrubber.values else value
        if depth >= _DEEPEST:
            return "[nested too deeply]"
        members: list[tuple[Any, Any]] = []
        for name, item in value.items() if isinstance(value, dict) else (("", item) for item in value):
            if self._room <= 0:
                members.append((self._cut_mark, self._cut_mark))
                break
            shown = self.of(name, depth) if name else name
            # In a schema, `password` names a field and holds no value.
            if name and self._scrubber.is_secret_name(name) and not (is_schema and _is_plain_field(item)):
                members.append((shown, HIDDEN))
            else:
                members.append((shown, self.of(item, depth + 1, is_schema=name == "properties")))
        return dict(members) if isinstance(value, dict) else [item for _, item in members]


def _is_plain_field(value: object) -> bool:
    return isinstance(value, dict) and "type" in value and value.keys() <= {"type", "title", "description", "format"}
