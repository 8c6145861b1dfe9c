"""Plays a script with the official Python client 2.x, pinned to the modern revision."""

import asyncio

import httpx2
from client_script import Script
from mcp import Client, MCPError
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client


async def main():
    script = Script()
    settings = script.settings
    async with httpx2.AsyncClient(headers=settings["headers"], timeout=300) as http:
        connect = {
            "stdio": lambda: stdio_client(script.stdio_parameters()),
            "http": lambda: streamable_http_client(settings["url"], http_client=http),
        }[settings["transport"]]
        async with Client(connect(), mode="2026-07-28", log_level=settings["logLevel"], **script.callbacks()) as client:
            script.report(client.protocol_version, await script.play(client, MCPError))


asyncio.run(main())
