"""The URL elicitation that takes a client's user to a review's page."""

import contextlib
from collections.abc import Callable

from gateway.auth.identity import digest
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.input_requests import ELICITATION_COMPLETE
from gateway.core.exchange.outcome import BY_GATEWAY, Outcome
from gateway.core.exchange.question import Channel, Question
from gateway.core.exchange.review_link import ReviewLink
from gateway.core.wire import mcp
from gateway.proxy.stages.reviews.cases import Cases
from gateway.proxy.stages.reviews.hitl import prompt_of
from gateway.proxy.stages.reviews.status import Asked

CANCEL = Outcome({"action": "cancel"}, decided_by=BY_GATEWAY)


def send_link(
    call: Call, link: ReviewLink, asked: Asked, url: str, client: Channel, on_refusal: Callable[[Outcome], object]
) -> None:
    async def deliver(answer: Outcome) -> None:
        if (refusal := refusal_in(answer)) is not None:
            on_refusal(refusal)

    link.number = asked.number
    params = {"mode": "url", "message": prompt_of(asked), "url": url}
    if call.client.era == "legacy":
        params["elicitationId"] = _elicitation_id(link)
    link.question = Question(mcp.ELICIT, params, deliver)
    client.ask(link.question)


def close_link(call: Call, link: ReviewLink, client: Channel | None) -> None:
    """The person has nothing more to do on the page."""
    question, link.question = link.question, None
    if question is not None and question.is_open:
        question.withdraw()
    elif call.client.era == "legacy" and client is not None:
        client.notify(ELICITATION_COMPLETE, {"elicitationId": _elicitation_id(link)})


def _elicitation_id(link: ReviewLink) -> str:
    """It is the same on every replica."""
    return digest(link.case_id, str(link.number))


def refusal_in(answer: Outcome) -> Outcome | None:
    """`accept` means only that the link was opened. The decision is made on the page."""
    if answer.is_error or (action := answer.body.get("action")) not in mcp.ELICIT_ACTIONS:
        return CANCEL
    return None if action == "accept" else Outcome({"action": action}, decided_by=answer.decided_by)


async def refuse_all(cases: Cases, case_id: str, refusal: Outcome) -> None:
    with contextlib.suppress(Fault):  # the question stays open until it expires
        status = await cases.holder_of(case_id).look(case_id)
        while status is not None and (asked := status.for_person) is not None:
            status = await cases.holder_of(case_id).answer(case_id, asked.number, refusal)
