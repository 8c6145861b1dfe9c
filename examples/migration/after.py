"""before.py, ported to the SDK 2.x. `refund` returns its question, and is called again with the answer."""

import os

import billing
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.request_state import RequestStateSecurity
from mcp_types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult, ToolAnnotations

# The answer may reach another process than the one that asked, so all of them need the same key.
security = RequestStateSecurity(keys=[os.environ.get("BILLING_STATE_KEY", "only for this example, and not a secret")])
server = MCPServer("billing", log_level="ERROR", request_state_security=security)


@server.tool()
def create_invoice(customer: str, amount: int) -> billing.Invoice:
    """Bills a customer."""
    return billing.create(customer, amount)


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def get_invoice(invoice_id: str) -> billing.Invoice:
    """Shows an invoice."""
    return billing.find(invoice_id)


@server.tool()
def refund(invoice_id: str, amount: int, ctx: Context) -> str | InputRequiredResult:
    """Pays money back, once the user approves."""
    if ctx.request_state is None:
        billing.open_refund_request(invoice_id)
    answer = (ctx.input_responses or {}).get("approval")
    if ctx.request_state is None or answer is None:
        message, schema = f"Refund {amount} EUR of {invoice_id}?", billing.Approval.model_json_schema()
        question = ElicitRequest(params=ElicitRequestFormParams(message=message, requested_schema=schema))
        return InputRequiredResult(input_requests={"approval": question}, request_state="asked")
    if answer.action != "accept" or not (answer.content or {}).get("approved"):
        return "Nothing was refunded."
    return billing.pay_back(invoice_id, amount)


server.run()
