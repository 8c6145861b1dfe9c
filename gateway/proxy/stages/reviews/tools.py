"""The gateway's own tools: `await_review` for the model, and `answer_review` for the App."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable

from gateway.auth import scopes
from gateway.config.settings import Settings
from gateway.core.clock import Clock
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import ClientFault, Fault
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Handler, check_caller
from gateway.core.exchange.question import Asking, Channel, Question
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.core.wire.mcp import ANSWER_REVIEW, AWAIT_REVIEW
from gateway.proxy.stages.policy.apps import App
from gateway.proxy.stages.reviews import results
from gateway.proxy.stages.reviews.app_form import answer_from_app, shows_apps, with_view, without_view
from gateway.proxy.stages.reviews.cases import Cases, is_key, session_digest
from gateway.proxy.stages.reviews.links import Links
from gateway.proxy.stages.reviews.status import Asked, CaseStatus

_CASE_ID = {"type": "string", "description": "The case_id of a result whose status is human_input_required."}
_POLL = {"type": "integer", "description": "The number that the latest such result gave."}
_PROGRESS_SECONDS = 10
_FIRST_WITH_PROGRESS_MESSAGE = "2025-03-26"
_UNKNOWN = (
    "No review with this case_id is known for this caller. Check that it was copied exactly. If it was, the review is "
    "no longer kept (review.keep) or its gateway has stopped, and the call's outcome is unknown: check before you "
    "send it again."
)


def tool_definitions(app: App | None) -> list[Json]:
    waiting: Json = {
        "name": AWAIT_REVIEW,
        "description": "Waits for a person to answer a call that returned human_input_required, and returns that "
        "call's real result. If it returns human_input_required again, call it again with the next poll. It "
        "approves nothing.",
        "inputSchema": {"type": "object", "properties": {"case_id": _CASE_ID, "poll": _POLL}, "required": ["case_id"]},
        "annotations": {"readOnlyHint": True, "openWorldHint": False},
    }
    if app is None:
        return [waiting]
    properties = {"case_id": _CASE_ID, "key": {"type": "string"}, "entries": {"type": "string"}}
    answering = {
        "name": ANSWER_REVIEW,
        "description": "Only for the review form, which has the key. A model cannot use it.",
        "inputSchema": {"type": "object", "properties": properties, "required": ["case_id", "key"]},
        "_meta": {"ui": {"visibility": ["app"]}},
    }
    return [waiting | {"_meta": {"ui": {"resourceUri": app.uri}}}, answering]


class ReviewTools:
    """`inner` is the rest of the route's pipeline, where the server can be asked whether it accepts a caller."""

    def __init__(self, settings: Settings, clock: Clock, cases: Cases, links: Callable[[], Links], inner: Handler):
        self._settings = settings
        self._clock = clock
        self._cases = cases
        self._links = links
        self._inner = inner

    async def serve(self, call: Call, channel: Channel) -> Outcome:
        arguments = jsonrpc.object_at(call.params, "arguments")
        if not isinstance(case_id := arguments.get("case_id"), str):
            return results.failure(call, "invalid_params", "Give case_id, as a string.")
        case_id, hold = case_id.strip(), self._hold(call)
        deadline = self._clock.now() + hold
        # Finding the case and checking its caller may both need the server, which may be unreachable.
        finding = asyncio.ensure_future(self._find(call, case_id))
        try:
            if not await self._clock.wait(hold, finding):
                return results.unconfirmed(call, case_id)
        finally:
            finding.cancel()
        if isinstance(status := finding.result(), Outcome):
            return status
        if status.facts.method not in results.TOOL_METHODS:
            sentence = f"This review is not of a tool. Send the same {status.facts.method} request again."
            return results.failure(call, "invalid_params", sentence)
        if call.name == ANSWER_REVIEW:
            return await self._answer(call, status, arguments)
        reporting = asyncio.ensure_future(self._report_progress(call, channel, status))
        try:
            return await self._wait(call, channel, case_id, deadline - self._clock.now())
        finally:
            reporting.cancel()

    def _hold(self, call: Call) -> float:
        timeouts = self._settings.routes[call.route].timeouts
        return timeouts.hold if _progress_token(call) is None else timeouts.hold_with_progress or timeouts.hold

    async def _find(self, call: Call, case_id: str) -> CaseStatus | Outcome:
        """The caller's case, or else what the caller is told."""
        status = await self._cases.holder_of(case_id).look(case_id)
        if status is not None and _belongs_to(status, call):
            await self._check_caller(call, status)
            return status
        if status is not None and _may_have_new_token(status, call):
            return results.for_other_credentials(call, status)
        return results.failure(call, "review_unknown", _UNKNOWN)

    async def _report_progress(self, call: Call, channel: Channel, status: CaseStatus) -> None:
        if (token := _progress_token(call)) is None or status.for_person is None:
            return
        report = {mcp.PROGRESS_TOKEN: token}
        if call.client.revision >= _FIRST_WITH_PROGRESS_MESSAGE:
            report["message"] = results.where_to_answer(status, self._settings.review, self._links())
        for count in itertools.count(1):
            channel.notify(mcp.PROGRESS, report | {"progress": count})
            await self._clock.sleep(_PROGRESS_SECONDS)

    async def join(self, status: CaseStatus, call: Call, channel: Channel) -> Outcome:
        """For the same call, sent again. Its caller may have missed the first reply, so it is not kept waiting."""
        await self._check_caller(call, status)
        timeouts = self._settings.routes[call.route].timeouts
        if status.for_person is not None and status.for_client is None and status.facts.app_key is not None:
            return results.pending(call, status, self._settings.review, self._links())  # the App is yet to be shown
        outcome = await self._wait(call, channel, status.facts.id, 0 if status.for_person else timeouts.hold)
        if status.ending is not None and self._clock.wall() - status.ending.at > timeouts.repeat:
            return results.marked_as_earlier(outcome, status.ending)
        return outcome

    async def _check_caller(self, call: Call, status: CaseStatus) -> None:
        scopes.guard(call, status.facts.needed_scopes)
        if call.caller.checked_upstream:
            await check_caller(call, self._inner)

    async def _wait(self, call: Call, channel: Channel, case_id: str, seconds: float) -> Outcome:
        holder, deadline = self._cases.holder_of(case_id), self._clock.now() + seconds
        while (status := await holder.wait(case_id, call.caller, deadline - self._clock.now())) is not None:
            if status.ending is not None:
                return without_view(results.final(call, status, status.ending))
            if (asked := status.for_client) is None:
                outcome = results.pending(call, status, self._settings.review, self._links())
                # A client without Apps may show `_meta`, and so the key, to its model.
                has_app = call.name == AWAIT_REVIEW and status.facts.app_key is not None and shows_apps(call.client)
                return Outcome(with_view(outcome.body, status)) if has_app else outcome
            await ask_client(asked, channel, lambda number, answer: holder.answer(case_id, number, answer))
            deadline = self._clock.now() + self._settings.routes[call.route].timeouts.hold
        return results.failure(call, "review_unknown", _UNKNOWN)

    async def _answer(self, call: Call, status: CaseStatus, arguments: Json) -> Outcome:
        if not is_key(arguments.get("key"), status.facts.app_key):
            return results.failure(call, "review_forbidden", "Only a person can answer, in the form. Nothing changed.")
        return await answer_from_app(self._cases.holder_of(status.facts.id), status, arguments)


