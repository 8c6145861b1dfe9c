"""Many waits of the same length under one timer."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from gateway.core.clock import Clock, Timer

T = TypeVar("T", bound=Hashable)

# The event loop rounds to this, and would spin on a shorter wait.
_RESOLUTION_SECONDS = 0.001


class Deadlines(Generic[T]):
    """Calls `on_expiry` for each waiter that is not stopped within `seconds` of its start."""

    def __init__(self, seconds: float, clock: Clock, on_expiry: Callable[[T], object]) -> None:
        self._seconds = seconds
        self._clock = clock
        self._on_expiry = on_expiry
        # The earliest first.
        self._due: dict[T, float] = {}
        self._timer: Timer | None = None

    def start(self, waiter: T) -> None:
        self._due[waiter] = self._clock.now() + self._seconds
        if self._timer is None:
            self._timer = self._clock.call_later(self._seconds, self._expire)

    def stop(self, waiter: T) -> None:
        self._due.pop(waiter, None)

    def _expire(self) -> None:
        self._timer, now, expired = None, self._clock.now(), []
        for waiter, due in self._due.items():
            if due > now + _RESOLUTION_SECONDS:
                self._timer = self._clock.call_later(due - now, self._expire)
                break
            expired.append(waiter)
        for waiter in expired:
            del self._due[waiter]
            self._on_expiry(waiter)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
