"""Keeps a failover of the store, which may lose recent writes, from allowing a second answer or a second run.

Two writes let a replica act in another's place: taking over a round, and taking back a relayed request. Each counts
only if it was made on the primary that has the original, and has reached all of that primary's copies.
Likewise a server's state is built up only once every copy knows which replica holds it.
"""

import asyncio

from gateway.cluster.store.base import Primary, Store, StoreDown
from gateway.cluster.store.records import Records
from gateway.core.wire.codec import Json

# Unless it is prompted, a copy reports its progress once a second.
_CONFIRM_SECONDS = 3.0
_POLL_SECONDS = 0.05


def mark_of(primary: Primary) -> Json:
    """Names the primary that is about to get a write. It is part of a stored format."""
    return {"process": primary.process, "history": primary.history, "copies": len(primary.copies)}


def is_same(primary: Primary, mark: Json) -> bool:
    return (primary.process, primary.history) == (mark["process"], mark["history"])


async def confirm(store: Store, key: str, mark: Json) -> bool:
    """Waits until no failover can lose the writes so far. Returns False if there has been one since the mark."""
    first = now = await store.primary(key)
    needed = max(mark["copies"], len(first.copies))
    for attempt in range(round(_CONFIRM_SECONDS / _POLL_SECONDS)):
        if not is_same(now, mark):
            return False
        if sum(offset >= first.offset for offset in now.copies) >= needed:
            return True
        await (asyncio.sleep(_POLL_SECONDS) if attempt else store.prompt_copies(key, needed))
        now = await store.primary(key)
    raise StoreDown


async def require_everywhere(records: Records, key: str, members: Json) -> None:
    """Returns once no failover can lose these members of a record, and raises `StoreDown` if one may have."""
    if not (mark := mark_of(await records.store.primary(key)))["copies"]:
        return
    record = await records.read(key) or {}
    if not members.items() <= record.items() or not await confirm(records.store, key, mark):
        raise StoreDown


def has_confirmed_writes(primary: Primary, mark: Json, age: float) -> bool:
    """Whether this primary has all that was confirmed since a mark of that age: it is the same one, or was a copy.

    One that has started since may have come back from an old snapshot.
    """
    return primary.process == mark["process"] or (mark["copies"] > 0 and primary.uptime > age)
