"""Handles: who is offered them, and what they do."""

import json

import pytest

from tests.behaviour.bridging.helpers import ALICE, BOB, YES, drop_sessions, idle, served
from tests.behaviour.conversations.helpers import closed, connected, restart, where
from tests.support.scripted_server import MODERN

HANDLES = {"sessions.state": "handles"}


async def opened(client, tool="open_session"):
    reply = await client.call(tool)
    assert json.loads(reply.text) == reply.result["structuredContent"]
    return reply.result["structuredContent"]["session_id"]


async def refused(client, **arguments):
    reply = await client.call("where", arguments)
    assert reply.result["isError"] is True
    assert "Call open_session" in reply.text
    return reply.text


async def test_every_tool_gains_the_argument_and_the_server_never_sees_it(rig):
    server = await served(rig, settings=HANDLES)
    server.schemas["where"] = {
        "type": "object",
        "properties": {"a": {}},
        "required": ["a"],
        "additionalProperties": False,
    }
    client = rig.modern()
    tools = {tool["name"]: tool["inputSchema"] for tool in (await client.request("tools/list")).result["tools"]}
    assert list(tools) == ["open_session", "where", "deploy", "hang"]
    assert (list(tools["where"]["properties"]), tools["where"]["required"]) == (["a", "session_id"],) * 2
    await where(client, a=1, session_id=await opened(client))
    assert server.got("tools/call")[0].message["params"]["arguments"] == {"a": 1}


@pytest.mark.parametrize("settings", [{}, {"public_url": "https://mcp.example"}], ids=["local", "anonymous"])
async def test_each_handle_has_a_session_and_an_approval_crosses(rig, settings):
    await served(rig, settings=HANDLES | settings)
    client = rig.modern()
    first, second = await opened(client), await opened(client)
    sessions = [await where(client, session_id=handle) for handle in (first, second, first)]
    assert sessions[0] == sessions[2] != sessions[1]
    assert len(first) < 40
    assert (await client.retry(await client.call("deploy", {"session_id": first}), YES)).text == "yes"


async def test_a_handle_that_is_missing_altered_or_another_callers_runs_nothing(rig):
    server = await served(rig, settings=HANDLES)
    alice = rig.modern(headers=ALICE)
    handle = await opened(alice)
    assert "is missing" in await refused(alice)
    altered = [handle[:place] + "AB"[handle[place] == "A"] + handle[place + 1 :] for place in range(len(handle))]
    for wrong in [*altered, "", 7, [handle], handle + "\n"]:
        assert "unknown or has ended" in await refused(alice, session_id=wrong)
    assert "unknown or has ended" in await refused(rig.modern(headers=BOB), session_id=handle)
    assert server.runs["where"] == 0


@pytest.mark.parametrize("cause", ["idle", "restarted"])
async def test_a_handle_whose_session_is_gone_stays_refused(rig, cause):
    server = await served(rig, settings=HANDLES)
    client = rig.modern()
    await where(client, session_id=(handle := await opened(client)))
    if cause == "idle":
        await idle(rig)
        await rig.clock.advance(1800)
        await closed(server)
    else:
        await restart(server)
    for _ in range(2):
        assert cause in await refused(client, session_id=handle)
    assert server.runs["where"] == 1
    assert await where(client, session_id=await opened(client)) in server.sessions


async def test_a_name_that_the_server_uses_itself_stays_the_servers(rig):
    server = await served(rig)
    server.schemas["where"] = {"type": "object", "properties": {"session_id": {}}}
    server.tools["open_session"] = server.tools["where"]
    client = rig.modern(headers=ALICE)
    assert (await client.call("where", {"session_id": "its own"})).text == await where(client) == "s1"
    assert (await client.call("open_session")).text == "s1"
    tools = {tool["name"]: tool["inputSchema"] for tool in (await client.request("tools/list")).result["tools"]}
    assert (tools["where"]["required"], tools["hang"]["required"]) == (["gateway_session_id"], ["session_id"])
    await where(client, session_id="its own", gateway_session_id=await opened(client, "gateway_open_session"))
    assert server.got("tools/call")[-1].message["params"]["arguments"] == {"session_id": "its own"}


async def test_the_operator_can_choose_other_names(rig):
    server = await served(rig)
    server.schemas["where"] = {"type": "object", "properties": {"session_id": {}}}
    await rig.serve(server, HANDLES | {"sessions.handle_argument": "browser", "sessions.handle_tool": "start"})
    await where(client := rig.modern(), browser=await opened(client, "start"), session_id="its own")
    assert server.got("tools/call")[0].message["params"]["arguments"] == {"session_id": "its own"}


@pytest.mark.parametrize("client_era", ["legacy", "modern"])
async def test_a_legacy_client_and_a_modern_server_need_no_handles(rig, client_era):
    await served(rig, "2025-11-25" if client_era == "legacy" else MODERN, HANDLES)
    client = await rig.legacy() if client_era == "legacy" else rig.modern()
    assert await where(client) in ("s1", "modern")
    assert [tool["name"] for tool in (await client.request("tools/list")).result["tools"]] == [
        "where",
        "deploy",
        "hang",
    ]


@pytest.mark.parametrize(
    ("who", "is_offered"),
    [
        ("a key", True),
        ("anonymous", True),
        ("local", False),
        ("a cookie", False),
        ("codex-mcp-client", False),
        ("a server without sessions", False),
        ("none", False),
        ("kept", False),
    ],
)
async def test_by_default_only_a_client_that_nothing_else_tells_apart_is_offered_handles(rig, who, is_offered):
    settings = {"anonymous": {"public_url": "https://mcp.example"}} | {
        m: {"sessions.state": m} for m in ("none", "kept")
    }
    server = await served(rig, settings=settings.get(who))
    if who == "a server without sessions":
        drop_sessions(server)
    headers = None if who in ("local", "anonymous") else ALICE
    client = await connected(rig, headers=headers) if who == "a cookie" else rig.modern(headers=headers)
    page = await client.request(
        "tools/list", meta={"io.modelcontextprotocol/clientInfo": {"name": who, "version": "1"}}
    )
    assert ("open_session" in [tool["name"] for tool in page.result["tools"]]) == is_offered


async def test_by_default_a_handle_that_a_model_made_up_runs_nothing(rig):
    server = await served(rig)
    assert "unknown or has ended" in await refused(rig.modern(headers=ALICE), session_id="default")
    assert server.runs["where"] == 0
