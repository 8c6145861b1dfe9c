"""The gateway's answers in place of a client, and the capabilities that it lends the client to give them."""

from dataclasses import replace

from gateway.core.background import spawn
from gateway.core.exchange.call import Call
from gateway.core.exchange.outcome import Decider, Outcome
from gateway.core.exchange.question import Question
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.proxy.stages.policy.access import client_name, note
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
    if rules.has("decline", client_name(call)) and missing_capability(mcp.ELICIT, {}, declared):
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
