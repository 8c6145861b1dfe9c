"""before.py, ported to the SDK 2.x. The approval is now a parameter that the SDK resolves before the tool runs."""

from datetime import UTC, datetime
from typing import Annotated

from mcp.server.mcpserver import Elicit, ElicitationResult, MCPServer, Resolve
from pydantic import BaseModel, Field

server = MCPServer("releases", log_level="WARNING")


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


def ask_approval(service: str, version: str) -> Elicit[Approval]:
    return Elicit(f"Deploy {service} {version} to production?", Approval)


@server.tool()
def deploy(service: str, version: str, answer: Annotated[ElicitationResult[Approval], Resolve(ask_approval)]) -> str:
    """Deploys a version, once the user approves."""
    if answer.action != "accept" or not answer.data.approved:
        return "Nothing was deployed."
    return f"Deployed {service} {version}."


server.run()
