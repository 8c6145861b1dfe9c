"""What a modern request must look like, and what a client is told when it does not."""

import base64

import pytest

from tests.behaviour.bridging.helpers import refusal, served
from tests.support.scripted_clients import META, MODERN
from tests.support.scripted_server import text

MISMATCH = (400, -32020, "header_mismatch")
INVALID = (400, -32602, "invalid_params")


def encoded(value):
    return f"=?base64?{base64.b64encode(value.encode()).decode()}?="


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b'{"jsonrpc": "2.0", ', -32700),
        (b"", -32700),
        (b'"\xff"', -32700),
        (b"7", -32600),
        (b"null", -32600),
        ({"id": 1, "method": "tools/list"}, -32600),
        ({"jsonrpc": "2.0", "id": None, "method": "tools/list"}, -32600),
        ({"jsonrpc": "2.0", "id": True, "method": "tools/list"}, -32600),
        ({"jsonrpc": "2.0", "id": 1, "method": 5}, -32600),
        ({"jsonrpc": "2.0", "id": 1, "result": {}}, -32600),
        ([{"jsonrpc": "2.0", "id": 1, "method": "tools/list"}], -32600),
        ({"jsonrpc": "2.0", "id": 1, "method": "tools/list"}, -32602),
    ],
    ids=str,
)
async def test_what_is_no_request_is_refused_and_reaches_no_server(rig, body, code):
    server = await served(rig)
    reply = await (await rig.modern().post(body, {"MCP-Protocol-Version": MODERN, "Mcp-Method": "tools/list"})).end()
    assert (reply.status, reply.error["code"]) == (400, code)
    assert server.received == []


@pytest.mark.parametrize(
    ("member", "value"),
    [
        (f"{META}protocolVersion", None),
        (f"{META}protocolVersion", [MODERN]),
        (f"{META}clientCapabilities", None),
        (f"{META}clientCapabilities", []),
        (f"{META}clientInfo", "me"),
        (f"{META}logLevel", "loud"),
        (f"{META}logLevel", ["debug"]),
        ("progressToken", {}),
    ],
    ids=str,
)
async def test_a_wrong_member_of_the_envelope_is_named(rig, member, value):
    await served(rig)
    reply = await rig.modern().call("where", meta={member: value}, request_id="mine")
    assert refusal(reply) == INVALID
    assert member in reply.error["message"]
    assert reply.messages[0]["id"] == "mine"


async def test_an_unknown_revision_is_told_the_known_ones(rig):
    await served(rig)
    version = "2031-01-01"
    reply = await rig.modern().call(
        "where", meta={f"{META}protocolVersion": version}, headers={"MCP-Protocol-Version": version}
    )
    assert (reply.status, reply.error["code"]) == (400, -32022)
    assert reply.error["data"] == {"supported": [MODERN], "requested": version}


@pytest.mark.parametrize(
    ("header", "value"),
    [
        ("MCP-Protocol-Version", None),
        ("MCP-Protocol-Version", "2025-11-25"),
        ("Mcp-Method", None),
        ("Mcp-Method", "tools/list"),
        ("Mcp-Method", "TOOLS/CALL"),
        ("Mcp-Name", None),
        ("Mcp-Name", "deploy"),
        ("Mcp-Name", encoded("deploy")),
        ("Mcp-Name", "=?base64?d2hlcmU?="),
        ("Mcp-Name", "=?base64?!!!?="),
        ("Mcp-Name", "whére"),
    ],
)
async def test_a_header_that_does_not_mirror_the_body_is_named(rig, header, value):
    server = await served(rig)
    reply = await rig.modern().call("where", headers={header: value})
    assert refusal(reply) == MISMATCH
    assert header in reply.error["message"]
    assert server.received == []