def _progress_token(call: Call) -> object:
    return jsonrpc.object_at(call.params, "_meta").get(mcp.PROGRESS_TOKEN)


def _may_have_new_token(status: CaseStatus, call: Call) -> bool:
    """The gateway cannot tell a forwarded token that was refreshed from another caller's."""
    return status.facts.route == call.route and call.caller.has_credential and not call.caller.verified


def _belongs_to(status: CaseStatus, call: Call) -> bool:
    """A session's id holds its calls together when an unverified token is refreshed."""
    facts = status.facts
    is_same_session = facts.session is not None and facts.session == session_digest(call)
    return facts.route == call.route and (facts.owner == call.caller.owner or is_same_session)


async def ask_client(asked: Asked, channel: Channel, pass_on: Callable[[int, Outcome], Awaitable[object]]) -> None:
    """A question that the client takes itself, such as sampling, travels with the request that waits for the case."""

    async def deliver(answer: Outcome) -> None:
        try:
            await pass_on(asked.number, answer)
        except ClientFault as fault:  # this answer cannot be given again, so the server must hear that none is coming
            await pass_on(asked.number, Outcome.error(jsonrpc.INVALID_PARAMS, fault.message))
        except Fault as fault:
            if fault.reason != "review_closed":
                raise

    question, asking = Question(asked.method, asked.params, deliver), Asking()
    # `deliver` has passed the answer on, so only the end of the wait matters here.
    question.when_settled(lambda _: asking.take("settled", Outcome({})))
    await asking.wait(channel, [question])
