"""Ends calls that their server has gone silent on. One timer serves all calls, which keeps a call cheap."""

import asyncio

from gateway.exchange.clock import Clock, Timer

_TICK_SECONDS = 1.0


class Watchdog:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._deadlines: dict[Vigil, float] = {}
        self._tick: Timer | None = None

    def expect(self, vigil: "Vigil", within: float) -> None:
        self._deadlines[vigil] = self.clock.now() + within
        if self._tick is None:
            self._tick = self.clock.call_later(min(_TICK_SECONDS, within), self._check)

    def forget(self, vigil: "Vigil") -> None:
        self._deadlines.pop(vigil, None)

    def _check(self) -> None:
        now = self.clock.now()
        for vigil in [vigil for vigil, deadline in self._deadlines.items() if deadline <= now]:
            del self._deadlines[vigil]
            vigil.expire()
        self._tick = self.clock.call_later(_TICK_SECONDS, self._check) if self._deadlines else None


class Vigil:
    """The watch over the current task's call. It rests while a person has a question."""

    __slots__ = ("_allowed_until", "_is_over", "_open_questions", "_task", "_watchdog", "has_expired", "limit")

    def __init__(self, watchdog: Watchdog, limit: float) -> None:
        self.limit = limit
        self.has_expired = False
        self._watchdog = watchdog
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

    def question_opened(self) -> None:
        self._open_questions += 1
        self._watchdog.forget(self)

    def question_settled(self) -> None:
        self._open_questions -= 1
        self.sign_of_life()

    def expire(self) -> None:
        self.has_expired = True
        if self._task is not None:
            self._task.cancel()

    def caused_cancellation(self) -> bool:
        return self.has_expired and self._task is not None and not self._task.uncancel()

    def end(self) -> None:
        self._is_over, self._task = True, None
        self._watchdog.forget(self)
