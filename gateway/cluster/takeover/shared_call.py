"""What other replicas must know of a modern client's call, and how one that takes it over uses the answers so far.

`call:ID` exists only for a call that could be taken over. It is the record of the open round, as in claims.py.
`outcome:ID:ROUND` is what a round's retry was told.
"""

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from gateway.cluster.store.records import MAX_KEPT_BYTES
from gateway.cluster.takeover.claims import SavedRound
from gateway.cluster.takeover.handover import OwnCalls
from gateway.config.upstream import TimeoutSettings
from gateway.core.background import spawn
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Fault, LimitFault, NotDelivered, UnknownOutcome
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Handler
from gateway.core.exchange.question import Channel, Question
from gateway.core.wire import codec, mcp
from gateway.core.wire.codec import Json
from gateway.proxy.downstream.modern.parked_calls import CallRounds, CallSharing, Round

_DIVERGED = "the replica that held the call is gone, and the tool did not ask the same questions when it was run again"
# Beyond this a call is not replayed, because the answers travel in its requestState.
_MAX_ANSWER_BYTES = 64 * 1024


def question_digest(method: str, params: Json) -> str:
    return codec.digest([method, mcp.apart_from_meta(params)])


# A new session may ask for the roots where the old one did not, or the other way round.
_ROOTS = question_digest(mcp.LIST_ROOTS, {})


class EarlierAnswers:
    """A channel that answers from what the client already said. Each answer goes once, to an identical question."""

    def __init__(self, earlier: list[list[Any]], latest: list[list[Any]], *, is_replay: bool) -> None:
        """Each entry is a question's digest and its answer.

        `latest` has every question of the latest round, in order, with None for an unanswered one.
        """
        self.answers = earlier + [entry for entry in latest if entry[1] is not None]
        # A resumed call has had its earlier answers.
        self._unused = earlier + latest if is_replay else list(latest)
        self._is_replay = is_replay
        self._failure: Fault | None = None

    async def run(self, handler: Handler, call: Call, channel: Channel) -> Outcome:
        self._channel, self._task = channel, asyncio.current_task()
        try:
            outcome = await handler(call, self)
        except asyncio.CancelledError:
            if self._failure is not None and self._task is not None and not self._task.uncancel():
                raise self._failure from None
            raise
        except (NotDelivered, LimitFault) as fault:  # true of this replica, but not of the call
            raise UnknownOutcome(
                f"the replica that held the call is gone, and taking over failed ({fault.reason})"
            ) from None
        if self._expects_more:
            raise UnknownOutcome(_DIVERGED)
        return outcome

    @property
    def _expects_more(self) -> bool:
        return self._is_replay and any(digest != _ROOTS and answer is not None for digest, answer in self._unused)

    def notify(self, method: str, params: Json) -> None:
        self._channel.notify(method, params)

    def ask(self, question: Question) -> None:
        digest = question_digest(question.method, question.params)
        if self._failure is not None:
            return
        if (entry := next((entry for entry in self._unused if entry[0] == digest), None)) is not None:
            self._unused.remove(entry)
        if entry is not None and entry[1] is not None:
            spawn(self._answer(question, entry[1]))
        elif entry is None and self._expects_more and digest != _ROOTS:
            self._fail(UnknownOutcome(_DIVERGED))
        else:
            self._channel.ask(question)

    async def _answer(self, question: Question, answer: Json) -> None:
        try:
            await question.answer(Outcome(answer))
        except Fault as fault:
            if question.is_open:  # it provably did not arrive
                self._channel.ask(question)
            else:
                self._fail(fault)

    def _fail(self, fault: Fault) -> None:
        if self._failure is None and self._task is not None:
            self._failure = fault
            self._task.cancel()


def call_key(state_id: str) -> str:
    return f"call:{state_id}"


def outcome_key(state_id: str, round_number: int) -> str:
    return f"outcome:{state_id}:{round_number}"


class SharedCall(CallSharing):
    """The `CallSharing` of a gateway with a store."""

    def __init__(self, own: OwnCalls, timeouts: TimeoutSettings, call: Call) -> None:
        # For a replayable call: the digest of each question that was answered, with its answer.
        self._answers = list(call.inherited.answers)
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
        outcome = Outcome.of(reply)
        kept = {"keys": round_.keys, "given": round_.given, "body": outcome.body, "is_error": outcome.is_error}
        ttl = self._record_ttl if is_late else self._timeouts.repeat
        await self._records.write_result(outcome_key(state_id, round_.number), kept, size, ttl)
