"""A server of both eras on mcp 2.x or FastMCP 4: `deploy` asks the old way, and `refund` the new way."""

import argparse
from pathlib import Path

from mcp import types
from pydantic import BaseModel

parser = argparse.ArgumentParser()
parser.add_argument("sdk", choices=["mcp", "fastmcp"])
parser.add_argument("runs", type=Path, help="Gets a line with the tool's name each time a tool starts.")
parser.add_argument("--port", type=int)
parser.add_argument("--stateless", action="store_true")
options = parser.parse_args()

if options.sdk == "mcp":
    from mcp.server.mcpserver import Context
    from mcp.server.mcpserver import MCPServer as Server
else:
    from fastmcp import Context
    from fastmcp import FastMCP as Server

server = Server("half-ported")


class Approval(BaseModel):
    approved: bool


def note_run(tool):
    with options.runs.open("a") as runs:
        print(tool, file=runs)


@server.tool()
async def deploy(ctx: Context) -> str:
    note_run("deploy")
    answer = await ctx.elicit("Deploy?", Approval)
    return "deployed" if answer.action == "accept" and answer.data.approved else "stopped"


@server.tool()
async def refund(ctx: Context) -> str | types.InputRequiredResult:
    if answer := (ctx.input_responses or {}).get("approval"):
        return "refunded" if answer.action == "accept" and answer.content["approved"] else "stopped"
    note_run("refund")
    params = types.ElicitRequestFormParams(message="Refund?", requested_schema=Approval.model_json_schema())
    return types.InputRequiredResult(input_requests={"approval": types.ElicitRequest(params=params)})


if options.port is None:
    server.run()
else:
    server.run("streamable-http", host="127.0.0.1", port=options.port, stateless_http=options.stateless)
