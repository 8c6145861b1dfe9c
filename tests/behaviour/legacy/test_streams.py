"""The GET stream, subscriptions, and streams that are picked up again."""

import pytest

from tests.behaviour.bridging.helpers import (
    BOTH_ERAS,
    LOG,
    PROGRESS,
    TOOLS_CHANGED,
    UPDATED,
    hanging,
    next_line,
    served,
    token_of,
)
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import MODERN, text


def watched(server):
    return [turn.params["notifications"].get("resourceSubscriptions") for turn in server.listens]


async def test_the_get_stream_carries_changes_with_no_trace_of_the_listen(rig):
    server = await served(rig, MODERN)
    server.capabilities = {"tools": {"listChanged": True}, "prompts": {}}
    stream = await (await rig.legacy()).stream()
    assert [turn.params["notifications"] for turn in server.listens] == [{"toolsListChanged": True}]
    await server.publish(TOOLS_CHANGED)
    message = await stream.next()
    assert (message["method"], message.get("params", {})) == (TOOLS_CHANGED, {})


async def test_subscriptions_become_the_filter_of_one_listen(rig):
    server = await served(rig, MODERN)
    client = await rig.legacy()
    stream = await client.stream()
    for uri in ("file:///a", "file:///b"):
        assert (await client.request("resources/subscribe", {"uri": uri})).result == {}
    await until(lambda: watched(server) == [["file:///a", "file:///b"]])
    await server.publish(UPDATED, {"uri": "file:///b"})
    assert await stream.next() == {"jsonrpc": "2.0", "method": UPDATED, "params": {"uri": "file:///b"}}
    assert (await client.request("resources/unsubscribe", {"uri": "file:///a"})).result == {}
    await until(lambda: watched(server) == [["file:///b"]])


async def test_a_subscription_that_the_server_does_not_honour_is_an_error(rig):
    server = await served(rig, MODERN)

    async def lists_only(turn):
        turn.params["notifications"].pop("resourceSubscriptions", None)
        return await server._listen(turn)

    server.methods["subscriptions/listen"] = lists_only
    assert (await (await rig.legacy()).request("resources/subscribe", {"uri": "file:///a"})).error["code"] == -32602


async def test_a_listen_that_drops_is_reopened_and_the_client_hears_what_it_may_have_missed(rig):
    server = await served(rig, MODERN)
    server.capabilities = {"tools": {"listChanged": True}, "resources": {"subscribe": True}}
    client = await rig.legacy()
    await client.request("resources/subscribe", {"uri": "file:///a"})
    stream = await client.stream()
    server.listens[0].drop()
    assert [(await stream.next())["method"] for _ in range(2)] == [TOOLS_CHANGED, UPDATED]
    assert watched(server) == [["file:///a"]]


@pytest.mark.parametrize("revision", BOTH_ERAS)
async def test_a_call_outlives_its_connection_and_its_stream_resumes_after_the_last_event(rig, revision):
    server = await served(rig, revision)
    client = await rig.legacy()
    broken = await hanging(client)
    broken.hang_up()
    await (await client.open("tools/call", {"name": "deploy"})).next()  # an event of another stream
    (turn,) = server.hanging
    await turn.notify(PROGRESS, {"progressToken": token_of(turn), "progress": 1})
    server.release.set()
    resumed = await (await client.stream(broken.last_event_id)).end()
    assert resumed.notified(PROGRESS) == [{"progressToken": "p", "progress": 1}]
    assert (len(resumed.messages), resumed.messages[-1]["id"], resumed.text) == (2, 102, "released")
    assert server.runs["hang"] == 1


async def test_the_get_stream_resumes_too(rig):
    server = await served(rig, MODERN)
    client = await rig.legacy()
    stream = await client.stream()
    for uri in "ab":
        await server.publish(UPDATED, {"uri": uri})
    await stream.next()
    stream.hang_up()
    await server.publish(UPDATED, {"uri": "c"})
    resumed = await client.stream(stream.last_event_id)
    assert [(await resumed.next())["params"]["uri"] for _ in range(2)] == ["b", "c"]


@pytest.mark.parametrize(("revision", "is_primed"), [("2025-11-25", True), ("2025-06-18", False)])
async def test_only_clients_that_can_take_one_get_an_event_with_no_data(rig, revision, is_primed):
    await served(rig, MODERN)
    client = await rig.legacy(revision)
    reply = await client.open("tools/call", {"name": "deploy"})
    while not (line := await next_line(reply)).startswith(b"data"):
        pass
    assert (line.strip() == b"data:") == is_primed


async def test_a_stream_is_resumed_only_by_its_session_and_only_for_a_while(rig):
    server = await served(rig, MODERN)
    client, other = await rig.legacy(), await rig.legacy()
    reply = await hanging(client)
    event_id = reply.last_event_id
    server.release.set()
    await reply.end()
    assert [(await each.stream(event_id)).status for each in (client, other)] == [200, 400]
    assert (await client.stream("nonsense")).status == 400
    await rig.clock.advance(61)
    assert (await client.stream(event_id)).status == 400


async def test_a_full_buffer_drops_the_oldest_events_but_no_open_question(rig):
    server = await served(rig, MODERN, {"limits.max_replay_bytes": 2000})

    @server.tool
    async def flood(turn):
        for number in range(50):
            await turn.notify(LOG, {"level": "info", "data": number})
        return text("done")

    client = await rig.legacy()
    asking = await client.open("tools/call", {"name": "deploy"})
    question = await asking.next()
    flooded = await client.call("flood")

    def start_of(reply):
        return client.stream(reply.last_event_id.partition("-")[0] + "-0")

    kept = [line["data"] for line in (await (await start_of(flooded)).end()).notified(LOG)]
    assert 0 < len(kept) < 10
    assert kept == list(range(50 - len(kept), 50))
    resumed = await start_of(asking)
    assert await resumed.next() == question
    await client.answer(question, accept(answer="yes"))
    assert (await resumed.end()).text == "yes"


async def test_a_response_that_the_buffer_dropped_is_replaced_by_an_error(rig):
    server = await served(rig, MODERN, {"limits.max_replay_bytes": 100})
    client = await rig.legacy()
    reply = await hanging(client)
    event_id = reply.last_event_id
    server.release.set()
    await reply.end()
    await (await hanging(client)).end()
    assert "limits.max_replay_bytes" in (await (await client.stream(event_id)).end()).error["message"]
