"""Time, as something that tests can replace."""

import asyncio
import time
from collections.abc import Callable
from contextvars import Context
from typing import Any, Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    """Drives every limit that a user can set. Pauses of a few milliseconds for I/O use the event loop directly."""

    now = staticmethod(time.monotonic)

    def wall(self) -> float:
        """Seconds since the epoch, for times that leave the process."""
        return time.time()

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
