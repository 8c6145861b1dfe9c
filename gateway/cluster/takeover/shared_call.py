"""Keeps in the store what other replicas must know of a modern client's call.

`call:ID` exists only for a call that could be taken over. It is the record of the open round, as in claims.py.
`outcome:ID:ROUND` is what a round's retry was told.
"""

import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from gateway.cluster.store.records import MAX_KEPT_BYTES
from gateway.cluster.takeover.claims import SavedRound
from gateway.cluster.takeover.earlier_answers import question_digest
from gateway.cluster.takeover.handover import OwnCalls
from gateway.config.upstream import TimeoutSettings
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Question
from gateway.core.wire import codec
from gateway.core.wire.codec import Json
from gateway.proxy.downstream.modern.rounds import CallRounds, CallSharing, Round

# Beyond this a call is not replayed, because the answers travel in its requestState.
_MAX_ANSWER_BYTES = 64 * 1024


def call_key(state_id: str) -> str:
    return f"call:{state_id}"


def outcome_key(state_id: str, round_number: int) -> str:
    return f"outcome:{state_id}:{round_number}"


class SharedCall(CallSharing):
    """The `CallSharing` of a gateway with a store."""

    def __init__(
        self,
        own: OwnCalls,
        timeouts: TimeoutSettings,
        call: Call,
        answers: Sequence[list[Any]] = (),
    ) -> None:
        # For a replayable call: the digest of each question that was answered, with its answer.
        self._answers = list(answers)
        # The round that another replica could take over, until this one has claimed it.
        self.open_round: SavedRound | None = None
        self._has_left = False
        self._let_go: weakref.WeakMethod[Callable[[], None]] | None = None
        self._claims = own.claims
        self._records = own.claims.records
        self._handover = own.handover_of(call)
        self._timeouts = timeouts
        self._call = call

    @property
    def _record_ttl(self) -> float:
        return (self._call.rules.park_timeout or self._timeouts.park) + self._timeouts.repeat

    @property
    def can_be_taken_over(self) -> bool:
        return self.open_round is not None

    def note_question(self, question: Question) -> None:
        if self._call.rules.replayable:
            answers, digest = self._answers, question_digest(question.method, question.params)

            def note(answer: Outcome | None) -> None:
                if answer is not None and not answer.is_error:
                    answers.append([digest, answer.body])

            question.when_settled(note)

    def answers_to_carry(self) -> list[list[Any]] | None:
        can_replay = self._call.rules.replayable and len(codec.dumps(self._answers)) <= _MAX_ANSWER_BYTES
        return self._answers if can_replay else None

    def save_round(self, rounds: CallRounds, questions: Json, let_go: Callable[[], None]) -> Awaitable[object] | None:
        if (link := self._call.review_link) is not None and link.let_go is not None:
            return None  # it moves with its review, and a replay would run it a second time
        point = self._handover.describe_request()
        if point is not None and len(point["questions"]) != len(questions):
            point = None  # the gateway itself asked some of them
        if (point is None and self.answers_to_carry() is None) or not self._records.store.is_up:
            return None
        key, margin = call_key(rounds.state_id), self._timeouts.repeat
        self.open_round = SavedRound(self._claims, key, rounds.latest, rounds.expires_at, margin)
        self._let_go = weakref.WeakMethod(let_go)  # a cycle would keep the ended call in memory
        if point is not None:
            self._handover.is_still_ours = self._is_still_ours
        return self.open_round.write({"questions": questions, "keys": sorted(rounds.used_keys), "resume": point})

    async def claim(self) -> bool:
        """Whether the open round is still this replica's to answer. Afterwards nobody else can take it."""
        if (round_ := self.open_round) is None:
            return not self._has_left
        if not await round_.claim():
            self.leave()
        elif self.open_round is round_:
            self.open_round = None
            self._handover.is_still_ours = None
        return not self._has_left

    async def _is_still_ours(self) -> bool:
        try:
            return await self.claim()
        except Fault:
            return False

    async def leave_if_taken(self) -> None:
        if self.open_round is not None and await self.open_round.is_taken():
            self.leave()

    def leave(self) -> None:
        self.open_round, self._has_left = None, True
        if self._let_go is not None and (let_go := self._let_go()) is not None:
            let_go()

    def save_reply(self, state_id: str, round_: Round, reply: Outcome | Fault, size: int, *, is_late: bool) -> None:
        if not self._has_left and size <= MAX_KEPT_BYTES:
            self._records.in_background(self._write_reply(state_id, round_, reply, size, is_late=is_late))

    async def _write_reply(
        self, state_id: str, round_: Round, reply: Outcome | Fault, size: int, *, is_late: bool
    ) -> None:
        if is_late and not await self.claim():
            return
        outcome = Outcome(reply.as_error(), is_error=True) if isinstance(reply, Fault) else reply
        kept = {"keys": round_.keys, "given": round_.given, "body": outcome.body, "is_error": outcome.is_error}
        ttl = self._record_ttl if is_late else self._timeouts.repeat
        await self._records.write_result(outcome_key(state_id, round_.number), kept, size, ttl)
