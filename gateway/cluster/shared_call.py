"""Keeps in the store what other replicas must know of a modern client's call.

`call:ID` exists only for a call that could be taken over. It names the owner and the open round. Whoever marks that
round spent, atomically, is the only one who may answer it. `outcome:ID:ROUND` is what a round's retry was told.
"""

import contextlib
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gateway.cluster import failover
from gateway.cluster.earlier_answers import question_digest
from gateway.cluster.handover import StoreHandover
from gateway.cluster.membership import Membership
from gateway.cluster.records import MAX_KEPT_BYTES, Records
from gateway.cluster.store import StoreDown
from gateway.config.upstream import TimeoutSettings
from gateway.downstream.modern.rounds import CallRounds, Round
from gateway.downstream.modern.sharing import CallSharing
from gateway.exchange.call import Call
from gateway.exchange.clock import Clock
from gateway.exchange.faults import Fault
from gateway.exchange.outcome import Outcome
from gateway.exchange.question import Question
from gateway.wire import codec
from gateway.wire.codec import Json

# Beyond this a call is not replayed, because the answers travel in its requestState.
_MAX_ANSWER_BYTES = 64 * 1024


def call_key(call_id: str) -> str:
    return f"call:{call_id}"


def outcome_key(call_id: str, round_number: int) -> str:
    return f"outcome:{call_id}:{round_number}"


@dataclass(slots=True)
class _SharedRound:
    call_id: str
    number: int
    expires_at: float
    saved_at: float
    # The store's primary when the round was saved.
    primary: Json | None = None


class SharedCall(CallSharing):
    """The `CallSharing` of a gateway with a store."""

    def __init__(
        self,
        records: Records,
        membership: Membership,
        handover: StoreHandover,
        timeouts: TimeoutSettings,
        clock: Clock,
        call: Call,
        answers: Sequence[list[Any]] = (),
    ) -> None:
        # For a replayable call: the digest of each question that was answered, with its answer.
        self._answers = list(answers)
        # The round that another replica could take over, until this one has claimed it.
        self.open_round: _SharedRound | None = None
        self._has_left = False
        self._let_go: weakref.WeakMethod[Callable[[], None]] | None = None
        self._records = records
        self._membership = membership
        self._handover = handover
        self._timeouts = timeouts
        self._clock = clock
        self._call = call

    @property
    def _record_ttl(self) -> float:
        return (self._call.park_timeout or self._timeouts.park) + self._timeouts.repeat

    @property
    def can_be_taken_over(self) -> bool:
        return self.open_round is not None

    def note_question(self, question: Question) -> None:
        if self._call.replayable:
            answers, digest = self._answers, question_digest(question.method, question.params)

            def note(answer: Outcome | None) -> None:
                if answer is not None and not answer.is_error:
                    answers.append([digest, answer.body])

            question.when_settled(note)

    def answers_to_carry(self) -> list[list[Any]] | None:
        can_replay = self._call.replayable and len(codec.dumps(self._answers)) <= _MAX_ANSWER_BYTES
        return self._answers if can_replay else None

    def save_round(self, rounds: CallRounds, questions: Json, let_go: Callable[[], None]) -> Awaitable[None] | None:
        point = self._handover.describe_request(self._call)
        if point is not None and len(point["questions"]) != len(questions):
            point = None  # the gateway itself asked some of them
        if (point is None and self.answers_to_carry() is None) or not self._records.store.is_up:
            return None
        self.open_round = _SharedRound(rounds.call_id, rounds.latest, rounds.expires_at, self._clock.now())
        self._let_go = weakref.WeakMethod(let_go)  # a cycle would keep the ended call in memory
        if point is not None:
            self._handover.guard_request(self._call, self._is_still_ours)
        record = {"owner": self._membership.replica, "round": rounds.latest, "spent": False}
        record |= {"questions": questions, "keys": sorted(rounds.used_keys), "resume": point}
        return self._write_round(self.open_round, record)

    async def _write_round(self, round_: _SharedRound, record: Json) -> None:
        key = call_key(round_.call_id)

        def change(current: Json | None) -> Json | None:
            return record if current is None or current["round"] < record["round"] else None

        with contextlib.suppress(Fault):  # the write may still have happened, so the round stays open to others
            record["primary"] = round_.primary = failover.mark_of(await self._records.store.primary(key))
            await self._records.update(key, change, self._record_ttl)

    async def claim(self) -> bool:
        """Whether the open round is still this replica's to answer. Afterwards nobody else can take it."""
        if (round_ := self.open_round) is None:
            return not self._has_left
        key, replica, may_create = call_key(round_.call_id), self._membership.replica, False
        spent = {"owner": replica, "round": round_.number, "spent": True}

        def change(current: Json | None) -> Json | None:
            if current is None:
                return spent if may_create else None
            return spent if current["owner"] == replica and current["round"] <= round_.number else None

        found = await self._records.update(key, change, self._record_ttl)
        # Much later than this, another replica's claim could have come and expired.
        if found is None and self._clock.now() < round_.expires_at + self._timeouts.repeat / 2:
            await self._membership.wait_for_rewrites()  # a replica that took the call over writes its claim again
            may_create = True
            found = await self._records.update(key, change, self._record_ttl)
        if found is None or found["owner"] != replica or (not may_create and await self._may_be_stale(round_)):
            self.leave()
        elif self.open_round is round_:
            self.open_round = None
            self._handover.unguard_request(self._call)
        return not self._has_left

    async def _may_be_stale(self, round_: _SharedRound) -> bool:
        """Whether the store may have the round, yet have lost another replica's claim to it."""
        if round_.primary is None:
            return False
        primary = await self._records.store.primary(call_key(round_.call_id))
        return not failover.has_confirmed_writes(primary, round_.primary, self._clock.now() - round_.saved_at)

    async def _is_still_ours(self) -> bool:
        try:
            return await self.claim()
        except Fault:
            return False

    async def leave_if_taken(self) -> None:
        if self.open_round is not None:
            with contextlib.suppress(StoreDown):
                found = await self._records.read(call_key(self.open_round.call_id))
                if found is not None and found["owner"] != self._membership.replica:
                    self.leave()

    def leave(self) -> None:
        """From now on this replica says nothing about the call, to the server or to the store."""
        self.open_round, self._has_left = None, True
        if self._let_go is not None and (let_go := self._let_go()) is not None:
            let_go()

    def save_reply(self, call_id: str, round_: Round, reply: Outcome | Fault, size: int, *, is_late: bool) -> None:
        if not self._has_left and size <= MAX_KEPT_BYTES:
            self._records.in_background(self._write_reply(call_id, round_, reply, is_late=is_late))

    async def _write_reply(self, call_id: str, round_: Round, reply: Outcome | Fault, *, is_late: bool) -> None:
        if is_late and not await self.claim():
            return
        outcome = Outcome(reply.as_error(), is_error=True) if isinstance(reply, Fault) else reply
        kept = {"keys": round_.keys, "given": round_.given, "body": outcome.body, "is_error": outcome.is_error}
        ttl = self._record_ttl if is_late else self._timeouts.repeat
        await self._records.write(outcome_key(call_id, round_.number), kept, ttl)
