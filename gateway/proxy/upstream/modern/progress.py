"""Keeps a call's progress rising over its input rounds."""

from typing import TypeGuard

from gateway.core.wire.codec import Json


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**53


class RisingProgress:
    """A modern server may count from the start in each round, but the client sees one request."""

    def __init__(self) -> None:
        self._highest: float | None = None
        self._offset: float = 0
        self._is_new_round = False

    def start_round(self) -> None:
        self._is_new_round = True

    def adjust(self, params: Json) -> Json | None:
        """None for a round's report of zero, which would repeat the last value."""
        if not _is_number(progress := params.get("progress")):
            return params
        if self._is_new_round and self._highest is not None and progress + self._offset <= self._highest:
            self._offset = self._highest
            if progress <= 0:
                return None
        self._is_new_round = False
        self._highest = max(progress + self._offset, self._highest or 0)
        if not self._offset:
            return params
        return params | {
            name: value + self._offset for name in ("progress", "total") if _is_number(value := params.get(name))
        }
