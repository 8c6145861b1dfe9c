"""Opens only so many sessions at once, and refuses at once what it could not open in time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from gateway.config.sessions import SessionSettings
from gateway.exchange.clock import Clock
from gateway.exchange.faults import LimitFault

# How much the latest handshake counts in the average.
_WEIGHT = 0.1


class HandshakeQueue:
    """A server that gets more handshakes than it can finish serves none of them in time. This keeps it at its peak."""

    def __init__(self, settings: SessionSettings, clock: Clock) -> None:
        self._most = settings.max_opening
        # The other half is for the handshake itself, and for the call.
        self._longest_wait = settings.wait / 2
        self._clock = clock
        self._places = asyncio.Semaphore(self._most)
        self._admitted = 0
        self._usual_seconds = 0.0
        self._latest_start = 0.0

    def admit(self) -> None:
        """Raises a `LimitFault` if one more would wait too long. Else `leave` must follow."""
        if (ahead := self._admitted - self._most) >= 0:
            # While a server hangs no handshake ends, so the average alone would not show it.
            seconds = max(self._usual_seconds, self._clock.now() - self._latest_start if self._places.locked() else 0)
            if ahead * seconds / self._most > self._longest_wait:
                cause = f"{ahead} calls already wait for the server to open a session (sessions.max_opening)."
                raise LimitFault("session_cap", f"{cause} Try again later.", status=503)
        self._admitted += 1

    def leave(self) -> None:
        self._admitted -= 1

    @contextlib.asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        async with self._places:
            started = self._latest_start = self._clock.now()
            try:
                yield
            finally:
                seconds = self._clock.now() - started
                self._usual_seconds += (seconds - self._usual_seconds) * (_WEIGHT if self._usual_seconds else 1)
