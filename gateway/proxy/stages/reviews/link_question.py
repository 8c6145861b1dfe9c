"""The URL elicitation that takes a client's user to a review's page.

The client's request stays open for the result meanwhile. If the replica that sent the link goes away, the request comes
back to another one, where `ReturnedRequest` serves it.
"""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from gateway.auth import scopes
from gateway.auth.api_keys import digest
from gateway.config.settings import Settings
from gateway.core.background import spawn
from gateway.core.clock import Clock, resolve
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Fault, UnknownOutcome
from gateway.core.exchange.input_requests import ELICITATION_COMPLETE
from gateway.core.exchange.outcome import BY_GATEWAY, Outcome
from gateway.core.exchange.ports import Handler, check_caller
from gateway.core.exchange.question import Channel, Question, ReviewLink
from gateway.core.wire import mcp
from gateway.proxy.stages.reviews import results
from gateway.proxy.stages.reviews.cases import Cases
from gateway.proxy.stages.reviews.links import Links
from gateway.proxy.stages.reviews.results import prompt_of
from gateway.proxy.stages.reviews.status import Asked, CaseStatus
from gateway.proxy.stages.reviews.tools import ask_client

_CANCEL = Outcome({"action": "cancel"}, decided_by=BY_GATEWAY)
_RETRY_SECONDS = 0.25


def send_link(
    call: Call, link: ReviewLink, asked: Asked, url: str, client: Channel, on_refusal: Callable[[], object]
) -> None:
    """The decision is made on the page. A client that will not open it decides nothing, and gets the pending result."""

    async def deliver(answer: Outcome) -> None:
        if not _opens_link(answer):
            on_refusal()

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


def _opens_link(answer: Outcome) -> bool:
    return answer.body.get("action") == "accept"


async def _cancel_all(cases: Cases, case_id: str) -> None:
    with contextlib.suppress(Fault):  # the question stays open until it expires
        status = await cases.holder_of(case_id).look(case_id)
        while status is not None and (asked := status.for_person) is not None:
            status = await cases.holder_of(case_id).answer(case_id, asked.number, _CANCEL)


class ReturnedRequest:
    """It only waits for the case, as `await_review` does, so any number of them can run nothing twice."""

    def __init__(
        self,
        link: ReviewLink,
        settings: Settings,
        clock: Clock,
        cases: Cases,
        links: Callable[[], Links],
        inner: Handler,
    ) -> None:
        self._link = link
        self._settings = settings
        self._clock = clock
        self._cases = cases
        self._links = links
        self._inner = inner
        # The client has a link that has been neither withdrawn nor reported complete.
        self._has_link = True
        self._refused: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def serve(self, call: Call, channel: Channel) -> Outcome:
        cases, case_id = self._cases, self._link.case_id
        call.handover.note_return(lambda: not cases.holds(case_id))
        waiting = asyncio.ensure_future(self._wait(call, channel))
        endings: list[asyncio.Future[Any]] = [waiting, self._refused]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if waiting.done():
                return waiting.result()
            return results.pending(call, await self._status(call, None), self._settings.review, self._links())
        except asyncio.CancelledError:
            if call.interruption == "cancelled":
                spawn(_cancel_all(cases, case_id))
            raise
        finally:
            waiting.cancel()
            call.handover.forget_link()

    async def _wait(self, call: Call, channel: Channel) -> Outcome:
        link = self._link
        if call.caller.checked_upstream:
            await check_caller(call, self._inner)
        status = await self._status(call, None)
        scopes.guard(call, status.facts.needed_scopes)
        if (asked := status.for_person) is not None and asked.number == link.number:
            if link.is_open:
                send_link(call, link, asked, self._links().for_agent(status.facts), channel, self._refuse)
            elif link.answer is not None and not _opens_link(link.answer):
                self._refuse()
        link.is_open = False  # any later link is a new question
        link.on_ready()
        while True:
            self._update_link(call, status, channel)
            if status.for_client is not None:
                pass_on = partial(self._cases.holder_of(link.case_id).answer, link.case_id)
                await ask_client(status.for_client, channel, pass_on)
            status = await self._status(call, self._settings.routes[call.route].timeouts.hold)
            if status.ending is not None:
                self._update_link(call, status, channel)
                return results.final(call, status, status.ending)

    def _update_link(self, call: Call, status: CaseStatus, channel: Channel) -> None:
        link, asked = self._link, status.for_person
        if self._has_link and (asked is None or asked.number > link.number):
            self._has_link = False
            close_link(call, link, channel)
        if asked is not None and asked.number > link.number:
            self._has_link = True
            send_link(call, link, asked, self._links().for_agent(status.facts), channel, self._refuse)

    async def _status(self, call: Call, seconds: float | None) -> CaseStatus:
        """Looks at the case, or waits for news of it. The request cannot be sent again, so it outwaits the store."""
        case_id, give_up_at = self._link.case_id, self._clock.now() + self._settings.routes[call.route].timeouts.park
        while True:
            holder = self._cases.holder_of(case_id)
            try:
                status = await (holder.look(case_id) if seconds is None else holder.wait(case_id, call.caller, seconds))
            except Fault as fault:
                if fault.reason != "store_down" or self._clock.now() > give_up_at:
                    raise
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if status is None:
                raise UnknownOutcome("the call's review is no longer kept, or its replica is gone")
            return status

    def _refuse(self) -> None:
        resolve(self._refused)
