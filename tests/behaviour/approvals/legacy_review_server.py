"""A stdio server on `mcp` 1.x that wants a review at a URL, or hands out the link if the client has no URL mode."""

import sys

from mcp.server.fastmcp import Context, FastMCP
from review_desk import Desk

desk = Desk(int(sys.argv[1]))
server = FastMCP("legacy-review", log_level="WARNING")


@server.tool(structured_output=False)
async def send_emails(count: int, ctx: Context) -> str:
    case, modes = desk.open_case(), ctx.session.client_params.capabilities.elicitation
    if modes is None or modes.url is None:
        return f"Open {case.url} and then call check_review with {case.id}"
    consent = await ctx.session.elicit_url(f"Send {count} emails?", case.url, case.id, ctx.request_id)
    if consent.action != "accept":
        return f"{case.id}: not reviewed"
    await case.decision
    await ctx.session.send_elicit_complete(case.id)
    return desk.report(case)


@server.tool(structured_output=False)
def check_review(case_id: str) -> str:
    case = desk.cases[case_id]
    return desk.report(case) if case.decision.done() else f"{case_id}: pending"


server.run("stdio")
