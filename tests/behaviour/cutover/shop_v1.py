"""A server on the Python SDK 1.x: `shop_v1.py PORT LEDGER`. Each thing that it does is a line in the ledger."""

import sys
from pathlib import Path

from mcp.server.fastmcp import Context, FastMCP
from mcp.types import ToolAnnotations
from pydantic import BaseModel

server = FastMCP("shop", port=int(sys.argv[1]), log_level="ERROR")


class Approval(BaseModel):
    approved: bool


def note(what: str, label: str) -> str:
    with Path(sys.argv[2]).open("a") as ledger:
        ledger.write(f"old {what} {label}\n")
    return f"{what} {label}"


@server.tool(annotations=ToolAnnotations(readOnlyHint=True))
def price(label: str) -> str:
    return note("priced", label)


@server.tool()
def order(label: str) -> str:
    return note("ordered", label)


@server.tool()
async def refund(label: str, ctx: Context) -> str:
    note("asked", label)
    answer = await ctx.elicit(label, Approval)
    return note("refunded" if answer.action == "accept" and answer.data.approved else "refused", label)


server.run("streamable-http")
