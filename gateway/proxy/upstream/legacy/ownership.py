"""Whose question is it? Finds the call that asked a loose question, or says that this cannot be known.

A loose question comes on stdio or on the GET stream, and names no call. Its candidates are the calls that were
running when it came. The call that asked cannot end, so the others drop out as they end. Nothing here does I/O.

One assumption is made: a call that waits for an answer asks nothing else meanwhile. It is relied on only among
calls of one group, which have the same caller and needed the same scopes.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeVar

from gateway.core.clock import Clock, Timer

C = TypeVar("C")
Q = TypeVar("Q")

HOLD_SECONDS = 30.0
# With as many questions as candidates, only a call that asked twice lets another end. That shows at once, or never.
DEADLOCK_SECONDS = 0.5
# Questions that come this close together may be one call's.
BURST_SECONDS = 0.02
# How long a cancelled call may still ask, unless the server ends it sooner.
CANCELLED_SECONDS = 3.0
CANCELLED_SECONDS_ACROSS_GROUPS = 10.0


class Activity(Enum):
    RUNNING = auto()
    WAITING = auto()  # for an answer
    CANCELLED = auto()  # but perhaps still running on the server


class Ambiguity(Enum):
    """Why a question is refused."""

    NO_CALL = "no call that can have asked it is running"
    CANCELLED = "a call that was just cancelled may have asked it"
    LOST = "an earlier call whose connection failed may still be running (for up to timeouts.silence)"
    DEADLOCK = "several calls asked at the same time"
    TIMEOUT = f"several calls were still running after {HOLD_SECONDS:g} s"


@dataclass(slots=True)
class _TrackedCall:
    group: Hashable
    state: Activity


@dataclass(slots=True, eq=False)
class _HeldQuestion(Generic[C, Q]):
    question: Q
    candidates: set[C]
    # The candidates that were waiting for an answer when it came.
    waiting: set[C]
    arrived: float
    timer: Timer | None = None
    is_deadlocked: bool = False


class Ownership(Generic[C, Q]):
    """The calls of one session. Each loose question goes to `assign` or to `refuse`, unless it is withdrawn first."""

    def __init__(
        self, clock: Clock, assign: Callable[[C, Q], None], refuse: Callable[[Q, Ambiguity, set[C]], None]
    ) -> None:
        self._clock = clock
        self._assign = assign
        self._refuse = refuse
        self._calls: dict[C, _TrackedCall] = {}
        # When each cancelled call was cancelled, the earliest first.
        self._cancelled_at: dict[C, float] = {}
        self._held: list[_HeldQuestion[C, Q]] = []
        self._lost_call_until = -math.inf

    @property
    def held(self) -> list[Q]:
        return [held.question for held in self._held]

    @property
    def has_lost_call(self) -> bool:
        return self._clock.now() < self._lost_call_until

    def lost_call(self, seconds: float) -> None:
        """A call may run on for this long, and its end will not be seen. So it may have caused any loose message."""
        self._lost_call_until = self._clock.now() + seconds

    def running(self, call: C, group: Hashable) -> None:
        """The call's request, or an answer to it, is about to be sent."""
        self._calls[call] = _TrackedCall(group, Activity.RUNNING)

    def waiting(self, call: C, group: Hashable) -> None:
        self._calls[call] = _TrackedCall(group, Activity.WAITING)

    def cancelled(self, call: C, group: Hashable) -> None:
        """The gateway has let go of the call, and the server has not ended it."""
        self._forget_old_cancellations()
        self._calls[call] = _TrackedCall(group, Activity.CANCELLED)
        self._cancelled_at[call] = self._clock.now()
        for held in [held for held in self._held if call in held.candidates]:
            self._give_up(held, Ambiguity.CANCELLED)

    def ended(self, call: C) -> None:
        """The server has answered the call's request."""
        self._calls.pop(call, None)
        self._cancelled_at.pop(call, None)
        for held in self._held:
            held.candidates.discard(call)
            if held.candidates - held.waiting and self._is_one_group(held.candidates):
                held.candidates -= held.waiting
        if self._held:
            self._decide()

    def candidates(self) -> set[C]:
        """The calls that can have caused a message which arrives now."""
        self._forget_old_cancellations()
        recent = self._clock.now() - CANCELLED_SECONDS
        active = {call for call, tracked in self._calls.items() if tracked.state is Activity.RUNNING}
        active |= {call for call, since in self._cancelled_at.items() if since > recent}
        # With nothing running, the assumption has just failed, and any call that waits may be the one.
        active = active or {call for call, tracked in self._calls.items() if tracked.state is Activity.WAITING}
        groups = {self._calls[call].group for call in active}
        return active and active | {call for call, tracked in self._calls.items() if groups != {tracked.group}}

    def ask(self, question: Q, can_have_asked: Callable[[C], bool] = lambda call: True) -> None:
        candidates = set(filter(can_have_asked, self.candidates()))
        if self.has_lost_call:
            self._refuse(question, Ambiguity.LOST, candidates)
            return
        if any(self._calls[call].state is Activity.CANCELLED for call in candidates):
            # Such a call can end although it asked, so waiting would prove nothing.
            self._refuse(question, Ambiguity.CANCELLED, candidates)
            return
        waiting = {call for call in candidates if self._calls[call].state is Activity.WAITING}
        self._held.append(held := _HeldQuestion(question, candidates, waiting, self._clock.now()))
        if len(candidates) > 1:
            self._refuse_after(HOLD_SECONDS, held, Ambiguity.TIMEOUT)
        self._decide()

    def withdraw(self, question: Q) -> None:
        for held in [held for held in self._held if held.question is question]:
            self._remove(held)

    def _decide(self) -> None:
        while decided := next((held for held in self._held if len(held.candidates) <= 1), None):
            if not decided.candidates:
                self._give_up(decided, Ambiguity.NO_CALL)
                continue
            self._remove(decided)
            (owner,) = decided.candidates
            self._rule_out(owner, decided.arrived + BURST_SECONDS)
            self._assign(owner, decided.question)
        for held in self._held:
            blocking = sum(other.candidates <= held.candidates for other in self._held)
            if blocking >= len(held.candidates) and not held.is_deadlocked:
                held.is_deadlocked = True
                self._refuse_after(DEADLOCK_SECONDS, held, Ambiguity.DEADLOCK)

    def _rule_out(self, owner: C, waiting_since: float) -> None:
        """A call whose question was held has been waiting ever since, so the later questions are not its own."""
        for held in self._held:
            if held.arrived > waiting_since and len(held.candidates) > 1 and self._is_one_group(held.candidates):
                held.candidates.discard(owner)

    def _is_one_group(self, calls: set[C]) -> bool:
        return len({self._calls[call].group for call in calls}) == 1

    def _refuse_after(self, seconds: float, held: _HeldQuestion[C, Q], why: Ambiguity) -> None:
        if held.timer is not None:
            held.timer.cancel()
        held.timer = self._clock.call_later(seconds, lambda: self._give_up(held, why))

    def _give_up(self, held: _HeldQuestion[C, Q], why: Ambiguity) -> None:
        self._remove(held)
        self._refuse(held.question, why, held.candidates)

    def _remove(self, held: _HeldQuestion[C, Q]) -> None:
        self._held.remove(held)
        if held.timer is not None:
            held.timer.cancel()

    def _forget_old_cancellations(self) -> None:
        oldest = self._clock.now() - CANCELLED_SECONDS_ACROSS_GROUPS
        while self._cancelled_at and self._cancelled_at[call := next(iter(self._cancelled_at))] <= oldest:
            del self._calls[call], self._cancelled_at[call]
