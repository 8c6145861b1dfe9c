"""Servers that answer 429 or 503, and requests that fail but could have changed nothing."""

import pytest
from aiohttp import web

from tests.system.faults.pairs import HTTP_UPSTREAMS, across, reason

ON_HTTP = (*HTTP_UPSTREAMS, "legacy-sse")
each_status = pytest.mark.parametrize("status", [429, 503])


def refuse(server, status, *methods):
    """Returns the list of the methods that are refused from now on. With no `methods`, all are."""
    refused = []

    async def intercept(request, message):
        if not methods or message.get("method") in methods:
            refused.append(message.get("method"))
            return web.Response(status=status, headers={"Retry-After": "7"})
        return None

    server.intercept = intercept
    return refused


@across(ON_HTTP)
@each_status
async def test_a_call_keeps_retry_after_and_is_not_repeated(pair, status):
    client = await pair.start()
    await client.call("echo")
    refused = refuse(pair.server, status, "tools/call", "server/discover", "initialize")
    reply = await client.call("echo")
    assert (reply.headers["Retry-After"], refused) == ("7", ["tools/call"])
    assert "Retry-After: 7" in reply.error["message"]
    # A proxy also answers 503 for a server that died while it worked.
    assert reason(reply) == ("upstream_refused" if status == 429 else "outcome_unknown")
    assert reply.status == (429 if (status, pair.era) == (429, "modern") else 200)


@across(ON_HTTP)
@each_status
async def test_a_first_handshake_keeps_retry_after_and_tries_no_other_era(pair, status):
    refused = refuse(pair.server, status)
    client = await pair.start()
    reply = await client.call("echo") if pair.era == "modern" else client.greeting
    assert (reply.status, reply.headers["Retry-After"]) == (status if pair.era == "modern" else 200, "7")
    assert len(refused) == 1
    pair.server.intercept = None
    assert (await (await pair.client()).call("echo")).text == "hello"


@across(["legacy-http", "legacy-sse"], ["modern"])
@each_status
@pytest.mark.parametrize("step", ["initialize", "notifications/initialized"])
async def test_a_later_handshake_causes_no_new_detection(pair, status, step):
    await (await pair.start()).call("echo")
    refuse(pair.server, status, step)
    reply = await (await pair.client("another")).call("echo")
    assert (reply.status, reply.headers["Retry-After"]) == (status, "7")
    posts = []

    async def note(request, message):
        posts.append(message.get("method"))

    pair.server.intercept = note
    assert (await (await pair.client("another")).call("echo")).text == "hello"
    assert (posts.count("server/discover"), posts.count("initialize")) == (0, 1)


@across(HTTP_UPSTREAMS, ["modern"])
@each_status
async def test_the_servers_own_error_crosses_with_retry_after(pair, status):
    error = {"code": -32029, "message": "Slow down", "data": {"quota": 0}}

    async def intercept(request, message):
        if message.get("method") == "tools/call":
            body = {"jsonrpc": "2.0", "id": message["id"], "error": error}
            return web.json_response(body, status=status, headers={"Retry-After": "7"})
        return None

    pair.server.intercept = intercept
    reply = await (await pair.start()).call("echo")
    assert (reply.error, reply.headers["Retry-After"]) == (error, "7")


@across(["legacy-http"], ["modern"])
async def test_a_get_stream_that_was_refused_as_busy_is_asked_for_again(pair):
    async def intercept(request, message):
        return web.Response(status=429) if request.method == "GET" else None

    pair.server.intercept = intercept
    client = await pair.start()
    for _ in range(3):
        await client.call("echo")
    pair.server.intercept = None
    assert (await (await pair.ask(client, on_get=True))("yes")).text == "yes"


@across(ON_HTTP)
@pytest.mark.parametrize("status", [500, 503])
async def test_a_list_that_fails_has_no_unknown_outcome(pair, status):
    client = await pair.start()
    refuse(pair.server, status, "tools/list")
    reply = await client.request("tools/list")
    assert (reason(reply), reply.headers["Retry-After"]) == ("upstream_failed", "7")
    assert "unknown" not in reply.error["message"]


@across()
async def test_nor_has_a_list_whose_connection_is_lost(pair):
    async def drop(turn):
        turn.drop()

    pair.server.methods["tools/list"] = drop
    assert reason(await (await pair.start()).request("tools/list")) == "upstream_failed"


@across(["modern-http"], ["legacy"])
async def test_nor_has_a_call_that_was_not_sent_because_the_gateways_own_list_failed(pair):
    client = await pair.start()
    refuse(pair.server, 500, "tools/list")
    assert (reason(await client.call("echo")), pair.server.runs["echo"]) == ("upstream_failed", 0)
