"""Sessions and state belong to their caller."""

import pytest

from tests.behaviour.auth.parts import (
    AS_ALICE,
    AS_BOB,
    KEYS,
    YES,
    address,
    each_server,
    open_old_stream,
    routes_file,
    tool_server,
)
from tests.support.scripted_clients import accept
from tests.support.scripted_server import MODERN, text


@pytest.fixture(params=["keys", "jwt"])
def people(request, issuer):
    """The settings, and the headers of two callers."""
    if request.param == "keys":
        return KEYS, AS_ALICE, AS_BOB
    return issuer.settings(), issuer.headers("alice"), issuer.headers("bob")


@each_server
async def test_another_caller_cannot_answer_a_question(rig, people, revision):
    settings, alice, bob = people
    await rig.serve(server := await tool_server(rig, revision), settings)
    asked = await rig.modern(headers=alice).call("deploy")
    assert (await rig.modern(headers=bob).retry(asked, YES)).error["data"]["reason"] == "wrong_caller"
    assert not [item for item in server.received if b'"yes"' in item.raw]
    assert (await rig.modern(headers=alice).retry(asked, YES)).text == "yes"


async def test_a_modern_servers_own_state_cannot_be_presented(rig, people):
    settings, _, bob = people
    await rig.serve(server := await tool_server(rig, MODERN), settings)
    params = {"name": "deploy", "requestState": "own", "inputResponses": YES}
    assert (await rig.modern(headers=bob).request("tools/call", params)).error["data"]["reason"] == "foreign"
    assert not server.runs


@each_server
async def test_another_callers_session_does_not_exist(rig, people, revision):
    settings, alice, bob = people
    await rig.serve(await tool_server(rig, revision), settings)
    owner, other = await rig.legacy(headers=alice), await rig.legacy(headers=bob)
    reply = await owner.open("tools/call", {"name": "deploy"})
    question = await reply.next()
    other.headers["Mcp-Session-Id"] = owner.headers["Mcp-Session-Id"]
    tries = [other.call("hello"), other.answer(question, accept(answer="bob")), other.stream(), other.delete()]
    assert [(await attempt).status for attempt in tries] == [404] * 4
    await owner.answer(question, accept(answer="alice"))
    assert (await reply.end()).text == "alice"


async def test_an_old_sse_stream_belongs_to_its_caller(rig, people):
    settings, alice, bob = people
    await rig.serve(await tool_server(rig), settings)
    assert (await rig.http.get(address(rig, "/sse"))).status == 401
    stream, url = await open_old_stream(rig, alice)
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    assert [(await rig.http.post(url, json=ping, headers=h)).status for h in ({}, bob, alice)] == [401, 404, 202]
    stream.close()


@pytest.mark.parametrize("mode", ["forward", "keys", "jwt"])
async def test_an_unknown_session_with_good_credentials_gets_404(rig, issuer, mode):
    settings = {"forward": {}, "keys": KEYS, "jwt": issuer.settings()}[mode]
    await rig.serve(await tool_server(rig), settings)
    client = await rig.legacy(headers=issuer.headers() if mode == "jwt" else AS_ALICE)
    client.headers["Mcp-Session-Id"] = "gone"
    for reply in (await client.call("hello"), await client.stream(), await client.delete()):
        assert reply.status == 404
        assert "WWW-Authenticate" not in reply.headers


@pytest.mark.parametrize("settings", [{}, KEYS], ids=["forward", "keys"])
async def test_a_forwarded_header_sets_callers_apart(rig, settings):
    server = await tool_server(rig)

    @server.tool
    async def session(turn):
        return text(f"{turn.request.headers['X-Tenant']} {turn.session.id}")

    await rig.serve(server, settings | {"auth.forward_headers": "Authorization, X-Tenant"})
    one, two = (rig.modern(headers=AS_ALICE | {"X-Tenant": tenant}) for tenant in ("one", "two"))
    assert [(await client.call("session")).text for client in (one, two, one)] == ["one s1", "two s2", "one s1"]
    assert (await two.retry(await one.call("deploy"), YES)).error["data"]["reason"] == "wrong_caller"


async def test_state_does_not_open_on_another_route(rig, tmp_path):
    server = await tool_server(rig, MODERN)
    gateway = await rig.serve(
        None, KEYS, config=routes_file(tmp_path, a={"upstream": server.url}, b={"upstream": server.url})
    )
    one, two = (rig.modern(headers=AS_ALICE, url=gateway.url_of(name)) for name in "ab")
    assert (await two.retry(await one.call("deploy"), YES)).error["data"]["reason"] == "wrong_route"


@pytest.mark.parametrize(
    ("settings", "headers", "sessions"),
    [
        ({}, {}, 1),
        ({}, {"Forwarded": "for=192.0.2.1"}, 2),
        ({}, {"x-forwarded-proto": "https"}, 2),
        ({"public_url": "https://mcp.example.com"}, {}, 2),
        ({"public_url": "https://mcp.example.com", "sessions.anonymous": "shared"}, {}, 1),
    ],
)
async def test_requests_without_credentials_share_state_only_when_local(rig, settings, headers, sessions):
    await rig.serve(server := await tool_server(rig), settings)
    for _ in range(2):
        assert (await rig.modern(headers=headers).call("hello")).text == "hello"
    assert len({item.headers["Mcp-Session-Id"] for item in server.got("tools/call")}) == sessions
