"""Time that passes only when a test says so."""

import asyncio
import heapq
import itertools
import time

from gateway.core.clock import Clock


class _Timer:
    def __init__(self, callback):
        self.callback = callback

    def cancel(self):
        self.callback = None


class ManualClock(Clock):
    def __init__(self):
        self._now = 1000.0
        self._epoch = time.time() - self._now
        self._timers = []
        self._order = itertools.count()

    def now(self):
        return self._now

    def wall(self):
        return self._epoch + self._now

    def call_later(self, delay, callback):
        timer = _Timer(callback)
        if delay <= 0:
            asyncio.get_running_loop().call_soon(lambda: timer.callback and timer.callback())
        else:
            heapq.heappush(self._timers, (self._now + delay, next(self._order), timer))
        return timer

    def has_timer(self, delay):
        """Whether something waits for exactly this long from now: the sign that a wait has begun."""
        return any(timer.callback and abs(due - self._now - delay) < 1e-6 for due, _, timer in self._timers)

    async def advance(self, seconds):
        """Fires the timers that fall due, in order. It does not wait for I/O that they start."""
        end = self._now + seconds
        while self._timers and self._timers[0][0] <= end:
            due, _, timer = heapq.heappop(self._timers)
            if timer.callback is not None:
                self._now = max(self._now, due)
                timer.callback()
                for _ in range(5):
                    await asyncio.sleep(0)
        self._now = end
