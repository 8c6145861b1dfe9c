"""Ends calls that their server has gone silent on. One timer serves all calls, which keeps a call cheap."""

import asyncio

from gateway.core.clock import Clock, Timer
from gateway.core.exchange.call import Call
from gateway.core.exchange.question import Question

_TICK_SECONDS = 1.0


class Watchdog:
    """Checks the `SilenceTimer` of every running call once a second."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._deadlines: dict[SilenceTimer, float] = {}
        self._tick: Timer | None = None

    def expect(self, silence: "SilenceTimer", within: float) -> None:
        self._deadlines[silence] = self.clock.now() + within
        if self._tick is None:
            self._tick = self.clock.call_later(min(_TICK_SECONDS, within), self._check)

    def forget(self, silence: "SilenceTimer") -> None:
        self._deadlines.pop(silence, None)

    def _check(self) -> None:
        now = self.clock.now()
        for silence in [silence for silence, deadline in self._deadlines.items() if deadline <= now]:
            del self._deadlines[silence]
            silence.expire()
        self._tick = self.clock.call_later(_TICK_SECONDS, self._check) if self._deadlines else None


class SilenceTimer:
    """Cancels the current call if its server says nothing for `limit` seconds. It pauses while a question is open."""

    def __init__(self, watchdog: Watchdog, call: Call, limit: float) -> None:
        self.limit = limit
        self.has_expired = False
        self._watchdog = watchdog
        self._call = call
        self._task = asyncio.current_task()
        self._open_questions = 0
        self._is_over = False
        self._allowed_until = 0.0
        watchdog.expect(self, limit)

    def sign_of_life(self) -> None:
        if not self._open_questions and not self._is_over:
            allowed = self._allowed_until and max(0.0, self._allowed_until - self._watchdog.clock.now())
            self._watchdog.expect(self, allowed + self.limit)

    def allow(self, seconds: float) -> None:
        """Silence starts to count only after this long, because a person acts at a URL or a task runs."""
        self._allowed_until = max(self._allowed_until, self._watchdog.clock.now() + seconds)
        self.sign_of_life()

    def pause_for(self, question: Question) -> None:
        question.when_settled(self._question_settled)
        self._open_questions += 1
        self._watchdog.forget(self)

    def _question_settled(self, _answer: object) -> None:
        self._open_questions -= 1
        self.sign_of_life()

    def expire(self) -> None:
        if self._call.is_task:
            return  # a task may be silent for its whole life, which `timeouts.task_ttl` limits
        self.has_expired = True
        if self._task is not None:
            self._task.cancel()

    def caused_cancellation(self) -> bool:
        return self.has_expired and self._task is not None and not self._task.uncancel()

    def end(self) -> None:
        self._is_over, self._task = True, None
        self._watchdog.forget(self)
