"""Notifications that the gateway does not know or did not expect, and the words of a cancellation."""

import asyncio
import json

from aiohttp import web

from tests.support.gateways import gateway_command
from tests.support.scripted_clients import until
from tests.support.scripted_server import MODERN, text
from tests.system.faults.pairs import across

VERSION = "io.modelcontextprotocol/protocolVersion"
ENVELOPE = {VERSION: MODERN, "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}}}


async def notify(client, era, method, params):
    headers = {"MCP-Protocol-Version": MODERN, "Mcp-Method": method} if era == "modern" else None
    return await (await client.post({"jsonrpc": "2.0", "method": method, "params": params}, headers)).end()


@across()
async def test_an_unknown_notification_crosses(pair):
    client = await pair.start()
    await client.call("echo")
    sessions = len(pair.server.got("initialize"))
    assert (await notify(client, pair.era, "acme/in", {"n": 1, "_meta": {"acme/tag": 2}})).status == 202
    await until(lambda: pair.server.got("acme/in"))
    [params] = [item.message["params"] for item in pair.server.got("acme/in")]
    assert (params["n"], params["_meta"]["acme/tag"]) == (1, 2)
    assert (VERSION in params["_meta"]) == (pair.server.era == "modern")
    assert len(pair.server.got("initialize")) == sessions


@across(["modern-http", "modern-stdio"])
async def test_the_protocols_own_methods_do_not_reach_a_modern_server_as_notifications(pair):
    client = await pair.start()
    for method in ("tools/call", "notifications/roots/list_changed", "notifications/progress", "acme/last"):
        assert (await notify(client, pair.era, method, {"name": "echo"})).status == 202
    await until(lambda: pair.server.got("acme/last"))
    assert [item.message["method"] for item in pair.server.received if "id" not in item.message] == ["acme/last"]


@across(["modern-http", "modern-stdio"], ["modern"])
async def test_what_a_modern_server_says_unasked_reaches_a_modern_client(pair):
    said = ["notifications/message", "notifications/tools/list_changed", "acme/out"]

    @pair.server.tool
    async def talk(turn):
        for method in said:
            await turn.notify(method, {"level": "info", "data": "unasked"})
        return text("said")

    reply = await (await pair.start()).call("talk")
    assert [message["method"] for message in reply.messages[:-1]] == said


@across(["legacy-http", "legacy-sse", "legacy-stdio", "modern-stdio"], ["legacy"])
async def test_a_cancellation_keeps_its_reason(pair):
    client = await pair.start()
    await pair.stall(client, request_id=7)
    await client.notify("notifications/cancelled", {"requestId": 7, "reason": "pressed stop"})
    await until(lambda: pair.server.got("notifications/cancelled"))
    assert pair.server.got("notifications/cancelled")[0].message["params"]["reason"] == "pressed stop"


@across(["legacy-stdio", "modern-stdio"], ["modern"])
async def test_a_modern_client_on_stdio_notifies_and_cancels_with_no_envelope(pair):
    command, pipe = gateway_command("stdio", "--", *pair.server.command), asyncio.subprocess.PIPE
    gateway = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)

    def send(method, params, **members):
        gateway.stdin.write(
            json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **members}).encode() + b"\n"
        )

    try:
        send("tools/call", {"name": "stall", "_meta": ENVELOPE | {"progressToken": 1}}, id=7)
        await gateway.stdout.readline()
        send("acme/in", {})
        send("notifications/cancelled", {"requestId": 7, "reason": "pressed stop"})
        await until(lambda: pair.server.got("notifications/cancelled") and pair.server.got("acme/in"))
    finally:
        gateway.stdin.close()
        await gateway.wait()
    assert pair.server.got("notifications/cancelled")[0].message["params"]["reason"] == "pressed stop"


@across(["legacy-sse"])
async def test_a_server_that_opens_its_event_stream_for_a_post_too(pair):
    async def intercept(request, message):
        if request.method == "POST" and request.path != "/messages":
            stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await stream.prepare(request)
            await stream.write(b"event: endpoint\ndata: /messages?session=unused\n\n")
            await asyncio.Event().wait()

    pair.server.intercept = intercept
    async with asyncio.timeout(30):
        assert (await (await pair.start()).call("echo")).text == "hello"


@across(["modern-http", "modern-stdio"], ["modern"])
async def test_a_probe_is_repeated_once_if_the_server_lists_the_version_that_it_refused(pair):
    def refusal_of(message):
        if message["method"] == "server/discover" and len(pair.server.got("server/discover")) <= refusals:
            error = {"code": -32022, "message": "Unsupported", "data": {"supported": [MODERN], "requested": MODERN}}
            return {"jsonrpc": "2.0", "id": message["id"], "error": error}
        return None

    async def intercept(request, message):
        return web.json_response(refusal, status=400) if (refusal := refusal_of(message)) else None

    async def screen(pipe, message):
        if refusal := refusal_of(message):
            await pipe.send(refusal)
        return refusal

    pair.server.intercept, pair.server.screen, refusals = intercept, screen, 1
    assert (await (await pair.start()).call("echo")).text == "hello"
    assert not pair.server.got("initialize")
