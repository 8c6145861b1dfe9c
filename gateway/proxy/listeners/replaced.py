"""Closes what a reload has replaced, once the requests that began with it have had time to end."""

import asyncio
from typing import Protocol

from gateway.core.background import spawn_into
from gateway.core.clock import Clock, resolve

_GRACE_SECONDS = 300.0


class Closable(Protocol):
    async def close(self) -> None: ...


class ReplacedParts:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting: set[asyncio.Task[None]] = set()

    def close_later(self, *parts: Closable) -> None:
        for part in parts:
            spawn_into(self._waiting, self._close(part))

    async def _close(self, part: Closable) -> None:
        await self._clock.wait(_GRACE_SECONDS, self._stopping)
        await part.close()

    async def close(self) -> None:
        resolve(self._stopping)
        await asyncio.gather(*self._waiting)
