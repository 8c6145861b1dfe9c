"""A legacy server on the official Python SDK 1.x, with one tool that asks for approval."""

from mcp.server.fastmcp import Context, FastMCP
from pydantic import BaseModel

server = FastMCP("deploy", log_level="WARNING")


class Approval(BaseModel):
    ticket: str


@server.tool()
async def deploy(service: str, ctx: Context) -> str:
    """Deploys a service, once the user approves."""
    answer = await ctx.elicit(f"Deploy {service} to production?", Approval)
    if answer.action != "accept":
        return "Nothing was deployed."
    return f"Deployed {service} under {answer.data.ticket}."


server.run()
