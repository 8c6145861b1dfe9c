"""Learns which tools ask one question at a time, so that their rounds need not wait for a second. No I/O and no time.

A wrong guess costs one more round: a question that misses a round goes out in the next.
"""

from gateway.core.bounded import drop_oldest
from gateway.core.exchange.call import Call

_ROUNDS_TO_LEARN = 3
_MAX_TOOLS = 10_000


class LoneAskers:
    """What a route has seen of its tools, prompts and resources. Each is kept as a hash, since clients choose names."""

    def __init__(self) -> None:
        # How many rounds each has had. None, for good, once it has had two questions open at once.
        self._rounds: dict[int, int | None] = {}

    def __contains__(self, call: Call) -> bool:
        return (self._rounds.get(_key_of(call)) or 0) >= _ROUNDS_TO_LEARN

    def note_round(self, call: Call) -> None:
        if (rounds := self._rounds.get(_key_of(call), 0)) is not None:
            self._remember(call, rounds + 1)

    def note_second_question(self, call: Call) -> None:
        self._remember(call, None)

    def _remember(self, call: Call, rounds: int | None) -> None:
        self._rounds[_key_of(call)] = rounds
        drop_oldest(self._rounds, keep=_MAX_TOOLS)


def _key_of(call: Call) -> int:
    return hash((call.method, call.name))
