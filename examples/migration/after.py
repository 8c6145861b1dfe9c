"""before.py, ported to the SDK 2.x. A tool returns its question, and is called again with the answer."""

import os

import billing
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.request_state import RequestStateSecurity
from mcp_types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult, ToolAnnotations
from pydantic import BaseModel

# The answer may reach another process than the one that asked, so all of them need the same key.
security = RequestStateSecurity(keys=[os.environ.get("BILLING_STATE_KEY", "only for this example, and not a secret")])
server = MCPServer("billing", log_level="CRITICAL", request_state_security=security)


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
def create_invoice(customer: str, amount: int, currency: str = "EUR") -> billing.Invoice:
    """Bills a customer."""
    return billing.create(customer, amount, currency)


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def get_invoice(invoice_id: str) -> billing.Invoice:
    """Shows an invoice."""
    return find(invoice_id)


@server.tool()
def refund(invoice_id: str, amount: int, ctx: Context) -> str | InputRequiredResult:
    """Pays money back, once the user approves."""
    if ctx.request_state is None:
        billing.open_refund_request(find(invoice_id).id)
        return ask(f"Refund {amount} of {invoice_id}?", billing.Approval, "asked")
    approval = accepted(ctx, billing.Approval)
    return billing.pay_back(invoice_id, amount) if approval and approval.approved else "Nothing was refunded."


@server.tool()
def delete_invoice(invoice_id: str, ctx: Context) -> str | InputRequiredResult:
    """Deletes an invoice, once the user has given a reason and approved."""
    find(invoice_id)
    if ctx.request_state is None:
        return ask(f"Why should {invoice_id} go?", billing.Reason, "asked why")
    if ctx.request_state == "asked why":
        why = accepted(ctx, billing.Reason)
        return ask(f"Delete {invoice_id}?", billing.Approval, why.reason) if why else "The invoice was kept."
    approval = accepted(ctx, billing.Approval)
    return billing.delete(invoice_id, ctx.request_state) if approval and approval.approved else "The invoice was kept."


server.run()
