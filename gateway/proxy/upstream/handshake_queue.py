"""Opens only so many sessions at once, and refuses at once what it could not open in time."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator

from gateway.config.sessions import SessionSettings
from gateway.config.upstream import TimeoutSettings
from gateway.core.clock import Clock
from gateway.core.exchange.faults import LimitFault

# How much the latest handshake counts in the average.
_WEIGHT = 0.1


class HandshakeQueue:
    """A server that gets more handshakes than it can finish serves none of them in time. This keeps it at its peak."""

    def __init__(self, settings: SessionSettings, timeouts: TimeoutSettings, clock: Clock) -> None:
        self._timeouts = timeouts
        self._most = settings.max_opening
        # The other half is for the handshake itself, and for the call.
        self._longest_wait = settings.wait / 2
        self._clock = clock
        self._places = asyncio.Semaphore(self._most)
        self._admitted = 0
        self._usual_seconds = 0.0
        self._latest_starts: deque[float] = deque(maxlen=self._most)

    def admit(self) -> None:
        """Raises a `LimitFault` if one more would wait too long. Else `leave` must follow."""
        if (ahead := self._admitted - self._most) >= 0:
            # The average knows only the handshakes that have ended, so it lags when a server slows down or hangs.
            latest_turnover = self._clock.now() - self._latest_starts[0] if self._places.locked() else 0
            seconds = max(self._usual_seconds, latest_turnover)
            if ahead * seconds / self._most > self._longest_wait:
                cause = f"{ahead} calls already wait for the server to open a session (sessions.max_opening)."
                raise LimitFault("session_cap", f"{cause} Try again later.", status=503)
        self._admitted += 1

    def leave(self) -> None:
        self._admitted -= 1

    @contextlib.asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        queued = self._clock.now()
        async with self._places:
            # A burst is admitted before the server's pace is known. A hung server would hold it for very long.
            if self._clock.now() - queued >= self._timeouts.startup:
                cause = f"The server began no session for this call within {self._timeouts.startup:g} s"
                raise LimitFault("session_cap", f"{cause} (sessions.max_opening). Try again later.", status=503)
            self._latest_starts.append(started := self._clock.now())
            try:
                yield
            finally:
                seconds = self._clock.now() - started
                self._usual_seconds += (seconds - self._usual_seconds) * (_WEIGHT if self._usual_seconds else 1)
