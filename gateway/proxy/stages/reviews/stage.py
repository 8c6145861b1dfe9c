"""The pipeline stage: lends the modes, lists and serves the gateway's tools, and runs calls so that they can wait."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gateway.config.review import ReviewSettings
from gateway.config.settings import Settings
from gateway.core.clock import Clock
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Handler, check_caller
from gateway.core.exchange.question import Channel, Question, WatchedChannel
from gateway.core.wire import jsonrpc, mcp, tasks
from gateway.core.wire.codec import Json
from gateway.core.wire.mcp import ANSWER_REVIEW, AWAIT_REVIEW
from gateway.proxy.stages.policy.apps import App
from gateway.proxy.stages.policy.policy import Policy
from gateway.proxy.stages.reviews.announcing import Announcer
from gateway.proxy.stages.reviews.app_form import load_app, shows_apps, with_apps_offered
from gateway.proxy.stages.reviews.cases import Cases
from gateway.proxy.stages.reviews.link_question import ReturnedRequest
from gateway.proxy.stages.reviews.links import Links
from gateway.proxy.stages.reviews.reviewed_call import ReviewedCall, lend_modes
from gateway.proxy.stages.reviews.tools import ReviewTools, tool_definitions


class ReviewStage:
    """It sits outside the `gates`, so that a reviewed call is counted, bounded and logged for its whole life.

    The requests that it serves itself pass the gates separately.
    """

    def __init__(
        self,
        settings: Settings,
        clock: Clock,
        policy: Policy,
        cases: Cases,
        links: Callable[[], Links],
        announcer: Announcer,
        gates: Sequence[Callable[[Handler], Handler]],
        inner: Handler,
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._policy = policy
        self._cases = cases
        self._links = links
        self._announcer = announcer
        self._gates = gates
        self._inner = inner
        self._tools = ReviewTools(settings, clock, cases, links, inner)
        self._app = load_app() if _allows_app(settings.review) else None

    async def __call__(self, call: Call, channel: Channel) -> Outcome:
        if (described := call.inherited.place) is not None and "case" in described:
            return await self._reviewed(call, channel, may_use_app=False, everything=False).carry_on(
                self._inner, described
            )
        if call.review_link is not None:
            parts = self._settings, self._clock, self._cases, self._links, self._inner
            return await self._through_gates(ReturnedRequest(call.review_link, *parts).serve, call, channel)
        choices = self._policy.review_choices(call)
        if choices != {"never"}:
            lend_modes(call)
        if self._settings.review.all and choices != {"never"}:
            call.rules, choices = replace(call.rules, review="always"), choices | {"always"}
        is_reviewed = choices != {"never"}  # even a client that has every mode may cancel a question unseen
        app = self._app if "form" in call.client.reviewed_modes and shows_apps(call.client) else None
        if call.method == mcp.LIST_TOOLS:
            outcome = await self._inner(call, _NoReviewChannel(call, channel, reviews_everything="always" in choices))
            return _with_tools(call, outcome, tool_definitions(app) if is_reviewed else [])
        if call.is_notification or not (is_reviewed or call.method == mcp.INITIALIZE):
            return await self._inner(call, channel)
        if call.method == mcp.CALL_TOOL and call.name in (AWAIT_REVIEW, ANSWER_REVIEW if app else AWAIT_REVIEW):
            return await self._through_gates(self._tools.serve, call, channel)
        if call.method == mcp.READ_RESOURCE and self._app is not None and call.name == self._app.uri:
            return await self._through_gates(partial(self._serve_app, self._app), call, channel)
        if call.method in mcp.ASKING or call.method == tasks.RESULT:
            return await self._run(call, channel, choices, may_use_app=app is not None and call.method == mcp.CALL_TOOL)
        outcome = await self._inner(call, _NoReviewChannel(call, channel, reviews_everything="always" in choices))
        return outcome if app is None else _for_app_host(call, outcome)

    async def _run(self, call: Call, channel: Channel, choices: set[str], *, may_use_app: bool) -> Outcome:
        if call.relays_rounds and _must_see_questions(call, choices):
            call.keep_questions_in_sight()
        if (status := await self._cases.same_call(call)) is not None:
            return await self._through_gates(partial(self._tools.join, status), call, channel)
        # A request for a task's result does not name its tool, so no rule can say that it needs no review.
        everything = call.method == tasks.RESULT and "always" in choices
        return await self._reviewed(call, channel, may_use_app=may_use_app, everything=everything).run(self._inner)

    def _reviewed(self, call: Call, channel: Channel, *, may_use_app: bool, everything: bool) -> ReviewedCall:
        parts = self._settings, self._clock, self._cases, self._links, self._announcer
        return ReviewedCall(call, channel, *parts, may_use_app=may_use_app, reviews_everything=everything)

    async def _through_gates(self, handler: Handler, call: Call, channel: Channel) -> Outcome:
        for gate in reversed(self._gates):
            handler = gate(handler)
        return await handler(call, channel)

    async def _serve_app(self, app: App, call: Call, _channel: Channel) -> Outcome:
        if not call.caller.hidden_from_server:  # only the server can tell whether this caller is let in
            await check_caller(call, self._inner)
        return Outcome(app.as_result())


class _NoReviewChannel(WatchedChannel):
    """For a session's own channel, and for requests such as lists: there is no call to come back to."""

    def __init__(self, call: Call, channel: Channel, *, reviews_everything: bool) -> None:
        self._modes = call.client.reviewed_modes
        super().__init__(channel)
        self._reviews_everything = reviews_everything

    def ask(self, question: Question) -> None:
        is_always = self._reviews_everything if question.rules is None else question.rules.review == "always"
        if question.mode is not None and (is_always or question.mode in self._modes):
            question.refuse("This question needs a review, and the gateway cannot tell which call it belongs to.")
        else:
            self._channel.ask(question)


