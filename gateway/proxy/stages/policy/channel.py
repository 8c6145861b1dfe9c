"""The way back to a client, under the rules: which questions they answer themselves, and what they hide."""

from collections.abc import Callable
from dataclasses import replace

from gateway.core.background import spawn
from gateway.core.exchange.call import Call
from gateway.core.exchange.outcome import Decider, Outcome
from gateway.core.exchange.question import Channel, Question
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.proxy.stages.policy.access import holds_scopes, note
from gateway.proxy.stages.policy.annotations import ToolAnnotations
from gateway.proxy.stages.policy.apps import renders_app_forms, with_app
from gateway.proxy.stages.policy.ruleset import RouteRules, Verdict
from gateway_rules import missing_capability

# The code that the specification gives a client whose user turns sampling down.
_USER_REJECTED = -1


def lend_capabilities(call: Call, rules: RouteRules) -> Json:
    """Declares the capabilities for which a rule answers, and returns those that the client itself declared.

    What is added does not depend on the call, so that a caller keeps one upstream session.
    """
    session = call.session
    own = call.client.capabilities if call.client.own_capabilities is None else call.client.own_capabilities
    if session is not None and call.method != mcp.INITIALIZE:
        return own
    lent: Json = {}
    if rules.has("roots") and missing_capability(mcp.LIST_ROOTS, {}, own):
        lent["roots"] = {}
    declared = call.client.capabilities  # with what reviews have lent
    if rules.has("decline", call.client.name) and missing_capability(mcp.ELICIT, {}, declared):
        lent["elicitation"] = jsonrpc.object_at(own, "elicitation") | {"form": {}}
    if lent:
        call.client = replace(call.client, capabilities=declared | lent, own_capabilities=own)
        if session is not None:
            session.client = call.client
            session.handshake = call.params = call.params | {"capabilities": declared | lent}
    return own


def answer_by_rule(call: Call, verdict: Verdict, own: Json, question: Question) -> bool:
    """Whether a rule answered. Otherwise the question is ready for the client."""
    strictest = question.rules
    when = verdict.get("decline") if strictest is None else strictest.decline
    if question.method == mcp.LIST_ROOTS and "roots" in verdict.rules:
        label, answer = verdict.rules["roots"].label, Outcome({"roots": verdict.get("roots")})
    elif question.method in (mcp.ELICIT, mcp.SAMPLE) and _declines(when, own, question):
        label = verdict.rules["decline"].label if strictest is None else strictest.declined_by
        answer = _declined(question)
    else:
        if "app" in verdict.rules and renders_app_forms(own):
            native, question.params = question.params, with_app(question.method, question.params, verdict.get("app"))
            if question.params is not native:
                note(call, verdict.rules["app"])
        return False
    if label not in call.operator_rules:
        call.operator_rules.append(label)
    spawn(question.answer(replace(answer, decided_by=Decider("rule", label))))
    return True


def _declines(when: object, own: Json, question: Question) -> bool:
    if when == "if_unsupported":
        return missing_capability(question.method, question.params, own) is not None
    return bool(when == "always")


def _declined(question: Question) -> Outcome:
    if question.method == mcp.ELICIT:
        return Outcome({"action": "decline"})
    return Outcome.error(_USER_REJECTED, "A rule of the gateway's operator declines sampling.")


class RuledChannel:
    """Applies the operator's rules to a server's questions and notifications.

    Without a `verdict` it is a session's own channel, which outlives its call and follows the current rules.
    """

    __slots__ = ("_annotations", "_call", "_channel", "_current", "_own", "_verdict", "lacking", "lists")

    def __init__(
        self,
        call: Call,
        channel: Channel,
        current: Callable[[], RouteRules],
        verdict: Verdict | None,
        own: Json,
        annotations: ToolAnnotations,
    ) -> None:
        # Capabilities that the gateway declared for the client, and that a question then needed from the client.
        self.lacking: Json = {}
        # The features whose list changes the client hears of.
        self.lists: tuple[str, ...] = ()
        self._call = call
        self._channel = channel
        self._current = current
        self._verdict = verdict
        self._own = own
        self._annotations = annotations

    def notify(self, method: str, params: Json) -> None:
        if method == mcp.ACKNOWLEDGED:
            honoured = jsonrpc.object_at(params, "notifications")
            self.lists = tuple(feature for flag, (feature, _) in mcp.LIST_CHANGES.items() if honoured.get(flag))
        elif method == mcp.RESOURCE_UPDATED and isinstance(uri := params.get("uri"), str):
            call, verdict = self._call, self._current().verdict("resource", uri)
            if verdict.get("hide") or not holds_scopes((call.session or call).caller, verdict):
                return
        elif method == mcp.LIST_CHANGES["toolsListChanged"][1]:
            self._annotations.forget()
        self._channel.notify(method, params)

    def ask(self, question: Question) -> None:
        call = self._call
        verdict = self._verdict or self._current().verdict(None, client=call.client.name)
        if answer_by_rule(call, verdict, self._own, question):
            return
        required = missing_capability(question.method, question.params, self._own)
        review = verdict.get("review") if question.rules is None else question.rules.review
        is_reviewed = question.mode in call.client.reviewed_modes and review != "never"
        if (
            required
            and not is_reviewed
            and not missing_capability(question.method, question.params, call.client.capabilities)
        ):
            self.lacking |= required
            question.refuse(f"The client did not declare the capability for {question.method}.")
        else:
            self._channel.ask(question)
