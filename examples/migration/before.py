"""A release server on the official Python SDK 1.x. It asks in the middle of a call, as the legacy era does."""

from datetime import UTC, datetime

from mcp.server.fastmcp import Context, FastMCP
from pydantic import BaseModel, Field

server = FastMCP("releases", log_level="WARNING")


class Approval(BaseModel):
    approved: bool = Field(description="Whether to go ahead")


class Status(BaseModel):
    version: str
    replicas: int
    checked_at: str


@server.tool()
def status(service: str) -> Status:
    """Says what a service runs."""
    return Status(version=f"{service}-1.4.0", replicas=3, checked_at=datetime.now(UTC).isoformat())


@server.tool()
async def deploy(service: str, version: str, ctx: Context) -> str:
    """Deploys a version, once the user approves."""
    answer = await ctx.elicit(f"Deploy {service} {version} to production?", Approval)
    if answer.action != "accept" or not answer.data.approved:
        return "Nothing was deployed."
    return f"Deployed {service} {version}."


server.run()
