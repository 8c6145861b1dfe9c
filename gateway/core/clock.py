"""Time, as something that tests can replace, and many waits of the same length under one timer."""

import asyncio
import time
from collections.abc import Callable, Hashable
from contextvars import Context
from email.utils import parsedate_to_datetime
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T", bound=Hashable)

# The event loop rounds to this, and would spin on a shorter wait.
_RESOLUTION_SECONDS = 0.001


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    """Drives every limit that a user can set. Pauses of a few milliseconds for I/O use the event loop directly."""

    now = staticmethod(time.monotonic)

    def wall(self) -> float:
        """Seconds since the epoch, for times that leave the process."""
        return time.time()

    def seconds_until(self, retry_after: str) -> float:
        """Reads a `Retry-After` header, which is a number of seconds or a date. Anything else means no wait."""
        try:
            if retry_after.replace(".", "", 1).isdecimal():
                return float(retry_after)
            return max(0.0, parsedate_to_datetime(retry_after).timestamp() - self.wall())
        except (ValueError, OverflowError):
            return 0.0

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        """A timer may serve other calls than the one that sets it, so its log lines do not name that call."""
        return asyncio.get_running_loop().call_later(delay, callback, context=Context())

    async def sleep(self, delay: float) -> None:
        await self.wait(delay)

    async def wait(self, timeout: float, *futures: "asyncio.Future[Any]") -> bool:
        """Whether one of the futures finished in time. It never cancels them."""
        alarm = asyncio.get_running_loop().create_future()
        timer = self.call_later(timeout, lambda: resolve(alarm))
        try:
            await asyncio.wait([alarm, *futures], return_when=asyncio.FIRST_COMPLETED)
        finally:
            timer.cancel()
        return any(future.done() for future in futures)


def resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


def back_off(attempt: int, *, first: float = 0.1, most: float = 5.0) -> float:
    return min(most, first * (1 << min(attempt, 20)))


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
