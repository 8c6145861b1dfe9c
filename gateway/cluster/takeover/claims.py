"""Decides which one replica may act on the answers to a round.

The round's record names its owner. Whoever marks that record spent, atomically, is the only one who may act.
"""

import contextlib
from functools import partial

from gateway.cluster.store import failover
from gateway.cluster.store.base import Primary, StoreDown
from gateway.cluster.store.membership import Membership
from gateway.cluster.store.records import Records
from gateway.core.clock import Clock
from gateway.core.exchange.faults import Fault, UnknownOutcome
from gateway.core.wire.codec import Json

_FAILED_OVER = "the replica that held the call is gone, and the store has failed over since it asked"


class Claims:
    """The side of a replica that takes a round over from a dead one."""

    def __init__(self, records: Records, membership: Membership, clock: Clock) -> None:
        self.records = records
        self.membership = membership
        self.clock = clock
        # Its takeovers and when each expires, in case the store loses them while the first owner only seems dead.
        self._taken: dict[tuple[str, int], tuple[Json, float]] = {}
        membership.on_reconnect.append(self._write_again)

    def is_unused(self, key: str, record: Json) -> bool:
        """Whether this replica's claim was written, but the request that made it failed or still waits."""
        is_ours = record["owner"] == self.membership.replica and record.get("is_takeover", False)
        return is_ours and (key, record["round"]) not in self._taken

    async def take_over(self, key: str, record: Json, ttl: float) -> bool:
        """Returns False if another request was quicker."""
        store, primary = self.records.store, record.get("primary")
        if primary is not None and not failover.is_same(await store.primary(key), primary):
            raise UnknownOutcome(_FAILED_OVER)
        claim = {"owner": self.membership.replica, "round": record["round"], "spent": True}
        claimed, name = record | claim | {"is_takeover": True}, (key, record["round"])
        if await self.records.update(key, lambda now: claimed if now == record else None, ttl) != claimed:
            return False
        if primary is not None and not await failover.confirm(store, key, primary):
            raise UnknownOutcome(_FAILED_OVER)
        if name in self._taken:
            return False
        self._taken[name] = claim, self.clock.now() + ttl
        self.clock.call_later(ttl, lambda: self._taken.pop(name))
        return True

    def _write_again(self) -> None:
        for (key, _), (claim, expires_at) in self._taken.items():
            if (ttl := expires_at - self.clock.now()) > 0:
                self.records.in_background(self.records.update(key, partial(_if_missing, claim), ttl))


def _if_missing(value: Json, current: Json | None) -> Json | None:
    return value if current is None else None


class SavedRound:
    """The owner's side of a round that others could take over. Its record outlasts it by `margin` seconds."""

    def __init__(self, claims: Claims, key: str, number: int, expires_at: float, margin: float) -> None:
        self.number = number
        self._records, self._membership, self._clock = claims.records, claims.membership, claims.clock
        self._key = key
        self._ttl = max(expires_at - self._clock.now(), 0) + margin
        # Much later than this, another replica's claim could have come and expired.
        self._trusted_until = expires_at + margin / 2
        # The store's primary at the latest write, and the time of that write.
        self._primary: Json | None = None
        self._saved_at = 0.0

    async def write(self, contents: Json) -> bool:
        """Returns whether the store has it. A write that fails may still have happened, so claim the round anyway.

        Writing again after a failover lets the round be taken over again. No write may overlap with `claim`.
        """
        head = {"owner": self._membership.replica, "round": self.number, "spent": False}
        is_first = self._primary is None

        def change(current: Json | None) -> Json | None:
            if current is None:  # a record that the store has lost may have held another replica's claim
                return record if is_first else None
            return record if current["round"] < self.number or head.items() <= current.items() else None

        with contextlib.suppress(Fault):
            if self._has_all_claims(primary := await self._records.store.primary(self._key)):
                self._primary, self._saved_at = failover.mark_of(primary), self._clock.now()
                record = contents | head | {"primary": self._primary}
                return await self._records.update(self._key, change, self._ttl) == record
        return False

    def _has_all_claims(self, primary: Primary) -> bool:
        """A store that has the round may still have lost another replica's claim to it."""
        age = self._clock.now() - self._saved_at
        return self._primary is None or failover.has_confirmed_writes(primary, self._primary, age)

    async def claim(self) -> bool:
        """Whether the round is still this replica's to answer. Afterwards nobody else can take it."""
        replica, may_create = self._membership.replica, False
        spent = {"owner": replica, "round": self.number, "spent": True}

        def change(current: Json | None) -> Json | None:
            if current is None:
                return spent if may_create else None
            return spent if current["owner"] == replica and current["round"] <= self.number else None

        found = await self._records.update(self._key, change, self._ttl)
        if found is None and self._clock.now() < self._trusted_until:
            await self._membership.wait_for_rewrites()  # a replica that took the call over writes its claim again
            may_create = True
            found = await self._records.update(self._key, change, self._ttl)
        if found is None or found["owner"] != replica:
            return False
        return may_create or self._primary is None or self._has_all_claims(await self._records.store.primary(self._key))

    async def is_taken(self) -> bool:
        with contextlib.suppress(StoreDown):
            found = await self._records.read(self._key)
            return found is not None and found["owner"] != self._membership.replica
        return False
