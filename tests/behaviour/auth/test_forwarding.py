"""What crosses to an HTTP server, and what comes back when it refuses."""

import pytest
from aiohttp import web

from gateway.config.values import ConfigError
from tests.behaviour.auth.issuer import bearer
from tests.behaviour.auth.parts import (
    AS_ALICE,
    KEYS,
    YES,
    connect,
    each_client,
    each_server,
    open_old_stream,
    tool_server,
)
from tests.support.scripted_server import MODERN

PUBLIC = {"public_url": "https://mcp.example.com"}
THEIRS = 'Bearer error="denied", resource_metadata="http://127.0.0.1:1/.well-known/x", scope="a b"'
OURS = (
    'Bearer resource_metadata="https://mcp.example.com/.well-known/oauth-protected-resource/mcp", '
    'error="denied", scope="a b"'
)


def refuse(server, status=401):
    async def intercept(request, message):
        return web.Response(status=status, headers={"WWW-Authenticate": THEIRS})

    server.intercept = intercept


@each_server
@each_client
async def test_headers_cross_by_allowlist(rig, era, revision):
    await rig.serve(server := await tool_server(rig, revision), {"auth.forward_headers": "authorization,X-Tenant"})
    stray = {"Cookie": "a=b", "Proxy-Authorization": "Basic YTpi", "X-Other": "1", "X-Forwarded-For": "192.0.2.1"}
    client = await connect(rig, era, AS_ALICE | {"X-Tenant": "one"} | stray)
    assert (await client.call("hello")).text == "hello"
    for item in server.received:
        assert (item.headers["Authorization"], item.headers["X-Tenant"]) == (AS_ALICE["Authorization"], "one")
        assert not [name for name in stray if name in item.headers]


async def test_parameter_headers_cross_without_being_listed(rig):
    await rig.serve(server := await tool_server(rig, MODERN))
    server.schemas["hello"] = {"type": "object", "properties": {"zone": {"type": "string", "x-mcp-header": "Zone"}}}
    await rig.modern().call("hello", {"zone": "eu"}, headers={"Mcp-Param-Zone": "eu"})
    assert server.got("tools/call")[0].headers["Mcp-Param-Zone"] == "eu"


@each_server
@each_client
@pytest.mark.parametrize("status", [401, 403])
async def test_a_challenge_comes_back_on_any_call(rig, era, revision, status):
    await rig.serve(server := await tool_server(rig, revision), PUBLIC)
    client = await connect(rig, era, AS_ALICE)
    kept = "server/discover" if era == "modern" else "tools/list"
    assert (await client.request(kept)).status == 200
    refuse(server, status)
    replies = [await client.call("hello"), await client.request(kept)]
    if era == "legacy":
        replies += [await client.stream(), (await rig.legacy(headers=AS_ALICE)).greeting]
    else:
        replies += [await client.open("subscriptions/listen", {"notifications": {"toolsListChanged": True}})]
    assert [(reply.status, reply.headers.get("WWW-Authenticate")) for reply in replies] == [(status, OURS)] * len(
        replies
    )


@each_server
async def test_what_was_kept_for_one_caller_is_not_served_to_a_refused_one(rig, revision):
    await rig.serve(server := await tool_server(rig, revision), PUBLIC)
    assert (await rig.modern(headers=AS_ALICE).request("server/discover")).status == 200
    assert (await rig.legacy(headers=AS_ALICE)).greeting.status == 200
    refuse(server)
    for headers in ({}, bearer("wrong")):
        assert (await rig.modern(headers=headers).request("server/discover")).status == 401
        assert (await rig.legacy(headers=headers)).greeting.status == 401


async def test_a_kept_outcome_is_not_repeated_after_a_revocation(rig):
    await rig.serve(server := await tool_server(rig))
    client = rig.modern(headers=AS_ALICE)
    asked = await client.call("deploy")
    assert (await client.retry(asked, YES)).text == "yes"
    refuse(server)
    assert (await client.retry(asked, YES)).status == 401


async def test_a_refused_answer_can_be_given_again(rig):
    await rig.serve(server := await tool_server(rig), PUBLIC)
    client = rig.modern(headers=AS_ALICE)
    asked = await client.call("deploy")
    refuse(server)
    assert (await client.retry(asked, YES)).headers["WWW-Authenticate"] == OURS
    server.intercept = None
    assert (await client.retry(asked, YES)).text == "yes"
    assert server.runs["deploy"] == 1


async def test_an_old_sse_client_is_challenged_for_its_own_address(rig):
    await rig.serve(server := await tool_server(rig), PUBLIC)
    refuse(server)
    stream, url = await open_old_stream(rig)
    params = {"protocolVersion": "2024-11-05", "capabilities": {}}
    response = await rig.http.post(url, json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params})
    assert (response.status, response.headers["WWW-Authenticate"]) == (401, OURS.replace('/mcp"', '/sse"'))
    stream.close()


@each_server
@pytest.mark.parametrize("settings", [{}, KEYS], ids=["forward", "keys"])
async def test_a_refusal_of_the_gateways_own_credential_is_502(rig, settings, revision, monkeypatch):
    monkeypatch.setenv("OWN", "own-secret")
    own = {"upstream.credentials": {"Authorization": {"env": "OWN", "scheme": "Bearer"}}}
    await rig.serve(server := await tool_server(rig, revision), settings | own)
    client = rig.modern(headers=AS_ALICE)
    assert (await client.call("hello")).text == "hello"
    assert {item.headers.get("Authorization") for item in server.received} == {"Bearer own-secret"}
    refuse(server)
    reply = await client.call("hello")
    assert (reply.status, reply.error["data"]["reason"]) == (502, "upstream_credentials")
    assert "WWW-Authenticate" not in reply.headers


async def test_a_credential_file_is_followed(rig, tmp_path):
    (file := tmp_path / "token").write_text("first\n")
    await rig.serve(server := await tool_server(rig), KEYS | {"upstream.credentials": {"X-Token": {"file": file}}})
    for content in ("first\n", "", "second\r\n"):
        file.write_text(content)
        await rig.clock.advance(2)
        await rig.modern(headers=AS_ALICE).call("hello")
    assert [item.headers.get("X-Token") for item in server.got("tools/call")] == ["first", "first", "second"]


@pytest.mark.parametrize(("content", "cause"), [(None, "cannot read"), ("\n", "is empty"), ("a\nb", "one line")])
async def test_an_unusable_credential_stops_the_start(rig, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "token").write_text(content)
    with pytest.raises(ConfigError, match=f"upstream.credentials.X-Token: .*{cause}"):
        await rig.serve(await rig.server(), {"upstream.credentials": {"X-Token": {"file": tmp_path / "token"}}})


async def test_a_password_in_the_url_replaces_the_clients_authorization(rig):
    server = await tool_server(rig)
    await rig.serve(server.url.replace("//", "//a:b@"))
    assert (await rig.modern(headers=AS_ALICE).call("hello")).text == "hello"
    assert {item.headers["Authorization"] for item in server.received} == {"Basic YTpi"}
