"""Calls that may ask a loose question take turns, so that such a question usually has one candidate.

Turns only make refusals rare. Whose question it is never depends on them. Nothing here does I/O.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from gateway.core.clock import Clock, Timer
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.proxy.upstream.legacy.ownership import CANCELLED_SECONDS

C = TypeVar("C")
# A method, and the name of its tool or prompt. All resources count as one.
Tool = tuple[str, str | None]

# A call that neither asks nor ends gives up its turn after this.
TURN_SECONDS = 5.0
# On a route that has never asked loosely: how long a tool's first call holds the others up.
FIRST_CALL_SECONDS = 1.0
# A first call that waits behind another goes a little before the rest, so that it can still ask alone.
_HEAD_START_SECONDS = 0.25
_MAX_NAMES = 10_000


class ToolHabits:
    """What a route has learnt about which of its server's tools may ask loosely."""

    def __init__(self) -> None:
        self.has_asked_loosely = False
        self.has_seen_list = False
        self.tried: set[Tool] = set()
        self._asked: set[Tool] = set()
        self._read_only: set[Tool] = set()

    def note_loose_question(self, suspects: set[Tool]) -> None:
        self.has_asked_loosely = True
        for tool in suspects:
            _remember(self._asked, tool)

    def note_list(self, page: Json) -> None:
        self.has_seen_list = True
        tools = page.get("tools")
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and isinstance(name := tool.get("name"), str):
                self._read_only.discard((mcp.CALL_TOOL, name))
                if jsonrpc.object_at(tool, "annotations").get("readOnlyHint") is True:
                    _remember(self._read_only, (mcp.CALL_TOOL, name))

    def may_ask(self, tool: Tool) -> bool:
        return tool in self._asked or (tool[0] == mcp.CALL_TOOL and tool not in self._read_only)


def _remember(tools: set[Tool], tool: Tool) -> None:
    if len(tools) >= _MAX_NAMES:  # clients choose the names
        tools.pop()
    tools.add(tool)


@dataclass(slots=True)
class _Turn:
    tool: Tool
    until: float


@dataclass(slots=True)
class _QueuedCall:
    tool: Tool
    since: float
    go: Callable[[], object]


class Turns(Generic[C]):
    """The turns on one session. A turn lasts from a call's start, or from an answer, until it asks or ends."""

    def __init__(self, habits: ToolHabits, clock: Clock, longest_wait: float) -> None:
        self._habits = habits
        self._clock = clock
        self._longest_wait = longest_wait
        self._turns: dict[C, _Turn] = {}
        # Until when each cancelled call may still ask, the earliest first.
        self._cancelled: dict[C, float] = {}
        self._queue: dict[C, _QueuedCall] = {}
        self._timer: Timer | None = None

    @property
    def _is_empty(self) -> bool:
        return not (self._turns or self._queue or self._cancelled)

    def before_request(self, call: C, tool: Tool, go: Callable[[], object]) -> None:
        """Calls `go` once the request may be sent, which is usually at once."""
        if self._is_empty and not self._length_of_turn(tool):
            go()
        else:
            self._queue[call] = _QueuedCall(tool, self._clock.now(), go)
            self.advance()

    def before_answer(self, call: C, tool: Tool, go: Callable[[], object]) -> None:
        if call in self._turns or not self._habits.has_asked_loosely:
            go()
        else:
            self.before_request(call, tool, go)

    def end(self, call: C) -> None:
        """The call waits for an answer, or has ended."""
        if self._is_empty:
            return
        self._queue.pop(call, None)
        self._cancelled.pop(call, None)
        if (turn := self._turns.pop(call, None)) is not None:
            _remember(self._habits.tried, turn.tool)
        self.advance()

    def cancelled(self, call: C) -> None:
        """While the call may still ask, any loose question would be refused, so the next turn waits for that."""
        self._queue.pop(call, None)
        self._turns.pop(call, None)
        self._cancelled[call] = self._clock.now() + CANCELLED_SECONDS
        self.advance()

    def advance(self) -> None:
        """Lets the calls go whose wait is over, in the order of their arrival."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        now = self._clock.now()
        while self._cancelled and self._cancelled[oldest := next(iter(self._cancelled))] <= now:
            del self._cancelled[oldest]
        for call in [call for call, turn in self._turns.items() if turn.until <= now]:
            _remember(self._habits.tried, self._turns.pop(call).tool)
        ready, starts = [], []
        for call, queued in list(self._queue.items()):
            length = self._length_of_turn(queued.tool)
            if (start := self._earliest_start(queued, takes_turn=length > 0)) > now:
                starts.append(start)
                continue
            ready.append(self._queue.pop(call))
            if length:
                self._turns[call] = _Turn(queued.tool, now + length)
        if starts:
            self._timer = self._clock.call_later(min(starts) - now, self.advance)
        for queued in ready:
            queued.go()

    def _length_of_turn(self, tool: Tool) -> float:
        if self._habits.has_asked_loosely:
            return TURN_SECONDS if self._habits.may_ask(tool) else 0
        is_first_call = tool not in self._habits.tried and all(turn.tool != tool for turn in self._turns.values())
        return FIRST_CALL_SECONDS if is_first_call else 0

    def _earliest_start(self, queued: _QueuedCall, *, takes_turn: bool) -> float:
        start = max((turn.until for turn in self._turns.values()), default=0.0)
        if not self._habits.has_asked_loosely:
            start = min(start, queued.since + FIRST_CALL_SECONDS - (_HEAD_START_SECONDS if takes_turn else 0))
        elif not takes_turn:
            return 0
        if takes_turn:
            start = max(start, next(reversed(self._cancelled.values()), 0))
        return min(start, queued.since + self._longest_wait)
