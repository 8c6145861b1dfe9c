"""The rule action `confirm`: the gateway itself asks before it sends a call.

The call waits here, with its own caller and arguments, for the one answer that its question takes. So an approval
cannot be moved to another call or used twice, and no token stands for it.
"""

from functools import partial

from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import ClientFault, Fault, MissingCapability
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Asking, Channel, Confirmation, ConfirmationQuestion
from gateway.core.wire import mcp
from gateway.core.wire.codec import plain
from gateway.proxy.stages.policy.confirm_text import DEFAULT_TEMPLATE, fill, only_member
from gateway.proxy.stages.policy.ruleset import LoadedRule
from gateway_rules import missing_capability

_FIRST_REVISION_WITH_FORMS = "2025-06-18"
_CANNOT_ASK = (
    "The tool was not run. It needs a person's confirmation, and this client cannot show a form. Use a client that "
    "can, or ask the gateway's operator to turn reviews on (--review)."
)
_NOT_CONFIRMED = {
    "decline": "The tool was not run, because its confirmation was declined. Do not try again unless the user asks.",
    "cancel": "The tool was not run, because its confirmation was dismissed without a decision.",
}


def confirmation_for(call: Call, shown_name: str, rule: LoadedRule) -> Confirmation:
    """`shown_name` is the tool's name as the client knows it."""
    arguments = plain(only_member(call.params, "arguments", None))
    if not isinstance(arguments, dict | None):
        raise ClientFault("invalid_params", "Invalid params: arguments must be an object.")
    template = DEFAULT_TEMPLATE if rule.values["confirm"] is True else rule.values["confirm"]
    message = fill(template, shown_name, arguments or {})
    return Confirmation(rule.label, message, fill(template, shown_name, arguments or {}, lists_arguments=False))


def can_be_asked(call: Call) -> bool:
    """Its capabilities include the forms that a review or a `decline` rule takes in the client's place."""
    client = call.client
    has_forms = client.revision >= _FIRST_REVISION_WITH_FORMS or "form" in client.reviewed_modes
    return has_forms and not call.is_notification and missing_capability(mcp.ELICIT, {}, client.capabilities) is None


def cannot_ask(*, as_tool_error: bool) -> Outcome:
    if as_tool_error:
        return _tool_error(_CANNOT_ASK)
    raise MissingCapability({"elicitation": {"form": {}}}, message=_CANNOT_ASK)


async def ask_to_confirm(call: Call, confirmation: Confirmation, channel: Channel) -> Outcome | None:
    """Returns None if the call may be sent, and otherwise what its client is told."""
    asking = Asking()
    question = ConfirmationQuestion(confirmation, partial(asking.deliver, "confirm"))
    await asking.wait(channel, [question], call.handover.waiting([question], None))
    answer = asking.answers["confirm"]
    if answer.is_error:
        cause = f"The tool was not run, because its confirmation failed: {answer.body['message'][:300]}"
        raise Fault("question_refused", cause)
    return None if answer.body["action"] == "accept" else _tool_error(_NOT_CONFIRMED[answer.body["action"]])


def _tool_error(text: str) -> Outcome:
    return Outcome({"content": [{"type": "text", "text": text}], "isError": True})