async def test_two_name_headers_that_disagree_are_refused(rig):
    """A proxy in front may act on the one that the gateway does not read."""
    server = await served(rig)
    meta = {f"{META}protocolVersion": MODERN, f"{META}clientCapabilities": {}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "where", "_meta": meta}}
    headers = [("MCP-Protocol-Version", MODERN), ("Mcp-Method", "tools/call")]
    headers += [("Mcp-Name", "where"), ("Mcp-Name", "harmless")]
    async with rig.http.post(rig.gateway.url_of("default"), json=body, headers=headers) as response:
        assert (response.status, server.runs["where"]) == (400, 0)
        assert (await response.json())["error"]["code"] == -32020


@pytest.mark.parametrize("name", ["天気", " padded ", "two\nlines", "=?base64?literal?="])
async def test_a_name_that_no_header_can_hold_comes_in_base64(rig, name):
    server = await served(rig)
    server.tools[name] = server.tools["where"]
    assert (await rig.modern().call(name, headers={"Mcp-Name": encoded(name)})).text == "s1"


@pytest.mark.parametrize("method", ["ping", "logging/setLevel", "resources/subscribe", "initialize", "no/such"])
async def test_removed_and_unknown_methods_are_not_found(rig, method):
    await served(rig)
    reply = await rig.modern().request(method)
    assert (reply.status, reply.error["code"]) == (404, -32601)


@pytest.mark.parametrize("verb", ["GET", "DELETE", "PUT"])
async def test_only_post_is_modern(rig, verb):
    await served(rig)
    async with rig.http.request(verb, rig.modern().url, headers={"MCP-Protocol-Version": MODERN}) as response:
        assert response.status == 405
        assert "POST" in response.headers["Allow"]


async def test_a_session_header_is_ignored_and_none_is_given(rig):
    await served(rig)
    reply = await rig.modern().call("where", headers={"Mcp-Session-Id": "left-over", "Last-Event-ID": "1-1"})
    assert reply.text == "s1"
    assert "Mcp-Session-Id" not in reply.headers


@pytest.mark.parametrize(
    ("headers", "settings", "status"),
    [
        ({"Host": "localhost:1"}, {}, 200),
        ({"Host": "[::1]:1"}, {}, 200),
        ({"Host": "other.example"}, {}, 403),
        ({"Host": "localhost.other.example"}, {}, 403),
        ({"Host": "mcp.example"}, {"public_url": "https://mcp.example"}, 200),
        ({"Host": "mcp.example:8443"}, {"http.allowed_hosts": ["mcp.example"]}, 200),
        ({"Origin": "http://localhost:6274"}, {}, 200),
        ({"Origin": "https://other.example"}, {}, 403),
        ({"Origin": "null"}, {}, 403),
        ({"Origin": "https://app.example"}, {"http.allowed_origins": ["https://app.example"]}, 200),
        ({"Origin": "http://app.example"}, {"http.allowed_origins": ["https://app.example"]}, 403),
        ({"Content-Type": "text/plain"}, {}, 415),
        ({"Accept": "image/png"}, {}, 406),
    ],
    ids=str,
)
async def test_where_a_request_may_come_from(rig, headers, settings, status):
    server = await served(rig, settings=settings)
    assert (await rig.modern().call("where", headers=headers)).status == status
    assert server.runs["where"] == (status == 200)


@pytest.mark.parametrize(
    ("value", "header", "runs"),
    [
        ("eu", "eu", True),
        ("zürich", encoded("zürich"), True),
        (42, "42", True),
        (42, "42.0", True),
        (True, "true", True),
        (None, None, True),
        ("eu", "us", False),
        ("eu", None, False),
        (None, "eu", False),
        (True, "1", False),
        ("eu", "=?base64?*?=", False),
    ],
)
async def test_parameter_headers_are_checked_for_a_server_that_would_not(rig, value, header, runs):
    server = await served(rig)

    @server.tool
    async def query(turn):
        return text("ran")

    server.schemas["query"] = {"type": "object", "properties": {"region": {"x-mcp-header": "Region"}}}
    client = rig.modern()
    await client.request("tools/list")
    reply = await client.call("query", {"region": value}, headers={"Mcp-Param-Region": header})
    assert (reply.text == "ran") if runs else (refusal(reply) == MISMATCH)
    assert server.runs["query"] == runs