def _must_see_questions(call: Call, choices: set[str]) -> bool:
    """Two modern peers keep their own rounds where holding them would only catch a `cancel`, and could do harm.

    A held round would not outlast the refresh of a forwarded token, and one that has begun cannot be taken over.
    """
    if call.client.reviewed_modes or "always" in choices:
        return True
    has_forwarded_token = call.caller.has_credential and not call.caller.verified
    return not has_forwarded_token and "requestState" not in (call.retry or {})


def _allows_app(review: ReviewSettings) -> bool:
    """In an App the caller's own user answers, with a key that some hosts show to the model."""
    is_barred = review.access == "sign_in" and review.sign_in is not None and not review.sign_in.allow_caller
    return (review.access == "link" if review.app is None else review.app) and not is_barred


def _with_tools(call: Call, outcome: Outcome, own: list[Json]) -> Outcome:
    if outcome.is_error or not isinstance(listed := outcome.body.get("tools"), list):
        return outcome
    names = [tool["name"] for tool in own]
    if clash := next((tool["name"] for tool in listed if isinstance(tool, dict) and tool.get("name") in names), None):
        cause = f"The server has a tool named {clash}, which reviews need. Give it another name with a `rename` rule."
        raise Fault("tool_name_clash", cause)
    # The list now depends on who asks, so no shared cache may keep it.
    varies = {"cacheScope": "private"} if call.client.era == "modern" else {}
    return Outcome(outcome.body | varies | {"tools": listed if call.params.get("cursor") else [*listed, *own]})


def _for_app_host(call: Call, outcome: Outcome) -> Outcome:
    if outcome.code == jsonrpc.METHOD_NOT_FOUND and call.method in mcp.LISTS and call.method.startswith("resources/"):
        return Outcome(
            {mcp.LISTS[call.method].member: []}
        )  # the host was told of resources, which only the gateway has
    if call.method in (mcp.INITIALIZE, mcp.DISCOVER) and not outcome.is_error:
        varies = {"cacheScope": "private"} if call.client.era == "modern" else {}
        return Outcome(with_apps_offered(outcome.body) | varies)
    return outcome
