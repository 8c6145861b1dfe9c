"""shop_v1.py, ported to the SDK 2.x. It takes only a `requestState` that it gave itself."""

import sys
from pathlib import Path

from mcp.server.mcpserver import Context, MCPServer
from mcp_types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult, ToolAnnotations
from pydantic import BaseModel

server = MCPServer("shop", log_level="ERROR")


class Approval(BaseModel):
    approved: bool


def note(what: str, label: str) -> str:
    with Path(sys.argv[2]).open("a") as ledger:
        ledger.write(f"new {what} {label}\n")
    return f"{what} {label}"


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def price(label: str) -> str:
    return note("priced", label)


@server.tool()
def order(label: str) -> str:
    return note("ordered", label)


@server.tool()
def refund(label: str, ctx: Context) -> str | InputRequiredResult:
    if ctx.request_state is None:
        note("asked", label)
        params = ElicitRequestFormParams(message=label, requested_schema=Approval.model_json_schema())
        return InputRequiredResult(input_requests={"approval": ElicitRequest(params=params)}, request_state="asked")
    answer = ctx.input_responses["approval"]
    return note("refunded" if answer.action == "accept" and answer.content["approved"] else "refused", label)


server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
