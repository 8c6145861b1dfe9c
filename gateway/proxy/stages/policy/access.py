"""Decides what a request acts on, and whether this caller may: hiding, renaming and scopes on the way in."""

from dataclasses import dataclass
from typing import TypeVar

from gateway.auth import scopes
from gateway.core.exchange.call import Call, Caller
from gateway.core.exchange.faults import ClientFault
from gateway.core.exchange.outcome import Outcome
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.proxy.stages.policy.ruleset import LoadedRule, RouteRules, Verdict

T = TypeVar("T")

_KIND_OF_METHOD = {
    mcp.CALL_TOOL: "tool",
    mcp.GET_PROMPT: "prompt",
    mcp.READ_RESOURCE: "resource",
    mcp.SUBSCRIBE: "resource",
    mcp.GET_SKILL: "resource",
    mcp.READ_DIRECTORY: "resource",
}
_KIND_OF_REFERENCE = {"ref/prompt": "prompt", "ref/resource": "resource"}
_LIST_OF_METHOD = {
    mcp.LIST_TOOLS: "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "templates",
    mcp.DISCOVER: "discover",
}
_LEGACY_RESOURCE_NOT_FOUND = -32002


def note(call: Call, rule: LoadedRule) -> None:
    """Records that the rule acted on the call."""
    if rule.label not in call.operator_rules:
        call.operator_rules.append(rule.label)


def client_name(call: Call) -> str | None:
    name = (call.client.info or {}).get("name")
    return name if isinstance(name, str) else None


@dataclass(slots=True)
class RequestedItem:
    """The tool, prompt or resource of a request, under the client's name for it."""

    kind: str
    name: str

    def not_found(self, call: Call) -> Outcome:
        """The errors that the specification gives for things that do not exist."""
        if self.kind != "resource":
            return Outcome.error(jsonrpc.INVALID_PARAMS, f"Unknown {self.kind}: {self.name[:200]}")
        has_own_code = call.client.era == "legacy" and call.method not in mcp.SKILL_METHODS
        code = _LEGACY_RESOURCE_NOT_FOUND if has_own_code else jsonrpc.INVALID_PARAMS
        return Outcome({"code": code, "message": "Resource not found", "data": {"uri": self.name}}, is_error=True)

    def renamed(self, call: Call, name: str) -> Json:
        if call.method == mcp.COMPLETE:
            return call.params | {"ref": call.params["ref"] | {"name": name}}
        return call.params | {"name": name}


def admit(call: Call, rules: RouteRules) -> Verdict | Outcome:
    """Gives the call the server's names, and returns the rules for it. A hidden thing gets a not-found error."""
    client = client_name(call)
    if not rules.rules or (subject := _subject_of(call)) is None:
        listed = _LIST_OF_METHOD.get(call.method, "")
        verdict = rules.verdict("list" if listed else None, listed, client)
    elif (name := rules.server_name(subject.kind, subject.name)) is None:
        require_scopes(call, rules.verdict(None))
        verdict = rules.verdict(subject.kind, subject.name)
        note(call, verdict.rules["hide" if verdict.get("hide") else "rename"])
        return subject.not_found(call)
    else:
        verdict = rules.verdict(subject.kind, name, client)
        if name != subject.name:
            note(call, verdict.rules["rename"])
            call.params = subject.renamed(call, name)
    require_scopes(call, verdict)
    if call.method == mcp.LISTEN:
        _filter_listen(call, rules)
    return verdict


def _subject_of(call: Call) -> RequestedItem | None:
    holder, kind = call.params, _KIND_OF_METHOD.get(call.method)
    if call.method == mcp.COMPLETE:
        holder = _member(call.params, "ref", dict)
        kind = _KIND_OF_REFERENCE.get(_member(holder, "type", str))
    return None if kind is None else RequestedItem(kind, _member(holder, "uri" if kind == "resource" else "name", str))


def _member(holder: Json, name: str, kind: type[T]) -> T:
    """A server must not read another value here than the rules did.

    JavaScript takes `["x"]` for the key "x", and Go takes "Name" for "name".
    """
    value = holder.get(name)
    if not isinstance(value, kind) or any(key != name and key.casefold() == name.casefold() for key in holder):
        expected = "a string" if kind is str else "an object"
        raise ClientFault("invalid_params", f"Invalid params: {name} must be given once, as {expected}.")
    return value


def holds_scopes(caller: Caller, verdict: Verdict) -> bool:
    return not verdict.scope_rules or scopes.holds(caller, verdict.scopes)


def require_scopes(call: Call, verdict: Verdict) -> None:
    if verdict.scope_rules:
        for rule in verdict.scope_rules:
            note(call, rule)
        scopes.guard(call, verdict.scopes)


def _filter_listen(call: Call, rules: RouteRules) -> None:
    """A hidden resource is left out of the filter, and so out of the acknowledgement."""
    wanted = jsonrpc.object_at(call.params, "notifications")
    if not (uris := wanted.get(mcp.RESOURCE_SUBSCRIPTIONS)):
        return
    kept = []
    for uri in uris:
        verdict = rules.verdict("resource", uri)
        if verdict.get("hide"):
            note(call, verdict.rules["hide"])
        else:
            require_scopes(call, verdict)
            kept.append(uri)
    if kept != uris:
        call.params = call.params | {"notifications": wanted | {mcp.RESOURCE_SUBSCRIPTIONS: kept}}
