"""A port with two mistakes: `status` has another result, and `deploy` no longer asks for approval."""

from datetime import UTC, datetime

from mcp.server.mcpserver import MCPServer
from pydantic import BaseModel

server = MCPServer("releases", log_level="WARNING")


class Status(BaseModel):
    version: str
    replicas: int
    checked_at: str


@server.tool()
def status(service: str) -> Status:
    """Says what a service runs."""
    return Status(version=f"{service}-1.4.0", replicas=2, checked_at=datetime.now(UTC).isoformat())


@server.tool()
def deploy(service: str, version: str) -> str:
    """Deploys a version, once the user approves."""
    return f"Deployed {service} {version}."


server.run()
