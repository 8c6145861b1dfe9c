"""A legacy client's session meets races, a failing store, a new state key and the limits."""

import asyncio
import base64

import pytest

from tests.support.deployments import KEY, at
from tests.support.scripted_clients import LegacyClient, accept, until
from tests.support.scripted_server import text
from tests.system.cluster.servers import legacy_server, modern_server

NEW_KEY = base64.b64encode(b"n" * 32).decode()


@pytest.mark.parametrize("held_on", ["owner", "relaying replica"])
async def test_a_cancellation_that_overtakes_its_request_still_stops_it(rig, replicas, held_on):
    server = await legacy_server(rig)
    a, b = await replicas.start(server)
    client = at(await rig.legacy(url=a.url), b)
    lookup = replicas.wires[a if held_on == "owner" else b].hold("get", "session")
    opening = asyncio.create_task(client.open("tools/call", {"name": "approve"}, request_id=7))
    await lookup.reached
    await client.notify("notifications/cancelled", {"requestId": 7})
    lookup.release.set_result(None)
    assert await (await opening).next() is None
    assert not server.runs


async def test_a_cancellation_counts_though_its_client_does_not_wait(rig, replicas):
    a, b = await replicas.start(await legacy_server(rig))
    client = await rig.legacy(url=a.url)
    reply = await client.open("tools/call", {"name": "approve"}, request_id=7)
    await reply.next()
    lookup = replicas.wires[b].hold("get", "session")
    leaving = asyncio.create_task(at(client, b).notify("notifications/cancelled", {"requestId": 7}))
    await lookup.reached
    leaving.cancel()
    await until(lambda: not b._servers[0].posts_under_way)
    lookup.release.set_result(None)
    assert (await reply.next())["method"] == "notifications/cancelled"


async def test_a_request_that_was_given_up_does_not_run_when_the_store_returns(rig, replicas):
    server = await legacy_server(rig)
    a, b = await replicas.start(server)
    client = at(await rig.legacy(url=a.url), b)
    replicas.wires[a].cut()
    calling = asyncio.create_task(client.call("approve"))
    await until(lambda: replicas.inbox(a))
    replicas.wires[b].cut()
    assert (await calling).error["data"]["reason"] == "outcome_unknown"
    for gateway in (a, b):
        await replicas.reconnect(gateway)
    assert (await client.call("echo")).text == "echo"
    assert server.runs == {"echo": 1}


async def test_a_request_that_is_still_awaited_runs_once_when_its_owner_returns(rig, replicas):
    server = await legacy_server(rig)
    a, b = await replicas.start(server)
    client = at(await rig.legacy(url=a.url), b)
    replicas.wires[a].cut()
    calling = asyncio.create_task(client.call("echo"))
    await until(lambda: replicas.inbox(a))
    await replicas.reconnect(a)
    assert ((await calling).text, server.runs) == ("echo", {"echo": 1})


async def test_a_stream_that_its_replica_has_forgotten_is_refused_as_such(rig, replicas):
    a, b = await replicas.start(await modern_server(rig))
    client = await rig.legacy(url=a.url)
    refused = await (await client.stream(f"{b.shared.replica}.9.2-1")).end()
    assert "Last-Event-ID" in refused.error["message"]


async def test_a_session_opened_during_a_short_outage_is_saved_afterwards(rig, replicas):
    a, b = await replicas.start(await legacy_server(rig))
    replicas.wires[a].cut()
    client = await rig.legacy(url=a.url)
    await replicas.reconnect(a)
    await until(lambda: replicas.keys("session"))
    assert (await at(client, b).call("echo")).text == "echo"


async def test_an_empty_store_is_refilled_by_any_replica_that_serves_the_session(rig, replicas):
    a, b = await replicas.start(await modern_server(rig))
    client = at(await rig.legacy(url=a.url), b)
    await a.drain()
    reply = await client.open("tools/call", {"name": "approve"})
    await client.answer(await reply.next(), accept(first="a"))
    replicas.empty()
    assert (await client.request("ping")).status == 200
    await client.answer(await reply.next(), accept(second="b"))
    assert (await reply.end()).text == "a b"


async def test_with_the_store_down_a_get_stream_ends_so_that_its_client_keeps_trying(rig, replicas):
    a, b = await replicas.start(await legacy_server(rig))
    client = await rig.legacy(url=a.url)
    replicas.wires[b].cut()
    stream = await (await at(client, b).stream()).end()
    assert (stream.status, stream.messages) == (200, [])


async def test_a_session_that_comes_back_to_a_former_owner_has_its_latest_subscriptions(rig, replicas):
    server = await legacy_server(rig)
    a, b = await replicas.start(server, settings={"sessions.state": "none"})
    client = await rig.legacy(url=a.url)
    await replicas.cut_off(a)
    await at(client, b).request("resources/subscribe", {"uri": "a://b"})
    await replicas.cut_off(b)
    await replicas.reconnect(a)
    await client.call("echo")
    used = server.got("tools/call")[0].headers["Mcp-Session-Id"]
    assert server.sessions[used].subscriptions == {"a://b"}


