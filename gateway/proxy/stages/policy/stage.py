"""Applies one route's rules to each of its calls."""

from dataclasses import replace

from gateway.config.review import ReviewSettings
from gateway.config.settings import RouteSettings
from gateway.core.clock import Clock
from gateway.core.exchange.call import Call, CallRules
from gateway.core.exchange.faults import Fault, MissingCapability
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Handler, refusal_of_caller
from gateway.core.exchange.question import Channel, Confirmation
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.proxy.stages.policy.access import admit, note, require_scopes, shape_result
from gateway.proxy.stages.policy.annotations import ToolAnnotations
from gateway.proxy.stages.policy.apps import App, offer_app_forms, renders_app_forms, round_with_app
from gateway.proxy.stages.policy.channel import RuledChannel, lend_capabilities
from gateway.proxy.stages.policy.confirm import ask_to_confirm, confirmation_for, refusal_to_ask
from gateway.proxy.stages.policy.coverage import Coverage
from gateway.proxy.stages.policy.loading import rules_of_tool_lists
from gateway.proxy.stages.policy.ruleset import IndexedRules, RouteRules, Verdict

# A question that was asked before a reload still names the App of that time.
_MAX_RETIRED_APPS = 32
_FEATURES = {"tools": "tool", "prompts": "prompt", "resources": "resource"}


class RoutePolicy:
    """The rules stage of one route."""

    def __init__(self, route: str, settings: RouteSettings, clock: Clock, review: ReviewSettings) -> None:
        self._has_reviews = review.access is not None
        self._has_approvers = review.has_approvers
        self._route = route
        self.settings = settings
        self._annotations = ToolAnnotations(clock)
        self.rules = RouteRules(IndexedRules([]), route)
        self._apps: dict[str, App] = {}
        self._listening: set[RuledChannel] = set()

    def adopt(self, file: IndexedRules, coverage: Coverage) -> None:
        self._coverage = coverage
        old, self.rules = self.rules, RouteRules(file, self._route, [*rules_of_tool_lists(self.settings)])
        self._annotations.forget()  # a reload may have brought another server
        retired = [(uri, app) for uri, app in self._apps.items() if uri not in self.rules.apps]
        self._apps = dict(retired[-_MAX_RETIRED_APPS:]) | self.rules.apps
        if not self._listening:
            return
        for feature, notification in mcp.LIST_CHANGES.values():
            is_changed = old.shaping(_FEATURES[feature]) != self.rules.shaping(_FEATURES[feature])
            if feature == "tools" and self._has_reviews:  # `review` decides who is offered `await_review`
                is_changed |= old.reviewing() != self.rules.reviewing()
            if is_changed:
                for channel in list(self._listening):
                    if feature in channel.lists:
                        channel.notify(notification, {})

    async def run(self, call: Call, rules: RouteRules, channel: Channel, inner: Handler) -> Outcome:
        """`rules` are those that were in force when the call began."""
        as_sent = call.params
        try:
            return await self._run(call, rules, channel, inner)
        finally:
            call.params = as_sent  # the stages outside know only the client's names

    async def _run(self, call: Call, rules: RouteRules, channel: Channel, inner: Handler) -> Outcome:
        shown_name = call.shown_name = call.name or ""
        own = lend_capabilities(call, rules)
        _place(call, rules, Verdict())
        if call.method == mcp.READ_RESOURCE and (app := self._apps.get(call.name or "")) is not None:
            require_scopes(call, rules.verdict(None))
            return await _serve_app(call, app, inner)
        if isinstance(verdict := admit(call, rules), Outcome):
            return verdict
        confirmation = None
        if call.method == mcp.CALL_TOOL:
            verdict = await self._with_annotations(call, rules, verdict, inner)
            # A call that was taken over from another replica was confirmed there, and is already running.
            if verdict.get("confirm") and not call.inherited.was_sent:
                note(call, verdict.rules["confirm"])
                confirmation = confirmation_for(call, shown_name, verdict, has_approvers=self._has_approvers)
        elif call.method == mcp.LIST_TOOLS:
            self._annotations.forget()  # the rules must not know less than the client does
        _place(call, rules, verdict)
        if call.method == mcp.DISCOVER and rules.has("promote_after", call.client.name):
            call.rules = CallRules(promotes_tasks=True)
        elif call.method in mcp.ASKING:
            _set_up(call, verdict, own, confirmation, has_reviews=self._has_reviews)
        of_this_call = None if call.method == mcp.INITIALIZE else verdict
        ruled = RuledChannel(call, channel, lambda: self.rules, of_this_call, own, self._annotations)
        outcome = await self._forward(call, ruled, inner)
        if not outcome.is_error and not outcome.needs_input:
            if call.method in mcp.LISTS and rules is self.rules:
                self._coverage.watch(self._route, rules, call.method, call.params, outcome.body)
            outcome = Outcome(shape_result(call, rules, verdict, outcome.body))
            if call.method == mcp.INITIALIZE:
                self._follow_session(call, ruled, outcome.body)
        if rules.apps and rules.has("app", call.client.name) and renders_app_forms(own):
            return _for_app_host(call, verdict, outcome)
        return outcome

    async def _with_annotations(self, call: Call, rules: RouteRules, verdict: Verdict, inner: Handler) -> Verdict:
        if not rules.needs_annotations(tool := call.name or ""):
            return verdict
        call.placement.own_share = verdict.get("candidate")  # the hints that count are those of the tool's server
        verdict = rules.verdict("tool", tool, call.client.name, await self._annotations.is_destructive(call, inner))
        require_scopes(call, verdict)
        return verdict

    async def confirm(self, call: Call, confirmation: Confirmation, channel: Channel, inner: Handler) -> Outcome:
        if refusal := refusal_to_ask(call, confirmation, self.settings, has_reviews=self._has_reviews):
            return refusal
        # Nobody is asked on behalf of a caller whom the server would turn away.
        asked_under = self.rules
        refusal = await _refusal_by_server(call, inner)
        if refusal := refusal or await ask_to_confirm(call, confirmation, self.settings.limits, channel):
            return refusal
        if self.rules is not asked_under:
            await self._place_again(call, self.rules, inner)
        return await inner(call, channel)

    async def _place_again(self, call: Call, rules: RouteRules, inner: Handler) -> None:
        """No server has heard of the call yet, so it follows a cut-over or a rollback that came while it waited."""
        _place(call, rules, Verdict())
        tool = call.name or ""
        call.placement.own_share = rules.verdict("tool", tool, call.client.name).get("candidate")
        is_destructive = await self._annotations.is_destructive(call, inner) if rules.needs_annotations(tool) else None
        _place(call, rules, rules.verdict("tool", tool, call.client.name, is_destructive))

    async def _forward(self, call: Call, channel: RuledChannel, inner: Handler) -> Outcome:
        if call.method == mcp.LISTEN:
            self._listening.add(channel)
        try:
            outcome = await inner(call, channel)
        except Fault as fault:
            if fault.reason == "question_refused" and channel.lacking:
                raise MissingCapability(channel.lacking) from None
            raise
        finally:
            self._listening.discard(channel)
        if channel.lacking and outcome.failed and call.client.era == "modern" and not self.settings.keep_tool_errors:
            raise outcome.for_want_of(channel.lacking, call.without_secrets)
        return outcome

    def _follow_session(self, call: Call, channel: RuledChannel, description: Json) -> None:
        if call.session is not None and not call.session.closed:
            capabilities = jsonrpc.object_at(description, "capabilities")
            channel.lists = tuple(feature for feature in _FEATURES if mcp.offers(capabilities, feature, "listChanged"))
            self._listening.add(channel)
            call.session.on_close.append(lambda: self._listening.discard(channel))


