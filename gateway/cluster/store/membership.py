"""Which replicas are alive: each renews a lease in the store."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Literal

from gateway.cluster.store.base import Store, StoreDown
from gateway.core.background import cancel_and_wait, spawn

ReplicaStatus = Literal["alive", "draining", "dead"]
_RETRY_SECONDS = 0.25


class Membership:
    """Renews this replica's lease, and reads those of the others."""

    def __init__(self, store: Store, replica: str, lease: float) -> None:
        self.replica = replica
        self.lease = lease
        self.is_draining = False
        # Called when this replica is back in touch: it was frozen or cut off, or the store was down or lost its data.
        self.on_reconnect: list[Callable[[], object]] = []
        self._store = store
        self._rewritten_by = 0.0
        self._is_first = True
        self._was_cut_off = False
        self._has_left = False
        self.renewed_at = 0.0
        self._renewals_begun = 0
        self._lock = asyncio.Lock()
        self._renewing: asyncio.Task[None] | None = None

    @property
    def may_be_replaced(self) -> bool:
        """For when the store fails. The others may still reach it, count this replica as dead, and take its work."""
        return time.monotonic() - self.renewed_at > self.lease / 2

    async def start(self) -> None:
        with contextlib.suppress(StoreDown):  # it is checked again when it is back
            await self._store.check()
            await self.renew()
        self._is_first = False
        self._renewing = spawn(self._keep_renewing())

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(min(_RETRY_SECONDS, self.lease / 6))
            with contextlib.suppress(StoreDown):
                if not self._store.is_up:
                    self._was_cut_off = True
                    await self._store.ping()
                    await self.renew()
                elif self._was_cut_off or time.monotonic() - self.renewed_at >= self.lease / 4:
                    await self.renew()

    async def renew(self) -> None:
        """Calls made during one renewal share the next, so a flood of unknown ids costs few writes."""
        await asyncio.shield(spawn(self._renew(self._renewals_begun)))  # a hang-up must not lose what the store said

    async def _renew(self, begun: int) -> None:
        async with self._lock:
            if self._has_left or (self._renewals_begun > begun and not self._was_cut_off):
                return
            self._renewals_begun += 1
            status = b"draining" if self.is_draining else b"alive"
            was_cut_off, self._was_cut_off = self._was_cut_off, True  # until the store replies
            was_held = await self._store.put(f"replica:{self.replica}", status, self.lease)
            last, self.renewed_at, self._was_cut_off = self.renewed_at, time.monotonic(), False
        if self._is_first:
            return
        # After a long gap another replica's lease may have run out, though this one's just held.
        may_be_missing = not was_held or self.renewed_at - last > self.lease * 2 / 3
        if may_be_missing:
            self._rewritten_by = self.renewed_at + self.lease / 2
        if may_be_missing or was_cut_off:
            for callback in self.on_reconnect:
                callback()

    async def wait_for_rewrites(self) -> bool:
        """Call it before trusting that a key is missing. It returns True if the key must be read again.

        The store may just have come back empty, and the other replicas need a moment to write their part again.
        """
        await self.renew()
        if (left := self._rewritten_by - time.monotonic()) <= 0:
            return False
        await asyncio.sleep(left)
        return True

    async def status_of(self, replica: str) -> ReplicaStatus:
        if replica == self.replica:
            return "draining" if self.is_draining else "alive"
        found = await self._store.get(f"replica:{replica}")
        if found is None and await self.wait_for_rewrites():
            found = await self._store.get(f"replica:{replica}")
        return "dead" if found is None else "draining" if found == b"draining" else "alive"

    async def leave(self) -> None:
        self._has_left = True
        if self._renewing is not None:
            await cancel_and_wait(self._renewing)
            with contextlib.suppress(StoreDown):
                async with self._lock:
                    await self._store.delete(f"replica:{self.replica}")
