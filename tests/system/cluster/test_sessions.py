"""A legacy client's messages land on any replica."""

import asyncio

import pytest

from tests.support.deployments import at
from tests.support.scripted_clients import LegacyClient, Reply, accept, until
from tests.system.cluster.servers import legacy_server, modern_server

UPDATED = "notifications/resources/updated"
servers = pytest.mark.parametrize("make_server", [legacy_server, modern_server])


@servers
async def test_a_call_and_its_answers_on_three_replicas(rig, replicas, make_server):
    a, b, c = await replicas.start(await make_server(rig), 3)
    client = await rig.legacy(url=a.url)
    reply = await at(client, b).open("tools/call", {"name": "approve"})
    await at(client, c).answer(await reply.next(), accept(first="a"))
    await at(client, a).answer(await reply.next(), accept(second="b"))
    assert (await reply.end()).text == "a b"


async def test_toward_a_modern_server_calls_run_where_they_land_with_the_sessions_level(rig, replicas):
    a, b, c = await replicas.start(await modern_server(rig), 3)
    client = await rig.legacy(url=a.url)
    await at(client, b).request("logging/setLevel", {"level": "error"})
    assert (await at(client, c).call("level")).text == "error"
    assert rig.metric("mcp_gateway_calls_total", mcp_method_name="tools/call") == 1
    replies = [await at(client, gateway).open("tools/call", {"name": "approve"}) for gateway in (a, b, c)]
    assert len({(await reply.next())["id"] for reply in replies}) == 3


async def test_toward_a_legacy_server_all_replicas_use_one_upstream_session(rig, replicas):
    server = await legacy_server(rig)
    gateways = await replicas.start(server, 3)
    client = await rig.legacy(url=gateways[0].url)
    assert [(await at(client, gateway).call("echo")).text for gateway in gateways] == ["echo"] * 3
    assert len(server.got("initialize")) == 1


@servers
async def test_a_cancellation_finds_its_call(rig, replicas, make_server):
    a, b, c = await replicas.start(await make_server(rig), 3)
    client = await rig.legacy(url=a.url)
    reply = await at(client, b).open("tools/call", {"name": "approve"}, request_id=7)
    question = await reply.next()
    assert (await at(client, c).notify("notifications/cancelled", {"requestId": 7})).status == 202
    assert (await reply.end()).messages[1:] == [
        {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": question["id"]}}
    ]


@servers
async def test_a_calls_stream_is_resumed_on_another_replica(rig, replicas, make_server):
    a, b = await replicas.start(await make_server(rig))
    client = await rig.legacy(url=a.url)
    reply = await client.open("tools/call", {"name": "approve"})
    question = await reply.next()
    reply.hang_up()
    await client.answer(question, accept(first="a"))
    resumed = await at(client, b).stream(reply.last_event_id)
    await at(client, b).answer(await resumed.next(), accept(second="b"))
    assert (await resumed.end()).text == "a b"


@servers
@pytest.mark.parametrize("ending", ["drained", "killed"])
async def test_a_session_outlives_its_replica_with_its_subscriptions(rig, replicas, make_server, ending):
    server = await make_server(rig)
    a, b, c = await replicas.start(server, 3)
    client = await rig.legacy(url=a.url)
    stream = await at(client, b).stream()
    await at(client, c).request("resources/subscribe", {"uri": "a://b"})
    await server.publish(UPDATED, {"uri": "a://b"})
    assert (await stream.next())["method"] == UPDATED
    await (a.drain() if ending == "drained" else replicas.cut_off(a))
    await stream.end()
    stream = await at(client, c).stream(stream.last_event_id)
    assert stream.status == 200
    if server.listens:
        assert server.listens[-1].params["notifications"]["resourceSubscriptions"] == ["a://b"]
    else:
        assert list(server.sessions.values())[-1].subscriptions == {"a://b"}
    await server.publish(UPDATED, {"uri": "a://b"})
    assert (await stream.next())["params"] == {"uri": "a://b"}


@servers
async def test_delete_ends_the_session_everywhere(rig, replicas, make_server):
    server = await make_server(rig)
    gateways = a, b, c = await replicas.start(server, 3)
    client = await rig.legacy(url=a.url)
    reply = await at(client, b).open("tools/call", {"name": "approve"})
    assert (await at(client, c).delete()).status == 200
    assert "session ended" in (await reply.end()).error["message"]
    assert [(await at(client, gateway).request("ping")).status for gateway in gateways] == [404] * 3
    await until(lambda: not server.sessions)


async def test_with_the_store_down_a_session_works_where_it_is_open(rig, replicas):
    a, b = await replicas.start(await legacy_server(rig))
    for gateway in (a, b):
        await replicas.cut_off(gateway)
    client = await rig.legacy(url=a.url)
    assert (await client.call("echo")).text == "echo"
    refused = await at(client, b).call("echo")
    assert (refused.status, refused.error["data"]["reason"]) == (200, "store_down")
    for gateway in (a, b):
        await replicas.reconnect(gateway)
    await until(lambda: replicas.keys("session"))
    assert (await at(client, b).call("echo")).text == "echo"


async def test_a_request_that_a_dead_owner_never_took_runs_once_elsewhere(rig, replicas):
    server = await legacy_server(rig)
    a, b = await replicas.start(server, settings={"sessions.state": "none"})
    client = await rig.legacy(url=a.url)
    replicas.wires[a].cut()
    calling = asyncio.create_task(at(client, b).call("echo"))
    await until(lambda: replicas.inbox(a))
    await replicas.cut_off(a)
    assert (await calling).text == "echo"
    await replicas.reconnect(a)
    assert (await client.call("echo")).text == "echo"
    assert server.runs["echo"] == 2


async def test_an_http_sse_clients_posts_reach_its_stream_from_any_replica(rig, replicas):
    a, b = await replicas.start(await modern_server(rig))
    response = await rig.http.get(f"http://{a.address}/sse")
    path = (await response.content.readuntil(b"\n\n")).decode().split("data: ")[1].strip()
    stream, client = Reply(response), LegacyClient(rig.http, f"http://{b.address}{path}")
    greeting = {"protocolVersion": "2025-11-25", "capabilities": client.capabilities}
    assert (await client.request("initialize", greeting)).status == 202
    assert (await stream.next())["result"]["serverInfo"]["name"] == "scripted"
    await client.call("approve")
    await client.answer(await stream.next(), accept(first="a"))
    await client.answer(await stream.next(), accept(second="b"))
    await stream.next()
    assert stream.text == "a b"
    await replicas.cut_off(a)
    assert (await client.call("approve")).status == 404


@servers
async def test_a_sessions_query_is_kept_on_every_replica(rig, replicas, make_server):
    server, queries = await make_server(rig), set()

    async def note(request, message):
        queries.add(request.query_string)

    server.intercept = note
    a, b = await replicas.start(server, 2, {"auth.forward_query": ["read_only"]})
    client = await rig.legacy(url=f"{a.url}?read_only=true")
    assert (await at(client, b).request("tools/list")).status == 404
    client.url = f"{b.url}?read_only=true"
    assert (await client.request("tools/list")).result["tools"]
    assert queries == {"read_only=true"}
