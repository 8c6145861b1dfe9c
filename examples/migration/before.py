"""A billing server on the official Python SDK 1.x. It asks in the middle of a call, as the legacy era does."""

import billing
from mcp.server.fastmcp import Context, FastMCP
from mcp.types import ToolAnnotations

server = FastMCP("billing", log_level="WARNING")


@server.tool()
def create_invoice(customer: str, amount: int) -> billing.Invoice:
    """Bills a customer."""
    return billing.create(customer, amount)


@server.tool(annotations=ToolAnnotations(readOnlyHint=True))
def get_invoice(invoice_id: str) -> billing.Invoice:
    """Shows an invoice."""
    return billing.find(invoice_id)


@server.tool()
async def refund(invoice_id: str, amount: int, ctx: Context) -> str:
    """Pays money back, once the user approves."""
    billing.open_refund_request(invoice_id)
    answer = await ctx.elicit(f"Refund {amount} EUR of {invoice_id}?", billing.Approval)
    if answer.action != "accept" or not answer.data.approved:
        return "Nothing was refunded."
    return billing.pay_back(invoice_id, amount)


server.run()
