"""`mcp-era-gateway demo`."""

import asyncio

import click

from gateway.cli.demo.story import run_demo


@click.command()
def demo() -> None:
    """Show an approval crossing the gateway, with a bundled server and client."""
    asyncio.run(run_demo())
