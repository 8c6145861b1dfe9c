"""A legacy client's call. It goes on when the client's connection drops, and ends when the client cancels it."""

import asyncio
from collections.abc import Callable
from typing import cast

from gateway.downstream.context import RouteContext
from gateway.downstream.legacy.questions import OpenQuestions
from gateway.downstream.legacy.streams import Stream
from gateway.exchange.answer_timeout import answer_unconfirmed
from gateway.exchange.call import Call
from gateway.exchange.faults import Challenge, Fault, UnknownOutcome, as_fault
from gateway.exchange.outcome import Outcome
from gateway.exchange.question import Question
from gateway.wire import codec, jsonrpc
from gateway.wire.codec import Json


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
        self._task: asyncio.Future[Outcome] | None = asyncio.ensure_future(context.handler(call, self))
        self._task.add_done_callback(self._task_done)

    def notify(self, method: str, params: Json) -> None:
        if self._task is not None:
            self.stream.send(codec.dumps(jsonrpc.notification(method, params)))

    def ask(self, question: Question) -> None:
        timeout = self.call.park_timeout or self._context.settings.timeouts.park

        def expire() -> bool:
            if not question.is_open:  # its answer is on the way, so the server may be acting on it
                return self.interrupt("outcome_unknown", answer_unconfirmed("--park-timeout"))
            cause = f"The call was cancelled: its question got no answer within {timeout:g} s (--park-timeout)."
            return self.interrupt("expired", Fault("expired", cause))

        self._questions.ask(question, timeout, self.call, self.stream if self._task else None, expire)

    def interrupt(self, why: str, fault: Fault | None) -> bool:
        """With no fault the client gets no response, as it expects after cancelling."""
        if self._task is None or not self._task.cancel():
            return False
        self.call.interruption = why
        self._questions.withdraw_all_of(self.call)
        self._end(fault)
        return True

    def _task_done(self, task: "asyncio.Future[Outcome]") -> None:
        error = None if task.cancelled() else task.exception()
        if self._task is None:
            return
        if task.cancelled():
            self._end(UnknownOutcome("the call was cancelled"))
        else:
            self._end(task.result() if error is None else as_fault(cast(Exception, error)))

    def _end(self, ending: Outcome | Fault | None) -> None:
        self._task = None
        if ending is None:
            self.stream.end()
        elif isinstance(ending, Fault):
            response = codec.dumps(jsonrpc.error(self.request_id, ending.of_call(self.call.id).as_error()))
            self.stream.finish(response, status_for(ending), ending.headers, self._dropped_response)
        else:
            self.stream.finish(codec.dumps(ending.as_response(self.request_id)), 200, None, self._dropped_response)
        self._on_end(self)

    def _dropped_response(self) -> bytes:
        fault = UnknownOutcome("the call ended, but its response is no longer kept (limits.max_replay_bytes)")
        return codec.dumps(jsonrpc.error(self.request_id, fault.as_error()))
