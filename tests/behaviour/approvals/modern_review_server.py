"""A stdio server on `mcp` 2.x that repeats its URL, with the case in `requestState`, until the review is decided."""

import sys

import mcp_types as types
from mcp.server.mcpserver import Context, MCPServer
from review_desk import Desk

desk = Desk(int(sys.argv[1]), token=sys.argv[2])
server = MCPServer("modern-review", log_level="WARNING")


@server.tool(structured_output=False)
async def send_emails(count: int, ctx: Context) -> str | types.InputRequiredResult:
    case = desk.cases[ctx.request_state] if ctx.request_state else desk.open_case()
    if case.decision.done():
        return desk.report(case)
    page = types.ElicitRequestURLParams(message=f"Send {count} emails?", url=case.url)
    return types.InputRequiredResult(input_requests={"review": types.ElicitRequest(params=page)}, request_state=case.id)


server.run("stdio")
