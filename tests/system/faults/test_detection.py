"""Servers that take the probe badly, start slowly, come up late, or change their era."""

import asyncio

import pytest
from aiohttp import web

from tests.support.scripted_clients import until
from tests.support.scripted_server import MODERN
from tests.system.faults.pairs import (
    HTTP_UPSTREAMS,
    STDIO_UPSTREAMS,
    across,
    check_readiness,
    echo_once_told,
    forever,
    reason,
)

ONCE = {"sessions.max_total": 1}
ODD_REFUSALS = {
    "500": lambda: web.Response(status=500, text="Internal Server Error"),
    "text 404": lambda: web.Response(status=404, text="Not Found"),
    "null id": lambda: web.json_response({"jsonrpc": "2.0", "id": None, "error": {"code": -32600, "message": "No"}}),
    "401": lambda: web.Response(status=401, headers={"WWW-Authenticate": "Bearer"}),
    "403": lambda: web.Response(status=403),
    "a web page": lambda: web.Response(text="<html></html>", content_type="text/html"),
    "202": lambda: web.Response(status=202),
    "redirect": lambda: web.Response(status=302, headers={"Location": "/login"}),
    "empty result": lambda: web.json_response({"jsonrpc": "2.0", "id": 1, "result": {}}),
}


@across(["legacy-http"], ["modern"])
@pytest.mark.parametrize("refusal", ODD_REFUSALS)
async def test_an_oddly_refused_probe_is_followed_by_initialize(pair, refusal):
    async def intercept(request, message):
        return ODD_REFUSALS[refusal]() if message.get("method") == "server/discover" else None

    pair.server.intercept = intercept
    client = await pair.start()
    assert [(await client.call("echo")).text for _ in range(2)] == ["hello"] * 2
    assert len(pair.server.got("server/discover")) == 1


@across(["legacy-http"], ["modern"])
async def test_a_probe_that_gets_no_http_response_delays_initialize_by_the_probe_timeout(pair):
    async def intercept(request, message):
        if message.get("method") == "server/discover":
            await forever()

    pair.server.intercept = intercept
    client = await pair.start({"timeouts.probe": 2})
    call = asyncio.create_task(client.call("echo"))
    await until(lambda: pair.server.got("server/discover"))
    await pair.rig.clock.advance(3)
    assert (await asyncio.wait_for(call, 15)).text == "hello"


@across(["legacy-sse"], ["modern"])
async def test_a_first_call_falls_back_to_http_sse_although_another_got_there_first(pair):
    held, other_is_done = asyncio.Event(), asyncio.Event()

    async def hold_the_first_post(request, message):
        if request.method == "POST" and not held.is_set():
            held.set()
            await other_is_done.wait()

    pair.server.intercept = hold_the_first_post
    client = await pair.start({"upstream.era": "legacy"})
    slow = asyncio.create_task(client.call("echo"))
    await held.wait()
    assert (await (await pair.client("another")).call("echo")).text == "hello"
    other_is_done.set()
    assert (await slow).text == "hello"


@across(HTTP_UPSTREAMS)
async def test_a_verdict_is_not_drawn_from_an_outage(pair):
    async def outage(request, message):
        return web.Response(status=503)

    pair.server.intercept = outage
    client = await pair.start()
    failed = await client.call("echo") if pair.era == "modern" else client.greeting
    assert "503" in failed.error["message"]
    pair.server.intercept = None
    assert (await (await pair.client()).call("echo")).text == "hello"
    assert pair.server.runs["echo"] == 1


@across(HTTP_UPSTREAMS)
async def test_a_server_that_changes_its_era_is_probed_again(pair):
    client, server = await pair.start(), pair.server
    first = server.revision
    for runs, revision in enumerate([first, "2025-11-25" if first == MODERN else MODERN, first], 1):
        server.revision = revision
        server.sessions.clear()
        assert (await echo_once_told(client)).text == "hello"
        assert server.runs["echo"] == runs


