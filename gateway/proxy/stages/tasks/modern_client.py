"""Serves a held task to a modern client."""

import asyncio

from gateway.core.background import spawn
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import ClientFault, NotDelivered, as_fault
from gateway.core.exchange.input_requests import AnswerTimeout
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import PreparedAnswer
from gateway.core.exchange.task_faults import cancelled
from gateway.core.wire import tasks
from gateway.proxy.stages.tasks.held import HeldTask


async def serve(task: HeldTask, call: Call, timeout: AnswerTimeout) -> Outcome:
    if call.method == tasks.GET:
        task.collect()
        return Outcome(task.details() | {"resultType": "complete"})
    if call.method == tasks.CANCEL:
        task.interrupt("cancelled", cancelled("the client"))
        task.collect()  # this client need never poll again
    else:
        # A client that hangs up must not cut its own answer short.
        await asyncio.shield(spawn(_deliver(task, _prepare(task, call.params.get("inputResponses")), timeout)))
    return Outcome({"resultType": "complete"})


def _prepare(task: HeldTask, answers: object) -> list[PreparedAnswer]:
    """Raises for the first malformed answer, before any is sent. Keys that are not open are passed over."""
    if not isinstance(answers, dict):
        raise ClientFault("malformed_answer", "tasks/update needs params.inputResponses, as an object.")
    prepared = []
    for key, question in task.questions.items():
        if key in answers:
            if not isinstance(answers[key], dict):
                raise ClientFault("malformed_answer", f"The answer {key!r} in inputResponses must be an object.")
            prepared.append(question.prepare(Outcome(answers[key])))
    return prepared


async def _deliver(task: HeldTask, prepared: list[PreparedAnswer], timeout: AnswerTimeout) -> None:
    try:
        for answer in prepared:
            if not task.is_over:
                await timeout.send(answer, task.call)
    except NotDelivered:
        raise  # the question is open again
    except Exception as error:
        task.interrupt("failed", fault := as_fault(error))
        raise fault from None
