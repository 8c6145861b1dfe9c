"""What replicas write to the store: JSON, with a version, sealed to its key."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from gateway.cluster.store.base import Store, StoreDown
from gateway.cluster.store.old_forms import in_current_form
from gateway.core.background import spawn_into
from gateway.core.exchange.faults import Fault
from gateway.core.log import log
from gateway.core.wire import codec
from gateway.core.wire.codec import Json
from gateway.core.wire.sealing import BrokenSealError, Sealer

VERSION = 1
# A larger result is kept only by the replica that got it.
MAX_KEPT_BYTES = 4 * 2**20
# Results may fill this share of a store that has a memory limit. The rest is for approvals and relayed messages.
_SHARE_FOR_RESULTS = 0.5
# A result this small is not worth asking the store about its memory.
_SMALL_BYTES = 4096
_LARGE_WRITES_AT_ONCE = 4
_MAX_SWAP_ATTEMPTS = 20
_MAX_BACKGROUND_WRITES = 10_000


class UnreadableRecord(Fault):
    def __init__(self) -> None:
        cause = "A record in the store cannot be opened. All replicas must share MCP_GATEWAY_STATE_KEYS."
        super().__init__("store_record", cause)


def seal_record(sealer: Sealer, key: str, value: Json) -> bytes:
    return sealer.seal(f"store.{key}", codec.dumps({**value, "v": VERSION})).encode()


def open_record(sealer: Sealer, key: str, raw: bytes) -> Json:
    try:
        value: Json = codec.loads(sealer.open(f"store.{key}", raw.decode(errors="replace")))
    except BrokenSealError:
        raise UnreadableRecord from None
    if value.pop("v") > VERSION:
        raise Fault("store_record", "A record in the store was written by a newer gateway. Try again.", status=503)
    return value


class Records:
    """Reads and writes sealed records in the store."""

    def __init__(self, store: Store, sealer: Sealer) -> None:
        self.store = store
        self._sealer = sealer
        self._seal_header = sealer.seal("", b"").rpartition(".")[0].encode()
        self._writes: set[asyncio.Task[Any]] = set()
        self._large_writes = asyncio.Semaphore(_LARGE_WRITES_AT_ONCE)
        self._has_warned = False

    def _open(self, key: str, raw: bytes) -> Json:
        return in_current_form(key, open_record(self._sealer, key, raw))

    async def read(self, key: str, extend: float | None = None) -> Json | None:
        """A record whose time to live is extended may outlive its state key, so it is sealed again with the first."""
        if (raw := await self.store.get(key, extend)) is None:
            return None
        value = self._open(key, raw)
        if extend is not None and not raw.startswith(self._seal_header):
            await self.store.swap(key, raw, seal_record(self._sealer, key, value), extend)
        return value

    async def write(self, key: str, value: Json, ttl: float) -> None:
        await self.store.put(key, seal_record(self._sealer, key, value), ttl)

    async def write_result(self, key: str, value: Json, size: int, ttl: float) -> None:
        """For a copy of what this replica still has. It is left out if approvals may need the room."""
        if size <= _SMALL_BYTES:
            await self.write(key, value, ttl)
            return
        async with self._large_writes:
            if (await self.store.primary(key)).fullness < _SHARE_FOR_RESULTS:
                await self.write(key, value, ttl)
            elif not self._has_warned:
                self._has_warned = True
                log.warning("store_half_full", error="Large results will not outlive this replica until there is room.")

    async def update(self, key: str, change: Callable[[Json | None], Json | None], ttl: float) -> Json | None:
        """Changes a record atomically, and returns it as it now is.

        `change` may run several times. It returns None to leave the record alone.
        """
        for _ in range(_MAX_SWAP_ATTEMPTS):
            raw = await self.store.get(key)
            current = None if raw is None else self._open(key, raw)
            changed = change(current)
            if changed is None or changed == current:
                return current
            if await self.store.swap(key, raw, seal_record(self._sealer, key, changed), ttl):
                return changed
        raise StoreDown

    def in_background(self, write: Coroutine[Any, Any, object]) -> None:
        if len(self._writes) >= _MAX_BACKGROUND_WRITES:
            write.close()
            return
        spawn_into(self._writes, write)

    async def flush(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._writes:
                    await asyncio.wait(self._writes)
        for task in self._writes:
            task.cancel()
