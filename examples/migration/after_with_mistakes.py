"""after.py, with the mistakes that its arguments name. docs/migration.md lists them."""

import base64
import os
import sys
from typing import Annotated

import billing
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.request_state import RequestStateSecurity
from mcp_types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult, ToolAnnotations
from pydantic import BaseModel, Field

MISTAKES = set(sys.argv[1:])


class Base64:
    def seal(self, payload: bytes) -> str:
        return base64.b64encode(payload).decode()

    def unseal(self, token: str) -> bytes:
        return base64.b64decode(token)


security = RequestStateSecurity(keys=[os.environ.get("BILLING_STATE_KEY", "only for this example, and not a secret")])
if "unsigned" in MISTAKES:
    security = RequestStateSecurity(codec=Base64())
server = MCPServer("billing", log_level="CRITICAL", request_state_security=None if "own-key" in MISTAKES else security)
InvoiceId = Annotated[str, Field(max_length=20 if "schema" in MISTAKES else None)]


def ask(message: str, form: type[BaseModel], state: str) -> InputRequiredResult:
    params = ElicitRequestFormParams(message=message, requested_schema=form.model_json_schema())
    return InputRequiredResult(input_requests={form.__name__: ElicitRequest(params=params)}, request_state=state)


def accepted(ctx: Context, form: type[BaseModel]):
    """The content of the form, checked against its schema. None unless the user accepted it."""
    answer = (ctx.input_responses or {}).get(form.__name__)
    return form.model_validate(answer.content) if answer and answer.action == "accept" else None


def find(invoice_id: str) -> billing.Invoice:
    try:
        return billing.find(invoice_id)
    except LookupError as error:  # this SDK shows the client the text of no other exception
        raise ToolError(str(error)) from None


@server.tool()
def create_invoice(
    customer: str, amount: int, currency: str = "USD" if "default" in MISTAKES else "EUR"
) -> billing.Invoice:
    """Bills a customer."""
    return billing.create(customer, amount, currency)


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def get_invoice(invoice_id: InvoiceId) -> billing.Invoice:
    """Shows an invoice."""
    return find(invoice_id)


@server.tool()
def refund(invoice_id: str, amount: int, ctx: Context) -> str | InputRequiredResult:
    """Pays money back, once the user approves."""
    if ctx.request_state is None or "twice" in MISTAKES:
        billing.open_refund_request(find(invoice_id).id)
    if "no-ask" in MISTAKES:
        return billing.pay_back(invoice_id, amount)
    if not ctx.input_responses or (ctx.request_state is None and "unasked" not in MISTAKES):
        return ask(f"Refund {amount} of {invoice_id}?", billing.Approval, "asked")
    approval = accepted(ctx, billing.Approval)
    is_approved = approval.approved if approval else "decline" in MISTAKES
    return billing.pay_back(invoice_id, amount) if is_approved else "Nothing was refunded."


@server.tool()
def delete_invoice(invoice_id: str, ctx: Context) -> str | InputRequiredResult:
    """Deletes an invoice, once the user has given a reason and approved."""
    find(invoice_id)
    if ctx.request_state is None:
        return ask(f"Why should {invoice_id} go?", billing.Reason, "asked why")
    if ctx.request_state == "asked why":
        answer = (ctx.input_responses or {}).get("Reason")
        if answer and answer.content and answer.action == "accept" and "unchecked" in MISTAKES:
            why = billing.Reason.model_construct(**answer.content)
        elif answer and answer.action == "cancel" and "first-cancel" in MISTAKES:
            why = billing.Reason(reason="none given")
        else:
            why = accepted(ctx, billing.Reason)
        return ask(f"Delete {invoice_id}?", billing.Approval, why.reason) if why else "The invoice was kept."
    approval = accepted(ctx, billing.Approval)
    if ctx.input_responses and not approval and "kept" in MISTAKES:
        billing.delete(invoice_id, ctx.request_state)
    return billing.delete(invoice_id, ctx.request_state) if approval and approval.approved else "The invoice was kept."


server.run()
