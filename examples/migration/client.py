"""Stands in for the billing server's users: a client on the SDK 1.x, which approves each refund."""

import asyncio
import sys

from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult, Implementation


async def approve(context, params) -> ElicitResult:
    return ElicitResult(action="accept", content={"approved": True})


async def main(url: str) -> None:
    name = Implementation(name="accounting", version="1.0")
    async with (
        streamable_http_client(url) as (reader, writer, _),
        ClientSession(reader, writer, elicitation_callback=approve, client_info=name) as session,
    ):
        await session.initialize()
        for customer, amount in (("Acme", 120), ("Globex", 75)):
            created = await session.call_tool("create_invoice", {"customer": customer, "amount": amount})
            invoice = {"invoice_id": created.structuredContent["id"]}
            print((await session.call_tool("refund", invoice | {"amount": 40})).content[0].text)
            await session.call_tool("get_invoice", invoice)


asyncio.run(main(sys.argv[1]))
