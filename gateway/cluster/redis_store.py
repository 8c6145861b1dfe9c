"""The store on Redis 6.2 or later, or on Valkey."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from gateway.cluster.store import StoreDown
from gateway.config.cluster import StoreSettings
from gateway.config.values import ConfigError
from gateway.exchange.log import log

_MAX_CONNECTIONS = 32
_FROZEN_SECONDS = 0.5
_SWAP = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
return 1
"""
_PUSH = "redis.call('RPUSH', KEYS[1], ARGV[1]) return redis.call('PEXPIRE', KEYS[1], ARGV[2])"


def _milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))


class RedisStore:
    def __init__(self, settings: StoreSettings) -> None:
        assert settings.url is not None
        options: dict[str, Any] = {"password": settings.password} if settings.password else {}
        if settings.ca_file is not None:
            if not settings.url.startswith("rediss://") or not settings.ca_file.is_file():
                raise ConfigError(f"store.ca_file needs a rediss:// URL and a file that exists: {settings.ca_file}")
            options["ssl_ca_certs"] = str(settings.ca_file)
        try:
            pool = BlockingConnectionPool.from_url(
                settings.url,
                max_connections=_MAX_CONNECTIONS,
                retry=Retry(NoBackoff(), 0),  # a repeated push would be a repeated request
                socket_timeout=None,
                protocol=2,
                **options,
            )
        except ValueError:
            raise ConfigError("store.url is not a valid Redis URL") from None
        self.is_up = True
        self._redis = Redis.from_pool(pool)
        self._prefix = settings.prefix + ":"
        self._timeout = settings.timeout

    async def _run(self, operation: Callable[[], Awaitable[Any]], *, wait: float = 0, is_probe: bool = False) -> Any:
        if not self.is_up and not is_probe:
            raise StoreDown
        deadline = time.monotonic() + self._timeout + wait
        try:
            async with asyncio.timeout(self._timeout + wait):
                return await operation()
        except (RedisError, OSError) as error:
            if time.monotonic() > deadline + _FROZEN_SECONDS:
                raise StoreDown from None  # it was this process that stood still, and not the store
            if self.is_up:
                # Only the first words, because Redis may quote a command's arguments.
                log.warning("store_down", error=f"{type(error).__name__}: {str(error)[:120] or 'store.timeout passed'}")
            self.is_up = False
            raise StoreDown from None

    def _command(self, *words: str | bytes | float, wait: float = 0) -> Awaitable[Any]:
        return self._run(lambda: self._redis.execute_command(*words), wait=wait)  # type: ignore[no-untyped-call]

    async def ping(self) -> None:
        async def probe() -> None:
            if not self.is_up:  # idle connections may lead nowhere now, and each would cost another time-out
                await self._redis.connection_pool.disconnect(inuse_connections=False)
            await self._redis.ping()

        await self._run(probe, is_probe=True)
        if not self.is_up:
            log.info("store_up")
        self.is_up = True

    async def get(self, key: str, extend: float | None = None) -> bytes | None:
        words = (
            ("GET", self._prefix + key)
            if extend is None
            else ("GETEX", self._prefix + key, "PX", _milliseconds(extend))
        )
        value: bytes | None = await self._command(*words)
        return value

    async def put(self, key: str, value: bytes, ttl: float) -> bool:
        return (
            await self._run(lambda: self._redis.set(self._prefix + key, value, px=_milliseconds(ttl), get=True))
            is not None
        )

    async def swap(self, key: str, expected: bytes | None, value: bytes, ttl: float) -> bool:
        return bool(
            await self._command("EVAL", _SWAP, 1, self._prefix + key, expected or b"", value, _milliseconds(ttl))
        )

    async def delete(self, key: str) -> None:
        await self._command("DEL", self._prefix + key)

    async def push(self, queue: str, item: bytes, ttl: float) -> None:
        await self._command("EVAL", _PUSH, 1, self._prefix + queue, item, _milliseconds(ttl))

    async def pop(self, queue: str, wait: float) -> bytes | None:
        popped = await self._command("BLPOP", self._prefix + queue, wait, wait=wait)
        return None if popped is None else bytes(popped[1])

    async def retract(self, queue: str, item: bytes) -> bool:
        return bool(await self._command("LREM", self._prefix + queue, 1, item))

    async def close(self) -> None:
        await self._redis.aclose()
