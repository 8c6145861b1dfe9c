"""The way back to a client, under the rules."""

from collections.abc import Callable

from gateway.core.exchange.call import Call
from gateway.core.exchange.question import Channel, Question
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.proxy.stages.policy.access import client_name, holds_scopes
from gateway.proxy.stages.policy.annotations import ToolAnnotations
from gateway.proxy.stages.policy.questions import answer_by_rule
from gateway.proxy.stages.policy.ruleset import RouteRules, Verdict
from gateway_rules import missing_capability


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
        verdict = self._verdict or self._current().verdict(None, client=client_name(call))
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
