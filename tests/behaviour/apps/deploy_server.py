"""A legacy server on the official Python SDK 1.x that knows nothing of Apps."""

from mcp.server.fastmcp import Context, FastMCP
from pydantic import BaseModel, Field

server = FastMCP("deployments", log_level="WARNING")


class Approval(BaseModel):
    ticket: str = Field(title="Change ticket", description="Recorded in the audit log")
    replicas: int = Field(default=3, title="Replicas", ge=1, le=20)
    notify: bool = Field(default=True, title="Notify the on-call channel")


@server.tool(structured_output=False)
async def deploy(ctx: Context) -> str:
    """Deploys the checkout service, once a person approves."""
    answer = await ctx.elicit("Deploy checkout 4.2.0 to production?", Approval)
    details = f" {answer.data.ticket} x{answer.data.replicas}" if answer.action == "accept" else ""
    return f"The tool got {answer.action}{details}"


server.run()
