"""Calls that may ask a loose question take turns, so that such a question usually has one candidate.

Most tools ask as they start. So a tool that has asked loosely runs alone until it asks or ends, and so does a tool's
first call, to find out. A call that outlasts its turn is a candidate for every later question, and waiting would gain
nothing more, so then all calls go. Whose question it is never depends on turns.
"""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, field

from gateway.core.bounded import drop_oldest
from gateway.core.clock import Clock, Timer, resolve

# A method, and the name of its tool or prompt. All resources count as one.
Tool = tuple[str, str | None]

TURN_SECONDS = 1.0
FIRST_TURN_SECONDS = 0.25
# Clients choose the names.
_MAX_TOOLS = 10_000


@dataclass(slots=True)
class ToolHabits:
    """What a route has learnt about its server's tools."""

    tried: dict[Tool, None] = field(default_factory=dict)
    asked: dict[Tool, None] = field(default_factory=dict)

    def length_of_turn(self, tool: Tool) -> float:
        if tool in self.asked:
            return TURN_SECONDS
        return 0 if tool in self.tried else FIRST_TURN_SECONDS


def remember(tools: dict[Tool, None], tool: Tool) -> None:
    tools[tool] = None
    drop_oldest(tools, keep=_MAX_TOOLS)


class Turns:
    """The turns on one session. A turn starts with a call's request, or with an answer to it."""

    def __init__(self, habits: ToolHabits, clock: Clock, longest_wait: float) -> None:
        self._habits = habits
        self._clock = clock
        self._longest_wait = longest_wait
        self._current: tuple[object, Tool, Timer] | None = None
        # For each call its tool, when it must go at the latest, and what it waits on.
        self._queue: OrderedDict[object, tuple[Tool, float, asyncio.Future[None]]] = OrderedDict()

    def take(self, call: object, tool: Tool) -> "asyncio.Future[None] | None":
        """Returns what to wait on, unless the call may go at once."""
        has_turn = self._current is not None and self._current[0] is call
        if has_turn or not self._longest_wait or not self._habits.length_of_turn(tool):
            return None
        if call not in self._queue:
            self._queue[call] = tool, self._clock.now() + self._longest_wait, asyncio.get_running_loop().create_future()
            self._start_next()
        return self._queue[call][2] if call in self._queue else None

    def end(self, call: object) -> None:
        """The call waits for an answer, or has ended."""
        if call in self._queue:
            resolve(self._queue.pop(call)[2])
        elif self._current is not None and self._current[0] is call:
            _, tool, timer = self._current
            timer.cancel()
            remember(self._habits.tried, tool)
            self._current = None
            self._start_next()

    def _start_next(self) -> None:
        while self._current is None and self._queue:
            call, (tool, _, go) = self._queue.popitem(last=False)
            resolve(go)
            if seconds := self._habits.length_of_turn(tool):
                if self._queue:
                    seconds = min(seconds, next(iter(self._queue.values()))[1] - self._clock.now())
                self._current = call, tool, self._clock.call_later(min(seconds, self._longest_wait), self._let_all_go)

    def _let_all_go(self) -> None:
        assert self._current is not None
        queue, self._queue = self._queue, OrderedDict()
        self.end(self._current[0])
        for _, _, go in queue.values():
            resolve(go)
