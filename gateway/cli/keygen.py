"""`mcp-era-gateway keygen`."""

import base64

import click

from gateway.core.wire.sealing import new_key


@click.command()
def keygen() -> None:
    """Print a new random key, for MCP_GATEWAY_STATE_KEYS or as an API key."""
    click.echo(base64.b64encode(new_key()).decode())
