"""A legacy client's call. It goes on when the client's connection drops, and ends when the client cancels it."""

import asyncio
from collections.abc import Callable

from gateway.auth import scopes
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Challenge, Fault, UnknownOutcome
from gateway.core.exchange.handover import WaitingPlace, stream_place
from gateway.core.exchange.input_requests import answer_unconfirmed
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Question
from gateway.core.wire import codec, jsonrpc
from gateway.core.wire.codec import Json
from gateway.core.work import CallWork
from gateway.proxy.downstream.context import RouteContext
from gateway.proxy.downstream.legacy.questions import OpenQuestions
from gateway.proxy.downstream.legacy.streams import Stream


def status_for(fault: Fault) -> int:
    """200, except for a challenge, because some legacy clients drop their whole connection at any other status."""
    return fault.status if isinstance(fault, Challenge) else 200


class LegacyCall:
    """Runs one request of a legacy client. It is the call's channel, and writes to the call's stream."""

    def __init__(
        self,
        context: RouteContext,
        call: Call,
        request_id: jsonrpc.RequestId,
        stream: Stream,
        questions: OpenQuestions,
        on_end: Callable[["LegacyCall"], None],
    ) -> None:
        self.call = call
        self.request_id = request_id
        self.stream = stream
        self._context = context
        self._questions = questions
        self._on_end = on_end
        # As the client sent them, because the operator's rules replace the call's.
        self._params = call.params
        if call.review_link is not None:  # it has come back to its review, and may have to move again
            call.review_link.let_go = self._let_go
        self._work = CallWork(call, asyncio.ensure_future(context.handler(call, self)), self._end)

    @property
    def work(self) -> "asyncio.Future[Outcome]":
        """Only until the call has ended."""
        assert self._work.task is not None
        return self._work.task

    def notify(self, method: str, params: Json) -> None:
        if self._work.task is not None:
            self.stream.send(codec.dumps(jsonrpc.notification(method, params)))

    def ask(self, question: Question) -> None:
        timeout = self.call.rules.park_timeout or self._context.settings.timeouts.park

        def expire() -> bool:
            if not question.is_open:  # its answer is on the way, so the server may be acting on it
                return self.interrupt("outcome_unknown", answer_unconfirmed("--park-timeout"))
            cause = f"The call was cancelled: its question got no answer within {timeout:g} s (--park-timeout)."
            return self.interrupt("expired", Fault("expired", cause))

        self._questions.ask(
            question, timeout, self.call, self.stream if self._work.task else None, expire, self._place_for(question)
        )

    def _place_for(self, question: Question) -> WaitingPlace | None:
        """None unless the client could resume this stream on another replica, and find the question there."""
        call, context = self.call, self._context
        could_move = call.handover.wants_question(question) or call.inherited.place
        if not could_move or self._work.task is None or call.session is None or not self.stream.is_resumable:
            return None
        self.stream.start()
        if not self.stream.name:
            return None
        name = stream_place(call.session.id, self.stream.name)
        return WaitingPlace(name, self._describe, self._let_go, context.settings.timeouts.repeat)

    def _describe(self) -> Json:
        """Part of a stored format, which `ServedSession.carry_on` reads."""
        call = self.call
        request = {"id": self.request_id, "method": call.method, "params": self._params}
        facts = {"call_id": call.id, "needed_scopes": list(scopes.needed_by(call))}
        return request | facts | {"stream": self.stream.name, "sequence": self.stream.sequence}

    def _let_go(self) -> None:
        """The stream ends with no response, so the client resumes it."""
        self._questions.forget_all_of(self.call)
        self.interrupt("handed_over", None)

    def interrupt(self, why: str, fault: Fault | None) -> bool:
        """With no fault the client gets no response, as it expects after cancelling."""
        if not self._work.interrupt(why):
            return False
        self._questions.withdraw_all_of(self.call)
        self._end(fault)
        return True

    def _end(self, ending: Outcome | Fault | None) -> None:
        if ending is None:
            self.stream.end()
        elif isinstance(ending, Fault):
            response = codec.dumps(jsonrpc.error(self.request_id, ending.of_call(self.call.id).as_error()))
            self.stream.finish(response, status_for(ending), ending.headers, self._dropped_response)
        else:
            self.stream.finish(codec.dumps(ending.as_response(self.request_id)), 200, None, self._dropped_response)
        self._on_end(self)

    def _dropped_response(self) -> bytes:
        fault = UnknownOutcome(
            "the call ended, but its response is no longer kept (limits.max_replay_bytes, limits.memory)"
        )
        return codec.dumps(jsonrpc.error(self.request_id, fault.as_error()))
