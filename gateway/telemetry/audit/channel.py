"""Records what becomes of each question that passes through the gateway as a `Question`."""

import asyncio
from dataclasses import replace
from functools import partial

from gateway.core.background import spawn
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import NotDelivered
from gateway.core.exchange.outcome import BY_CLIENT, BY_EXPIRY, BY_GATEWAY, Decider, Outcome
from gateway.core.exchange.question import Channel, ConfirmationQuestion, Question, WatchedChannel, no_answer
from gateway.core.wire import jsonrpc
from gateway.core.wire.codec import Json
from gateway.telemetry.audit.entries import AUDITED_METHODS, AuditedCall
from gateway.telemetry.audit.trail import AuditTrail

_EARLIER_ANSWERS_KEPT = 100


class AuditedChannel(WatchedChannel):
    """One call's channel. Make it in the call's own task."""

    def __init__(self, trail: AuditTrail, call: Call, channel: Channel) -> None:
        self._trail = trail
        self._call = call
        super().__init__(channel)
        # None once the call has ended. The channel of `initialize` goes on as its session's.
        self._task = asyncio.current_task()
        self._about: AuditedCall | None = None
        # The questions that still need a line, each as the line will describe it.
        self._undecided: dict[Question, Json] = {}
        self._answers: list[Json] = []

    def on_question(self, question: Question) -> None:
        if question.method in AUDITED_METHODS:
            self._about = self._about or AuditedCall.of(self._call)
            if isinstance(question, ConfirmationQuestion):
                asked = {
                    "kind": "confirm",
                    "message": question.confirmation.summary,
                    "rule": question.confirmation.rule,
                }
            else:
                asked = self._trail.describe(self._call, question.method, question.params, self._answers)
            self._undecided[question] = asked
            question.before_delivery(partial(self._record_answer, question, asked))
            question.when_settled(partial(self._settled, question))

    async def _record_answer(self, question: Question, asked: Json, answer: Outcome) -> None:
        assert self._about is not None
        if answer.decided_by.kind == "gateway" and question not in self._undecided:
            return  # it only releases the server, after the question has had its last line
        self._answers = [*self._answers[-_EARLIER_ANSWERS_KEPT:], answer.body]
        task = self._task
        try:
            await self._trail.record_answer(self._call, self._about, asked, answer)
        except NotDelivered as fault:
            if self._call.session is not None and answer.decided_by.kind == "client":
                question.refuse(fault.message, jsonrpc.INTERNAL_ERROR)  # a legacy client cannot answer twice
            raise
        if task is not None and (task.cancelling() or self._task is None):
            # The server was not released with the call's other questions, because this answer was on its way.
            self._record_no_answer(question)
            spawn(question.answer(replace(no_answer(question.method, "The call ended."), decided_by=BY_GATEWAY)))
            raise NotDelivered("call_ended", "The call ended before the answer could be delivered.", status=409)
        self._undecided.pop(question, None)

    def _settled(self, question: Question, answer: Outcome | None) -> None:
        if answer is None:
            self._record_no_answer(question)

    def end(self) -> None:
        for question in list(self._undecided):
            self._record_no_answer(question)
        self._task = None

    def _record_no_answer(self, question: Question) -> None:
        asked = self._undecided.pop(question, None)
        # A call that was handed over is answered, and recorded, on another replica.
        if asked is not None and self._about is not None and self._call.interruption != "handed_over":
            self._trail.record_no_answer(self._call, self._about, asked, self._who_ended_the_wait())

    def _who_ended_the_wait(self) -> Decider:
        why = self._call.interruption
        if why == "expired":
            return BY_EXPIRY
        if why not in (None, "cancelled"):
            return Decider("gateway", why)
        return BY_CLIENT if why or (self._task is not None and self._task.cancelling()) else Decider("server")
