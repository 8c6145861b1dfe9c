"""Plays a script with the official Python client 1.x."""

import asyncio

import httpx
from client_script import Script
from mcp import ClientSession, McpError
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client


async def main():
    script = Script()
    settings = script.settings
    async with httpx.AsyncClient(headers=settings["headers"], timeout=300) as http:
        connect = {
            "stdio": lambda: stdio_client(script.stdio_parameters()),
            "sse": lambda: sse_client(settings["url"], headers=settings["headers"], timeout=60),
            "http": lambda: streamable_http_client(settings["url"], http_client=http),
        }[settings["transport"]]
        async with connect() as (read, write, *_), ClientSession(read, write, **script.callbacks()) as session:
            initialized = await session.initialize()
            if settings["logLevel"]:
                await session.set_logging_level(settings["logLevel"])
            script.report(initialized.protocolVersion, await script.play(session, McpError))


asyncio.run(main())