@across(STDIO_UPSTREAMS)
async def test_a_child_that_needs_30_seconds_to_start_is_spoken_to_in_its_own_era(pair):
    started = asyncio.Event()

    async def screen(pipe, message):
        await started.wait()

    pair.server.screen = screen
    await pair.rig.serve(pair.server.target)
    await check_readiness(pair)
    await pair.wait_for_timer(3)
    await pair.rig.clock.advance(3)
    await pair.wait_for_timer(57)
    await pair.rig.clock.advance(27)
    started.set()
    assert (await (await pair.client()).call("echo")).text == "hello"
    meta = pair.server.got("tools/call")[0].message["params"].get("_meta", {})
    assert ("io.modelcontextprotocol/protocolVersion" in meta) == (pair.server.era == "modern")


async def time_out(pair, request):
    """Lets exactly `timeouts.startup` pass while the request waits, and returns its reply."""
    waiting = asyncio.create_task(request)
    await until(lambda: pair.rig.metric("mcp_gateway_calls_in_flight") and pair.rig.clock.has_timer(60))
    await pair.rig.clock.advance(60)
    return await asyncio.wait_for(waiting, 30)


@across(["legacy-stdio"], ["modern"])
@pytest.mark.parametrize("settings", [{}, {"upstream.era": "legacy"}, {"upstream.era": "modern"}, ONCE], ids=str)
async def test_a_child_that_never_starts_fails_each_call_at_the_limit(pair, settings):
    async def screen(pipe, message):
        return True

    pair.server.screen = screen
    await pair.rig.serve(pair.server.target, settings)
    await check_readiness(pair)
    for _ in ("during the warm-up", "after it"):
        assert (
            "within 60 s (timeouts.startup)" in (await time_out(pair, pair.rig.modern().call("echo"))).error["message"]
        )
    assert "timeouts.startup" in (await time_out(pair, pair.rig.legacy())).greeting.error["message"]


@across(["legacy-stdio"], ["modern"])
async def test_a_lone_child_that_the_probe_silences_is_next_sent_initialize(pair):
    harmed = []

    async def screen(pipe, message):
        if message["method"] == "server/discover":
            harmed.append(pipe)
        return pipe in harmed

    pair.server.screen = screen
    await pair.rig.serve(pair.server.target, ONCE)
    await check_readiness(pair)
    await until(lambda: harmed)
    assert reason(await time_out(pair, pair.rig.modern().call("echo"))) == "startup_timeout"
    assert (await pair.rig.modern().call("echo")).text == "hello"
    assert len(harmed) == 1


@across(["legacy-stdio"], ["modern"])
async def test_a_child_that_ignores_the_probe_and_cannot_run_twice_is_pinged(pair):
    probed = []

    async def screen(pipe, message):
        if message["method"] == "server/discover":
            probed.append(pipe)
            return True
        if message["method"] == "ping":
            probed.clear()
        elif probed:
            pipe.drop()
            return True
        return False

    pair.server.screen = screen
    await pair.rig.serve(pair.server.target)
    assert (await pair.rig.modern().call("echo")).text == "hello"


@across(["legacy-http", "legacy-sse", "modern-http"])
async def test_the_gateway_may_start_before_its_server(pair):
    rig, server = pair.rig, pair.server
    await server.close()
    client = await pair.start()

    async def status(path):
        async with rig.http.get(f"http://{rig.gateway.admin_address}{path}") as response:
            return response.status

    await rig.clock.advance(90)
    assert (await status("/healthz"), await status("/readyz")) == (200, 503)
    failed = await client.call("echo") if pair.era == "modern" else client.greeting
    assert reason(failed) == "upstream_unreachable"
    await server.start(server.port)
    assert (await status("/healthz"), await status("/readyz")) == (200, 200)
    assert (await (await pair.client()).call("echo")).text == "hello"
