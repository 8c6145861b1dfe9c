"""Applies one route's rules to each of its calls."""

from collections.abc import Sequence

from gateway.exchange.call import Call
from gateway.exchange.faults import Fault, foreign_state, missing_capability
from gateway.exchange.outcome import Outcome
from gateway.exchange.ports import Handler
from gateway.exchange.question import Channel, NoChannel
from gateway.policy.access import admit, client_name, note, require_scopes
from gateway.policy.apps import App, offer_app_forms, renders_app_forms, round_with_app
from gateway.policy.channel import RuledChannel
from gateway.policy.questions import lend_capabilities
from gateway.policy.results import LISTS, shape_result
from gateway.policy.ruleset import LoadedRule, RouteRules, Verdict
from gateway.wire import jsonrpc, mcp
from gateway.wire.codec import Json

# A question that was asked before a reload still names the App of that time.
_MAX_RETIRED_APPS = 32
_FEATURES = {"tools": "tool", "prompts": "prompt", "resources": "resource"}


class RoutePolicy:
    """The rules stage of one route. A call keeps the rules that were in force when it began."""

    def __init__(self, route: str) -> None:
        self._route = route
        self._rules = RouteRules([], route)
        self._apps: dict[str, App] = {}
        self._listening: set[RuledChannel] = set()

    def adopt(self, loaded: Sequence[LoadedRule]) -> None:
        old, self._rules = self._rules, RouteRules(loaded, self._route)
        retired = [(uri, app) for uri, app in self._apps.items() if uri not in self._rules.apps]
        self._apps = dict(retired[-_MAX_RETIRED_APPS:]) | self._rules.apps
        for feature, notification in mcp.LIST_CHANGES.values():
            if old.shaping(_FEATURES[feature]) != self._rules.shaping(_FEATURES[feature]):
                for channel in list(self._listening):
                    if feature in channel.lists:
                        channel.notify(notification, {})

    def review_choices(self, call: Call) -> set[str]:
        return self._rules.review_choices(client_name(call))

    def _current(self) -> RouteRules:
        return self._rules

    async def run(self, call: Call, channel: Channel, inner: Handler) -> Outcome:
        as_sent = call.params
        try:
            return await self._run(call, channel, inner)
        finally:
            call.params = as_sent  # the stages outside know only the client's names

    async def _run(self, call: Call, channel: Channel, inner: Handler) -> Outcome:
        rules = self._rules
        own = lend_capabilities(call, rules)
        if call.method == mcp.READ_RESOURCE and (app := self._apps.get(call.name or "")) is not None:
            require_scopes(call, rules.verdict(None))
            return await _serve_app(call, app, inner)
        if isinstance(verdict := admit(call, rules), Outcome):
            return verdict
        if call.method == mcp.DISCOVER and rules.has("promote_after", client_name(call)):
            call.promotes_tasks = True
        elif call.method in mcp.ASKING:
            _set_up(call, verdict, own)
        ruled = RuledChannel(call, channel, self._current, None if call.method == mcp.INITIALIZE else verdict, own)
        outcome = await self._forward(call, ruled, inner)
        if not outcome.is_error and not outcome.needs_input:
            outcome = Outcome(shape_result(call, rules, verdict, outcome.body))
            if call.method == mcp.INITIALIZE:
                self._follow_session(call, ruled, outcome.body)
        if rules.apps and rules.has("app", client_name(call)) and renders_app_forms(own):
            return _for_app_host(call, verdict, outcome)
        return outcome

    async def _forward(self, call: Call, channel: RuledChannel, inner: Handler) -> Outcome:
        if call.method == mcp.LISTEN:
            self._listening.add(channel)
        try:
            outcome = await inner(call, channel)
        except Fault as fault:
            if fault.reason == "question_refused" and channel.lacking:
                raise missing_capability(channel.lacking) from None
            raise
        finally:
            self._listening.discard(channel)
        if channel.lacking and outcome.failed and call.client.era == "modern":
            raise missing_capability(channel.lacking)
        return outcome

    def _follow_session(self, call: Call, channel: RuledChannel, description: Json) -> None:
        if call.session is not None and not call.session.closed:
            capabilities = jsonrpc.object_at(description, "capabilities")
            channel.lists = tuple(feature for feature in _FEATURES if mcp.offers(capabilities, feature, "listChanged"))
            self._listening.add(channel)
            call.session.on_close.append(lambda: self._listening.discard(channel))


def _set_up(call: Call, verdict: Verdict, own: Json) -> None:
    settings = {"park": "park_timeout", "silence": "silence_timeout", "review": "review", "era": "era"}
    if call.method == mcp.CALL_TOOL:
        settings |= {"replayable": "replayable", "promote_after": "promote_after"}
    for action, attribute in settings.items():
        if action in verdict.rules:
            note(call, verdict.rules[action])
            setattr(call, attribute, verdict.get(action))
    answers_by_rule = "roots" in verdict.rules or verdict.get("decline") == "always"
    if call.relays_rounds and (answers_by_rule or call.client.capabilities is not own):
        # The gateway must see the questions, and the client must not answer them past it.
        if call.retry and "requestState" in call.retry:
            raise foreign_state()
        call.relays_rounds, call.retry = False, None


def _for_app_host(call: Call, verdict: Verdict, outcome: Outcome) -> Outcome:
    if outcome.code == jsonrpc.METHOD_NOT_FOUND and call.method in LISTS and call.method.startswith("resources/"):
        return Outcome({LISTS[call.method][0]: []})  # the host was told of resources, which only the gateway has
    if outcome.needs_input and "app" in verdict.rules:
        if (result := round_with_app(outcome.body, verdict.get("app"))) is not outcome.body:
            note(call, verdict.rules["app"])
        return Outcome(result)
    if call.method in (mcp.INITIALIZE, mcp.DISCOVER) and not outcome.is_error:
        varies = {"cacheScope": "private"} if call.client.era == "modern" else {}
        return Outcome(offer_app_forms(outcome.body) | varies)
    return outcome


async def _serve_app(call: Call, app: App, inner: Handler) -> Outcome:
    if not call.caller.hidden_from_server:  # only the server can tell whether this caller is let in
        check = call.aside(mcp.DISCOVER, {})
        if (outcome := await inner(check, NoChannel())).is_error:
            return outcome
    return Outcome(app.as_result())
