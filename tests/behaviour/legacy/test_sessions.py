"""The session that the gateway holds for a legacy client of a modern server."""

import pytest

from tests.behaviour.bridging.helpers import BOTH_ERAS, LEGACY, LOG, hanging, refusal, served
from tests.support.scripted_clients import META, until
from tests.support.scripted_server import CAPABILITIES, MODERN, RpcError, text

GONE = (404, -32600, "unknown_session")


@pytest.mark.parametrize(
    ("asked", "given"), [("2024-11-05", "2024-11-05"), (LEGACY, LEGACY), ("1999-01-01", LEGACY), (MODERN, LEGACY)]
)
async def test_initialize_is_answered_from_discover(rig, asked, given):
    await served(rig, MODERN)
    assert (await rig.legacy(asked)).greeting.result == {
        "protocolVersion": given,
        "capabilities": CAPABILITIES,
        "serverInfo": {"name": "scripted", "version": "1"},
    }


@pytest.mark.parametrize("params", [{}, {"protocolVersion": [5]}, {"protocolVersion": LEGACY, "capabilities": []}])
async def test_a_malformed_initialize_opens_no_session(rig, params):
    await served(rig, MODERN)
    client = await rig.legacy()
    reply = await client.request("initialize", params, headers={"Mcp-Session-Id": None})
    assert reply.error["code"] == -32602
    assert "Mcp-Session-Id" not in reply.headers
    assert rig.metric("mcp_gateway_client_sessions") == 1


async def test_each_call_carries_its_own_sessions_envelope_and_no_session_header(rig):
    server = await served(rig, MODERN)
    sampler, plain = await rig.legacy(capabilities={"sampling": {}}), await rig.legacy(capabilities={})
    assert (await sampler.call("where")).result == text("modern")
    await plain.call("where")
    first, second = server.got("tools/call")
    assert first.message["params"]["_meta"] == {
        f"{META}protocolVersion": MODERN,
        f"{META}clientCapabilities": {"sampling": {}},
        f"{META}clientInfo": {"name": "scripted", "version": "1"},
        f"{META}logLevel": "debug",
    }
    assert second.message["params"]["_meta"][f"{META}clientCapabilities"] == {}
    assert "Mcp-Session-Id" not in first.headers


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Mcp-Session-Id": "made-up"}, GONE),
        ({"MCP-Protocol-Version": "1999-01-01"}, (400, -32600, "unsupported_version")),
    ],
)
async def test_a_request_needs_its_session(rig, headers, expected):
    server = await served(rig, MODERN)
    assert refusal(await (await rig.legacy()).call("where", headers=headers)) == expected
    assert server.runs["where"] == 0


@pytest.mark.parametrize("revision", BOTH_ERAS)
async def test_delete_ends_the_session_its_calls_and_its_streams_on_both_sides(rig, revision):
    server = await served(rig, revision)
    client = await rig.legacy()
    stream, call = await client.stream(), await hanging(client)
    assert (await client.delete()).status == 200
    assert (await call.end()).error["data"]["reason"] == "outcome_unknown"
    assert await stream.next() is None
    await until(lambda: not (server.sessions or server.listens or server.hanging))
    assert refusal(await client.call("where")) == refusal(await client.delete()) == GONE


@pytest.mark.parametrize("revision", BOTH_ERAS)
async def test_a_session_expires_only_when_it_is_idle(rig, revision):
    server = await served(rig, revision, {"sessions.client_idle_timeout": 100})
    silent, pinging, streaming, calling = [await rig.legacy() for _ in range(4)]
    stream, call = await streaming.stream(), await hanging(calling)
    await rig.clock.advance(99)
    await pinging.request("ping")
    await rig.clock.advance(99)
    assert [(await each.request("ping")).status for each in (silent, pinging, streaming, calling)] == [404, *[200] * 3]
    await until(lambda: "s1" not in server.sessions)
    server.release.set()
    assert (await call.end()).text == "released"
    stream.hang_up()


async def test_a_refreshed_token_keeps_the_session_and_goes_to_the_server(rig):
    server = await served(rig, MODERN)
    client = await rig.legacy(headers={"Authorization": "Bearer old"})
    assert (await client.call("where", headers={"Authorization": "Bearer new"})).text == "modern"
    assert server.got("tools/call")[0].headers["Authorization"] == "Bearer new"


async def test_ping_is_answered_by_the_gateway(rig):
    server = await served(rig, MODERN)
    assert (await (await rig.legacy()).request("ping")).result == {}
    assert server.got("ping") == []


async def test_the_log_level_goes_with_each_later_call_of_that_session(rig):
    server = await served(rig, MODERN)

    @server.tool
    async def chatter(turn):
        if level := turn.params["_meta"].get(f"{META}logLevel"):
            await turn.notify(LOG, {"level": level, "data": "hello"})
        return text("done")

    client, other = await rig.legacy(), await rig.legacy()
    assert (await client.request("logging/setLevel", {"level": "notice"})).result == {}
    for wrong in ("loud", ["debug"], None):
        assert (await client.request("logging/setLevel", {"level": wrong})).error["code"] == -32602
    assert (await client.call("chatter")).notified(LOG) == [{"level": "notice", "data": "hello"}]
    assert (await other.call("chatter")).notified(LOG) == [{"level": "debug", "data": "hello"}]


@pytest.mark.parametrize(("setting", "asked"), [("warning", "warning"), ("none", None)])
async def test_the_default_log_level_is_a_setting_and_is_only_for_legacy_clients(rig, setting, asked):
    server = await served(rig, MODERN, {"sessions.default_log_level": setting})
    await (await rig.legacy()).call("where")
    await rig.modern().call("where")
    assert [call.message["params"]["_meta"].get(f"{META}logLevel") for call in server.got("tools/call")] == [
        asked,
        None,
    ]


async def test_the_errors_of_a_call_travel_with_status_200(rig):
    server = await served(rig, MODERN)
    client = await rig.legacy()

    @server.tool
    async def broken(turn):
        raise RpcError(-32602, "Bad arguments")

    replies = [await client.call("broken"), await client.request("no/such"), await client.request("server/discover")]
    await server.close()
    replies.append(await client.call("where"))
    assert [reply.error["code"] for reply in replies] == [-32602, -32601, -32601, -32603]
    assert {reply.status for reply in replies} == {200}


@pytest.mark.parametrize("revision", BOTH_ERAS)
async def test_a_cancellation_ends_only_the_call_that_it_names(rig, revision):
    server = await served(rig, revision)
    client, other = await rig.legacy(), await rig.legacy()
    cancelled = await hanging(client, request_id=7)
    spared = [await hanging(client, request_id="7"), await hanging(other, request_id=7)]
    assert (await client.notify("notifications/cancelled", {"requestId": 7})).status == 202
    assert await cancelled.next() is None
    await until(lambda: len(server.hanging) == 2)
    server.release.set()
    assert [(await reply.end()).text for reply in spared] == ["released"] * 2
