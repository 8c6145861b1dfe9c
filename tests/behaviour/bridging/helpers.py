"""What the tests in the folders modern, legacy and bridging have in common."""

import asyncio
import contextlib
import json
import socket
import sys
from pathlib import Path

from aiohttp import web

from tests.support.scripted_clients import PATIENCE_SECONDS, accept, until
from tests.support.scripted_server import MODERN, form, text

LEGACY = "2025-11-25"
YES = {"answer": accept(answer="yes")}
ALICE, BOB = {"Authorization": "Bearer alice"}, {"Authorization": "Bearer bob"}
TOOLS_CHANGED = "notifications/tools/list_changed"
UPDATED = "notifications/resources/updated"
CANCELLED = "notifications/cancelled"
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
LOG, PROGRESS, ELICIT = "notifications/message", "notifications/progress", "elicitation/create"
SAMPLE = {"messages": [{"role": "user", "content": {"type": "text", "text": "Hi"}}], "maxTokens": 9}
SAMPLED = {"role": "assistant", "content": {"type": "text", "text": "Hello"}, "model": "m"}


def input_required(state=None, **questions):
    result = {"resultType": "input_required"} | ({} if state is None else {"requestState": state})
    requests = {key: {"method": method, "params": params} for key, (method, params) in questions.items()}
    return result | ({"inputRequests": requests} if requests else {})


def said(response):
    """A client's response to a form, in one word."""
    if "error" in response:
        return "refused"
    return response["result"].get("content", {}).get("answer", response["result"]["action"])


async def stocked(rig, revision=LEGACY):
    """A server with the tools that most tests need. `hang` returns once `server.release` is set."""
    server = await rig.server(revision)
    server.release, server.hanging = asyncio.Event(), []

    @server.tool
    async def where(turn):
        return text(turn.session.id if turn.session else "modern")

    @server.tool
    async def deploy(turn):
        question = form(turn.arguments.get("message", "Sure?"))
        if turn.session is not None:
            return text(said(await turn.ask(ELICIT, question, on_get=turn.arguments.get("on_get", False))))
        if (answer := turn.params.get("inputResponses", {}).get("answer")) is None:
            return input_required("own", answer=(ELICIT, question))
        return text(said({"result": answer}))

    @server.tool
    async def hang(turn):
        server.hanging.append(turn)
        try:
            await turn.notify(PROGRESS, {"progressToken": token_of(turn), "progress": 0})
            await server.release.wait()
        finally:
            server.hanging.remove(turn)
        return text("released")

    return server


async def served(rig, revision=LEGACY, settings=None):
    server = await stocked(rig, revision)
    await rig.serve(server, settings)
    return server


def drop_sessions(server):
    """Makes the server one that gives no session id and has no GET stream."""

    async def intercept(request, message):
        if request.method != "POST":
            return web.Response(status=405)
        if message.get("method") == "server/discover":
            return None
        if message.get("method") == "initialize":
            return web.json_response(json.loads((await server._legacy(request, message)).text))
        return await server._legacy(request.clone(headers={"Mcp-Session-Id": "s1"}), message)

    server.intercept = intercept


def token_of(turn):
    return turn.params.get("_meta", {}).get("progressToken", "none")


async def hanging(client, **options):
    """A call to `hang` that has reached the server. Its first progress notification has been read."""
    reply = await client.open("tools/call", {"name": "hang"}, meta={"progressToken": "p"}, **options)
    assert (await reply.next())["method"] == PROGRESS
    return reply


async def listening(client, **wanted):
    reply = await client.open("subscriptions/listen", {"notifications": wanted})
    assert (await reply.next())["method"] == ACKNOWLEDGED
    return reply


async def next_line(reply):
    """The next line of a stream that is not empty. Unlike `reply.next`, it shows comments."""
    async with asyncio.timeout(PATIENCE_SECONDS):
        while (line := await reply._response.content.readline()) == b"\n":
            pass
    return line


async def idle(rig):
    """Waits until the gateway has let go of every upstream session."""
    await until(lambda: rig.metric("mcp_gateway_upstream_sessions", state="busy") == 0)


def refusal(reply):
    return reply.status, reply.error["code"], reply.error.get("data", {}).get("reason")


def stdio_server(era, *options):
    return [sys.executable, "-S", Path(__file__).with_name("stdio_server.py"), era, *options]


@contextlib.contextmanager
def dead_url():
    """An address that is ours, and where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}/mcp"


BOTH_ERAS = [LEGACY, MODERN]