def _place(call: Call, rules: RouteRules, verdict: Verdict) -> None:
    placement = call.placement
    placement.share = rules.verdict(None, "", call.client.name).get("candidate") or 0
    placement.own_share = verdict.get("candidate")
    placement.shadow = (call.method == mcp.CALL_TOOL and verdict.get("shadow")) or False
    if "candidate" in verdict.rules:
        note(call, verdict.rules["candidate"])


def _set_up(call: Call, verdict: Verdict, own: Json, confirmation: Confirmation | None, *, has_reviews: bool) -> None:
    settings = {"park": "park_timeout", "silence": "silence_timeout", "era": "era"}
    if has_reviews:
        settings["review"] = "review"
    if call.method == mcp.CALL_TOOL:
        settings |= {"replayable": "replayable", "promote_after": "promote_after"}
    decided = {}
    for action, attribute in settings.items():
        if action in verdict.rules:
            note(call, verdict.rules[action])
            decided[attribute] = verdict.get(action)
    if verdict.get("decline"):
        decided |= {"decline": verdict.get("decline"), "declined_by": verdict.rules["decline"].label}
    if needs_confirming := bool(verdict.get("confirm")) and call.method == mcp.CALL_TOOL:
        decided["replayable"] = False  # an approval is good for one run
    if decided:
        call.rules = replace(call.rules, confirmation=confirmation, **decided)
    answers_by_rule = "roots" in verdict.rules or verdict.get("decline") == "always"
    if call.relays_rounds and (needs_confirming or answers_by_rule or call.client.capabilities is not own):
        call.keep_questions_in_sight()


def _for_app_host(call: Call, verdict: Verdict, outcome: Outcome) -> Outcome:
    if outcome.code == jsonrpc.METHOD_NOT_FOUND and call.method in mcp.LISTS and call.method.startswith("resources/"):
        return Outcome(
            {mcp.LISTS[call.method].member: []}
        )  # the host was told of resources, which only the gateway has
    if outcome.needs_input and "app" in verdict.rules:
        if (result := round_with_app(outcome.body, verdict.get("app"))) is not outcome.body:
            note(call, verdict.rules["app"])
        return Outcome(result)
    if call.method in (mcp.INITIALIZE, mcp.DISCOVER) and not outcome.is_error:
        varies = {"cacheScope": "private"} if call.client.era == "modern" else {}
        return Outcome(offer_app_forms(outcome.body) | varies)
    return outcome


async def _serve_app(call: Call, app: App, inner: Handler) -> Outcome:
    return await _refusal_by_server(call, inner) or Outcome(app.as_result())


async def _refusal_by_server(call: Call, inner: Handler) -> Outcome | None:
    """Unless the gateway checks credentials, only the server can tell whether this caller is let in."""
    return None if call.caller.hidden_from_server else await refusal_of_caller(call, inner)
