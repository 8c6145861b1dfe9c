"""after.py, with the mistakes that its arguments name.

decline    A decline or a cancel is taken for an approval.
unsigned   Anyone can read and alter the requestState.
own-key    Each process makes its own key, as the SDK does by default.
twice      Every round opens another refund request.
schema     get_invoice no longer takes an id of more than 20 characters.
no-ask     refund no longer asks.
"""

import base64
import os
import sys
from typing import Annotated

import billing
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.request_state import RequestStateSecurity
from mcp_types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult, ToolAnnotations
from pydantic import Field

MISTAKES = set(sys.argv[1:])


class Base64:
    def seal(self, payload: bytes) -> str:
        return base64.b64encode(payload).decode()

    def unseal(self, token: str) -> bytes:
        return base64.b64decode(token)


security = RequestStateSecurity(keys=[os.environ.get("BILLING_STATE_KEY", "only for this example, and not a secret")])
if "unsigned" in MISTAKES:
    security = RequestStateSecurity(codec=Base64())
server = MCPServer("billing", log_level="ERROR", request_state_security=None if "own-key" in MISTAKES else security)
InvoiceId = Annotated[str, Field(max_length=20 if "schema" in MISTAKES else None)]


@server.tool()
def create_invoice(customer: str, amount: int) -> billing.Invoice:
    """Bills a customer."""
    return billing.create(customer, amount)


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def get_invoice(invoice_id: InvoiceId) -> billing.Invoice:
    """Shows an invoice."""
    return billing.find(invoice_id)


@server.tool()
def refund(invoice_id: str, amount: int, ctx: Context) -> str | InputRequiredResult:
    """Pays money back, once the user approves."""
    if ctx.request_state is None or "twice" in MISTAKES:
        billing.open_refund_request(invoice_id)
    if "no-ask" in MISTAKES:
        return billing.pay_back(invoice_id, amount)
    answer = (ctx.input_responses or {}).get("approval")
    if ctx.request_state is None or answer is None:
        message, schema = f"Refund {amount} EUR of {invoice_id}?", billing.Approval.model_json_schema()
        question = ElicitRequest(params=ElicitRequestFormParams(message=message, requested_schema=schema))
        return InputRequiredResult(input_requests={"approval": question}, request_state="asked")
    if "decline" in MISTAKES:
        is_approved = (answer.content or {}).get("approved") is not False
    else:
        is_approved = answer.action == "accept" and (answer.content or {}).get("approved")
    return billing.pay_back(invoice_id, amount) if is_approved else "Nothing was refunded."


server.run()