async def test_a_session_in_use_survives_a_new_key_and_an_unused_one_gets_404(rig, replicas):
    server = await modern_server(rig)
    (old,) = await replicas.start(server, 1)
    used, unused = await rig.legacy(url=old.url), await rig.legacy(url=old.url)
    await used.request("ping")
    await old.drain()
    (both,) = await replicas.start(server, 1, {"state_keys": f"{NEW_KEY},{KEY}"})
    assert (await at(used, both).request("ping")).result == {}
    await both.drain()
    (new,) = await replicas.start(server, 1, {"state_keys": NEW_KEY})
    assert (await at(used, new).request("ping")).result == {}
    assert (await at(unused, new).request("ping")).status == 404


async def test_a_session_that_gave_way_at_a_limit_does_not_live_on_in_the_store(rig, replicas):
    a, b = await replicas.start(await modern_server(rig), settings={"limits.max_client_sessions": 1})
    first = await rig.legacy(url=a.url)
    await rig.legacy(url=a.url)
    assert (await at(first, b).request("ping")).status == 404


@pytest.mark.parametrize(("session_id", "lookups"), [("made-up", 0), ("x" * 32, 1)])
async def test_an_unknown_session_costs_one_lookup_at_most(rig, replicas, session_id, lookups):
    (a,) = await replicas.start(await modern_server(rig), 1)
    replicas.wires[a].operations.clear()
    client = LegacyClient(rig.http, a.url, headers={"Mcp-Session-Id": session_id})
    answers = [{"jsonrpc": "2.0", "id": f"nobody{n}.1.1", "result": {}} for n in range(100)]
    assert (await client.post(answers)).status == 404
    assert sum(operation[0] == "get" for operation in replicas.wires[a].operations) == lookups


@pytest.mark.parametrize(("revision", "status"), [("2025-03-26", 202), ("2025-11-25", 400)])
async def test_a_batchs_answer_crosses_replicas_unless_the_batch_is_refused(rig, replicas, revision, status):
    server = await modern_server(rig)

    @server.tool
    async def where(turn):
        if answers := turn.params.get("inputResponses"):
            return text(answers["roots"]["roots"][0]["uri"])
        return {"resultType": "input_required", "inputRequests": {"roots": {"method": "roots/list"}}}

    a, b = await replicas.start(server)
    client = await rig.legacy(revision, {"roots": {}}, url=a.url)
    reply = await at(client, b).open("tools/call", {"name": "where"})
    question = await reply.next()
    batch = [{"jsonrpc": "2.0", "id": question["id"], "result": {"roots": [{"uri": "file:///batch"}]}}]
    assert (await client.post(batch)).status == status
    await client.answer(question, {"roots": [{"uri": "file:///alone"}]})
    assert (await reply.end()).text == ("file:///batch" if status == 202 else "file:///alone")


async def test_a_lookup_from_before_a_takeover_does_not_undo_it(rig, replicas):
    server = await legacy_server(rig)
    a, b = await replicas.start(server, settings={"sessions.state": "none"})
    client = at(await rig.legacy(url=a.url), b)
    await replicas.cut_off(a)
    lookup = replicas.wires[b].hold("get", "session")
    slow = asyncio.create_task(client.call("echo"))
    await lookup.reached
    stream = await client.stream()
    lookup.release.set_result(None)
    assert (await slow).text == "echo"
    await server.publish("notifications/tools/list_changed")
    assert (await stream.next())["method"] == "notifications/tools/list_changed"
    assert len(server.got("initialize")) == 2


async def test_a_relay_changes_no_digit_and_no_character(rig, replicas):
    server = await legacy_server(rig)
    a, b = await replicas.start(server)
    odd = b'"arguments":{"n":123456789012345678901234567890,"f":0.10000000000000000000001,"s":"\\ud800"}'
    body = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo",%s}}' % odd
    assert (await (await at(await rig.legacy(url=a.url), b).post(body)).end()).text == "echo"
    assert odd in server.got("tools/call")[0].raw


@pytest.mark.parametrize("comes_back", [True, False])
async def test_an_answer_for_a_replica_that_seems_dead_is_delivered_or_refused(rig, replicas, comes_back):
    server = await legacy_server(rig)
    server.fields = ["first"]
    a, b = await replicas.start(server, settings={"store.lease": 6 if comes_back else 0.3})
    client = await rig.legacy(url=a.url)
    question = await (reply := await client.open("tools/call", {"name": "approve"})).next()
    await replicas.cut_off(a)
    answering = asyncio.create_task(at(client, b).answer(question, accept(first="a")))
    if comes_back:
        await until(lambda: replicas.wires[b].operations.count(("get", f"replica:{a.shared.replica}")) > 1)
        await replicas.reconnect(a)
        assert ((await answering).status, (await reply.end()).text) == (202, "a")
    else:
        assert ((await answering).status, server.answers()) == (502, [])
