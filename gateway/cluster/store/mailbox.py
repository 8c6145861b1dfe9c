"""Frames between replicas, through a queue for each in the store: in order, and at most once."""

import asyncio
import itertools
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.cluster.store import failover
from gateway.cluster.store.base import Store, StoreDown
from gateway.cluster.store.records import open_record, seal_record
from gateway.core.background import spawn
from gateway.core.exchange.faults import Fault, as_fault
from gateway.core.kept import drop_oldest
from gateway.core.log import log
from gateway.core.wire.codec import Json
from gateway.core.wire.sealing import Sealer

_QUEUE_SECONDS = 60.0
_POP_SECONDS = 1.0
_RETRY_SECONDS = 0.1
# An out-of-date primary is safe: it only keeps a request from being taken back.
_PRIMARY_SECONDS = 1.0
_MAX_PEERS = 1024
_MAX_UNSENT_BYTES = 128 * 2**20
_FRAME_OVERHEAD_BYTES = 100


@dataclass(slots=True)
class FrameBatch:
    """The frames that go to a replica in one item."""

    peer: str
    frames: list[Json] = field(default_factory=list)
    size: int = 0
    item: bytes | None = None
    primary: Json | None = None
    retraction: asyncio.Task[bool] | None = None


@dataclass(slots=True)
class _PeerQueue:
    numbers: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))
    received: int = 0
    # The primary of its inbox, and when that was looked up.
    primary: Json | None = None
    primary_seen_at: float = 0
    filling: FrameBatch | None = None
    sender: asyncio.Task[None] | None = None


class Mailbox:
    """Sends frames to other replicas' inboxes, and reads this replica's own."""

    def __init__(
        self,
        store: Store,
        sealer: Sealer,
        replica: str,
        lease: float,
        on_frame: Callable[[str, Json], None],
        on_loss: Callable[[str], None],
    ) -> None:
        """`on_loss` is told the replica to which frames could not be sent."""
        self._store = store
        self._sealer = sealer
        self._replica = replica
        self._lease = lease
        # The inbox went unread for a while, so what comes out of it now may have been given up by its sender.
        self.is_behind = False
        self._gaps = 0
        self._on_frame = on_frame
        self._on_loss = on_loss
        self._queues: OrderedDict[str, _PeerQueue] = OrderedDict()
        self._receiver = spawn(self._receive())

    def _queue(self, peer: str) -> _PeerQueue:
        if peer not in self._queues:
            self._queues[peer] = _PeerQueue()
            drop_oldest(self._queues, keep=_MAX_PEERS)
        self._queues.move_to_end(peer)
        return self._queues[peer]

    def send(self, peer: str, frame: Json, size: int = 0) -> FrameBatch:
        queue = self._queue(peer)
        batch = queue.filling = queue.filling or FrameBatch(peer)
        batch.size += size + _FRAME_OVERHEAD_BYTES
        if batch.size <= _MAX_UNSENT_BYTES:
            batch.frames.append(frame)
        if queue.sender is None:
            queue.sender = spawn(self._send_all(peer, queue))
        return batch

    async def _send_all(self, peer: str, queue: _PeerQueue) -> None:
        try:
            while (batch := queue.filling) is not None:
                queue.filling = None
                contents = {"from": self._replica, "number": next(queue.numbers), "frames": batch.frames}
                try:
                    if batch.size > _MAX_UNSENT_BYTES or not self._store.is_up:
                        raise StoreDown
                    if queue.primary is None or time.monotonic() - queue.primary_seen_at > _PRIMARY_SECONDS:
                        queue.primary = failover.mark_of(await self._store.primary(f"inbox:{peer}"))
                        queue.primary_seen_at = time.monotonic()
                    batch.primary = queue.primary
                    batch.item, batch.frames = seal_record(self._sealer, f"inbox:{peer}", contents), []
                    await self._store.push(f"inbox:{peer}", batch.item, _QUEUE_SECONDS)
                except StoreDown:
                    self._on_loss(peer)
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            queue.sender = None

    async def is_unread(self, batch: FrameBatch) -> bool:
        """Takes the batch back if it can. True proves that its replica will never see it."""
        if batch.item is None or batch.primary is None:
            return False
        if batch.retraction is None:  # only one can succeed, and it counts for every request in the batch
            batch.retraction = spawn(self._retract(f"inbox:{batch.peer}", batch.item, batch.primary))
        return await asyncio.shield(batch.retraction)

    async def _retract(self, inbox: str, item: bytes, primary: Json) -> bool:
        return await self._store.retract(inbox, item) and await failover.confirm(self._store, inbox, primary)

    async def _receive(self) -> None:
        inbox, last = f"inbox:{self._replica}", time.monotonic()
        while True:
            try:
                item = await self._store.pop(inbox, min(_POP_SECONDS, self._lease / 6))
                waited, last = time.monotonic() - last, time.monotonic()
                if waited > self._lease * 2 / 3:
                    self._fall_behind()
                elif item is None:
                    self.is_behind = False
                if item is not None:
                    self._unpack(open_record(self._sealer, inbox, item))
            except StoreDown:
                self._fall_behind()
                await asyncio.sleep(_RETRY_SECONDS)
            except Fault as fault:
                log.warning("relay_dropped", error=fault.message)
            except Exception as error:
                as_fault(error)

    def _fall_behind(self) -> None:
        self.is_behind = True
        self._gaps += 1

    def _unpack(self, contents: Json) -> None:
        peer, number = contents["from"], contents["number"]
        queue = self._queue(peer)
        if number <= queue.received:
            return
        queue.received = number
        if self.is_behind:  # this mark comes out of the inbox after all that is old
            self.send(self._replica, {"is": "mark", "gap": self._gaps})
        for frame in contents["frames"]:
            if frame["is"] != "mark":
                self._on_frame(peer, frame)
            elif frame["gap"] == self._gaps:
                self.is_behind = False

    async def close(self, seconds: float) -> None:
        self._receiver.cancel()
        senders = [queue.sender for queue in self._queues.values() if queue.sender is not None]
        await asyncio.wait([self._receiver, *senders], timeout=seconds)
        for sender in senders:
            sender.cancel()
