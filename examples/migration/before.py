"""A billing server on the official Python SDK 1.x. It asks in the middle of a call, as the legacy era does."""

import billing
from mcp.server.fastmcp import Context, FastMCP
from mcp.types import ToolAnnotations

server = FastMCP("billing", log_level="WARNING")


@server.tool()
def create_invoice(customer: str, amount: int, currency: str = "EUR") -> billing.Invoice:
    """Bills a customer."""
    return billing.create(customer, amount, currency)


@server.tool(annotations=ToolAnnotations(readOnlyHint=True))
def get_invoice(invoice_id: str) -> billing.Invoice:
    """Shows an invoice."""
    return billing.find(invoice_id)


@server.tool()
async def refund(invoice_id: str, amount: int, ctx: Context) -> str:
    """Pays money back, once the user approves."""
    billing.open_refund_request(invoice_id)
    answer = await ctx.elicit(f"Refund {amount} of {invoice_id}?", billing.Approval)
    if answer.action != "accept" or not answer.data.approved:
        return "Nothing was refunded."
    return billing.pay_back(invoice_id, amount)


@server.tool()
async def delete_invoice(invoice_id: str, ctx: Context) -> str:
    """Deletes an invoice, once the user has given a reason and approved."""
    billing.find(invoice_id)
    why = await ctx.elicit(f"Why should {invoice_id} go?", billing.Reason)
    if why.action != "accept":
        return "The invoice was kept."
    answer = await ctx.elicit(f"Delete {invoice_id}?", billing.Approval)
    if answer.action != "accept" or not answer.data.approved:
        return "The invoice was kept."
    return billing.delete(invoice_id, why.data.reason)


server.run()
