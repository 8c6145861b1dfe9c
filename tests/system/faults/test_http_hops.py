"""What must not leak from one hop to the next: versions, sessions, cookies and redirects."""

import pytest
from aiohttp import web

from tests.support.scripted_server import MODERN
from tests.system.faults.pairs import HTTP_UPSTREAMS, across, reason


@across(HTTP_UPSTREAMS)
async def test_protocol_headers_are_built_for_each_hop(pair):
    server = pair.server
    if server.era == "legacy":
        server.revision = "2025-06-18"
    client = await pair.start()
    reply = await client.call("echo", headers={"Mcp-Other": "mine", "Last-Event-ID": "7"})
    sent = {name.lower(): value for name, value in server.got("tools/call")[0].headers.items()}
    expected = {"mcp-protocol-version": server.revision}
    if server.era == "modern":
        expected |= {"mcp-method": "tools/call", "mcp-name": "echo"}
    else:
        expected["mcp-session-id"] = next(iter(server.sessions))
    assert {name: value for name, value in sent.items() if name.startswith(("mcp-", "last-"))} == expected
    assert reply.headers.get("Mcp-Session-Id") in (None, client.headers.get("Mcp-Session-Id"))


@across(["legacy-http", "legacy-sse", "legacy-stdio"])
async def test_the_modern_envelope_never_reaches_a_legacy_server(pair):
    await (await pair.start()).call("echo", meta={"example.com/trace": 1})
    assert pair.server.got("tools/call")[0].message["params"]["_meta"] == {"example.com/trace": 1}


@across(HTTP_UPSTREAMS)
async def test_a_cookie_returns_only_on_the_session_that_got_it(pair):
    server = pair.server

    @server.tool
    async def sign_in(turn):
        result = {"content": [], "resultType": "complete"}
        return web.json_response({"jsonrpc": "2.0", "id": turn.id, "result": result}, headers={"Set-Cookie": "who=a"})

    await pair.rig.serve(server.url.replace("127.0.0.1", "localhost"))  # cookie jars pass over bare addresses
    a, b = await pair.client("a"), await pair.client("b")
    cookies = (await a.call("sign_in")).headers.getall("Set-Cookie", ())
    assert [cookie for cookie in cookies if not cookie.startswith("mcp-era-gateway-conversation=")] == []
    for client in (b, a):
        await client.call("echo")
    cookies = [item.headers.get("Cookie") for item in server.got("tools/call")]
    assert cookies == [None, None, None if server.revision == MODERN else "who=a"]


@across(HTTP_UPSTREAMS)
async def test_a_trailing_slash_is_served_with_no_redirect(pair):
    client = await pair.start()
    client.url += "/"
    reply = await client.call("echo")
    assert (reply.text, reply._response.history) == ("hello", ())


@across(HTTP_UPSTREAMS)
@pytest.mark.parametrize("status", [307, 308])
async def test_a_redirect_within_the_origin_is_followed(pair, status):
    async def intercept(request, message):
        return web.Response(status=status, headers={"Location": "/mcp/"}) if request.path == "/mcp" else None

    pair.server.intercept = intercept
    answer = await pair.ask(await pair.start())
    assert (await answer("yes")).text == "yes"


@across(HTTP_UPSTREAMS)
@pytest.mark.parametrize(
    ("status", "where", "requests"), [(307, "away", 1), (301, "/b", 1), (302, "/b", 1), (307, "/mcp", 4)]
)
async def test_other_redirects_are_refused(pair, status, where, requests):
    elsewhere = await pair.rig.server()

    async def intercept(request, message):
        if message.get("method") == "tools/call":
            return web.Response(status=status, headers={"Location": elsewhere.url if where == "away" else where})
        return None

    pair.server.intercept = intercept
    reply = await (await pair.start()).call("echo")
    assert (reason(reply), "redirected" in reply.error["message"]) == ("upstream_refused", True)
    assert (len(pair.server.got("tools/call")), elsewhere.received) == (requests, [])
