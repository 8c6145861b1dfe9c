"""A modern client's call, with what other replicas must know of it in the store.

`call:ID` exists only for a call that could be taken over. It names the owner and the open round. Whoever marks that
round spent, atomically, is the only one who may answer it. `outcome:ID:ROUND` is what a round's retry was told.
"""

import contextlib
from collections.abc import Awaitable
from typing import Any

from gateway.cluster.records import MAX_KEPT_BYTES
from gateway.cluster.script import Script, question_digest
from gateway.cluster.services import Services
from gateway.cluster.store import StoreDown
from gateway.downstream.modern.rounds import Round, Rounds
from gateway.downstream.modern.running import RunningCall
from gateway.downstream.modern.waiter import Waiter
from gateway.exchange.background import spawn
from gateway.exchange.call import Call
from gateway.exchange.faults import Fault, UnknownOutcome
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


class ReplicatedCall(RunningCall):
    # The round that another replica could take over, until this one has claimed it.
    exposed_round: int | None = None
    _is_left = False
    _answers: list[list[Any]] | None = None

    def __init__(self, services: Services, call: Call, waiter: Waiter, script: Script | None = None) -> None:
        modern = services.route.endpoint.modern
        self._services = services
        self._script = script
        super().__init__(services.route.context, modern.lot, modern.running, call, waiter)

    def _run(self) -> Awaitable[Outcome]:
        return super()._run() if self._script is None else self._script.run(self._context.handler, self.call, self)

    def inherit(self, call_id: str, round_: Round, used_keys: list[str], *, waits_at_url: bool) -> None:
        """This call carries on from a dead replica's, with that round's retry as its first request."""
        assert self._script is not None
        self.id, self._answering, self._waits_at_url = call_id, round_, waits_at_url
        self._answers = self._script.answers
        self._rounds = Rounds()
        self._rounds.inherit(round_, used_keys)
        self._lot.calls[call_id] = self
        self._plan_round()

    def ask(self, question: Question) -> None:
        if self.call.replayable:
            answers = self._answers = self._answers or []
            digest = question_digest(question.method, question.params)

            def note(answer: Outcome | None) -> None:
                if answer is not None and not answer.is_error:
                    answers.append([digest, answer.body])

            question.when_settled(note)
        super().ask(question)

    @property
    def _can_replay(self) -> bool:
        return self.call.replayable and len(codec.dumps(self._answers)) <= _MAX_ANSWER_BYTES

    def _state(self, patience: float, **whereabouts: object) -> str:
        carries_answers = "call" in whereabouts and self._can_replay
        return super()._state(patience, answers=self._answers if carries_answers else None, **whereabouts)

    @property
    def _life(self) -> float:
        timeouts = self._context.settings.timeouts
        return (self.call.park_timeout or timeouts.park) + timeouts.repeat

    def _announce(self, result: Json) -> None:
        assert self._rounds is not None
        questions = result.get("inputRequests", {})
        point = self.call.resume_point() if self.call.resume_point else None
        if point is not None and len(point["questions"]) != len(questions):
            point = None  # the gateway itself asked some of them
        if (point is None and not self._can_replay) or not self._services.records.store.is_up:
            super()._announce(result)
            return
        self.exposed_round, self._is_busy = self._rounds.latest, True
        if point is not None:
            self.call.is_still_ours = self._is_still_ours
        record = self._record(spent=False) | {"questions": questions, "keys": sorted(self._rounds.used_keys)}
        spawn(self._expose(record | {"resume": point}, result))

    def _record(self, *, spent: bool) -> Json:
        return {"owner": self._services.replica, "round": self.exposed_round, "spent": spent}

    async def _expose(self, record: Json, result: Json) -> None:
        assert self.id is not None

        def change(current: Json | None) -> Json | None:
            return record if current is None or current["round"] < record["round"] else None

        with contextlib.suppress(Fault):  # the write may still have happened, so the round stays exposed
            await self._services.records.update(call_key(self.id), change, self._life)
        self._is_busy = False
        if self.ending is None:
            super()._announce(result)

    def has_issued(self, round_number: int) -> bool:
        return self._rounds is not None and round_number <= self._rounds.latest

    async def claim(self) -> bool:
        """Whether the open round is still this replica's to answer. Afterwards nobody else can take it."""
        if self.exposed_round is None:
            return not self._is_left
        assert self.id is not None
        services, spent, may_create = self._services, self._record(spent=True), False

        def change(current: Json | None) -> Json | None:
            if current is None:
                return spent if may_create else None
            return spent if current["owner"] == services.replica and current["round"] <= spent["round"] else None

        found = await services.records.update(call_key(self.id), change, self._life)
        # Much later than this, another replica's claim could have come and expired.
        trusted_until = self._deadline + self._context.settings.timeouts.repeat / 2
        if found is None and self._context.clock.now() < trusted_until:
            await services.membership.settle()  # a replica that took the call over writes its claim again
            may_create = True
            found = await services.records.update(call_key(self.id), change, self._life)
        if found is None or found["owner"] != services.replica:
            self.leave()
        elif self.exposed_round == spent["round"]:
            self.exposed_round = self.call.is_still_ours = None
        return not self._is_left

    async def _is_still_ours(self) -> bool:
        try:
            return not self._is_left and await self.claim()
        except Fault:
            return False

    async def leave_if_taken(self) -> None:
        assert self.id is not None
        with contextlib.suppress(StoreDown):
            found = await self._services.records.read(call_key(self.id))
            if found is not None and found["owner"] != self._services.replica:
                self.leave()

    def leave(self) -> None:
        """Forgets the call, which another replica has taken or may take."""
        assert self.id is not None
        self._is_left, self.exposed_round = True, None
        self.interrupt("handed_over", UnknownOutcome("the call went to another replica; send the retry again"))
        if self._lot.calls.get(self.id) is self:
            self._lot.forget(self.id)

    def _tell(self, reply: Outcome | Fault) -> None:
        if self._rounds is not None and self.id is not None and not self._is_left:
            is_late = self._answering is None and self.ending is not None and not self._waiters
            if self._answering is not None or (is_late and self.call.interruption != "expired"):
                round_ = self._answering or self._rounds.get(self._rounds.latest)
                if self._size <= MAX_KEPT_BYTES:
                    self._services.records.in_background(self._store_reply(round_, reply, is_late=is_late))
        super()._tell(reply)

    async def _store_reply(self, round_: Round, reply: Outcome | Fault, *, is_late: bool) -> None:
        assert self.id is not None
        if is_late and not await self.claim():
            return
        kept: Json = {"keys": round_.keys, "given": round_.given}
        if isinstance(reply, Fault):
            kept |= {"body": reply.as_error(), "is_error": True}
        else:
            kept |= {"body": reply.body, "is_error": reply.is_error}
        life = self._life if is_late else self._context.settings.timeouts.repeat
        await self._services.records.write(outcome_key(self.id, round_.number), kept, life)
