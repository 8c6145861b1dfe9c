"""A store that joins the gateways of one process, so that most tests of replicas need no Redis."""

import asyncio
from collections import deque

from gateway.cluster.store.base import Primary
from gateway.core.clock import Clock


class MemoryStore:
    is_up = True

    def __init__(self, clock: Clock | None = None) -> None:
        self._clock = clock or Clock()
        self._values: dict[str, tuple[bytes, float]] = {}
        self._queues: dict[str, tuple[deque[bytes], float]] = {}
        self._pushed = asyncio.Event()
        self._sweep_at = 0.0

    async def ping(self) -> None:
        """It is always there."""

    async def check(self) -> None:
        """It has all that is needed."""

    async def primary(self, key: str) -> Primary:
        return Primary()

    async def prompt_copies(self, key: str, copies: int) -> None:
        """It has none."""

    def _value(self, key: str) -> bytes | None:
        now = self._clock.now()
        if now >= self._sweep_at:
            self._sweep_at = now + 60
            self._values = {name: entry for name, entry in self._values.items() if entry[1] > now}
            self._queues = {name: entry for name, entry in self._queues.items() if entry[1] > now}
        value, expires = self._values.get(key, (None, 0.0))
        return value if expires > now else None

    def _queue(self, name: str) -> deque[bytes]:
        queue, expires = self._queues.get(name, (deque(), 0.0))
        return queue if expires > self._clock.now() else deque()

    async def get(self, key: str, extend: float | None = None) -> bytes | None:
        if (value := self._value(key)) is not None and extend is not None:
            await self.put(key, value, extend)
        return value

    async def put(self, key: str, value: bytes, ttl: float) -> bool:
        replaces = self._value(key) is not None
        self._values[key] = (value, self._clock.now() + ttl)
        return replaces

    async def swap(self, key: str, expected: bytes | None, value: bytes, ttl: float) -> bool:
        if matches := self._value(key) == expected:
            await self.put(key, value, ttl)
        return matches

    async def delete(self, key: str) -> None:
        self._values.pop(key, None)

    async def push(self, queue: str, item: bytes, ttl: float) -> None:
        (items := self._queue(queue)).append(item)
        self._queues[queue] = (items, self._clock.now() + ttl)
        self._pushed.set()
        self._pushed.clear()

    async def pop(self, queue: str, wait: float) -> bytes | None:
        try:
            async with asyncio.timeout(wait):
                while not self._queue(queue):
                    await self._pushed.wait()
        except TimeoutError:
            return None
        return self._queue(queue).popleft()

    async def retract(self, queue: str, item: bytes) -> bool:
        if is_waiting := item in self._queue(queue):
            self._queue(queue).remove(item)
        return is_waiting

    async def close(self) -> None:
        """Other gateways may still be using it."""
