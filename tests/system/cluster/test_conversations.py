"""A conversation's state behind several replicas."""

import asyncio
import json

import pytest

from gateway.proxy.stages.conversations.handles import replica_of_handle
from tests.behaviour.bridging.helpers import ALICE, BOB, YES, refusal, stocked
from tests.behaviour.conversations.helpers import connected, where, with_targets
from tests.behaviour.conversations.live_clients import TypeScriptClient
from tests.behaviour.policy.helpers import rule_file
from tests.support.deployments import KEY, at
from tests.support.peers import node_program
from tests.support.scripted_clients import until
from tests.support.scripted_server import form
from tests.support.tools import ROOT
from tests.system.cluster.servers import resumable_server

KEPT = {"sessions.state": "kept"}
VERSION_1 = json.loads((ROOT / "tests" / "fixtures" / "conversations-v1.json").read_text())


async def test_sequential_thinking_counts_up_behind_two_replicas(rig, start_gateway, start_redis):
    flags = [
        "--store",
        start_redis().url,
        "--session-state",
        "kept",
        "--",
        *node_program("mcp-server-sequential-thinking"),
    ]
    gateways = [start_gateway(*flags, env={"MCP_GATEWAY_STATE_KEYS": KEY}) for _ in range(2)]
    lengths = []
    for number, gateway in enumerate(gateways * 2, 1):
        thought = {"thought": "Hm.", "thoughtNumber": number, "totalThoughts": 4, "nextThoughtNeeded": True}
        reply = await rig.modern(url=gateway.url).call("sequentialthinking", thought)
        lengths.append(json.loads(reply.text)["thoughtHistoryLength"])
    assert lengths == [1, 2, 3, 4]


async def test_a_conversation_stays_with_the_replica_of_its_first_call(rig, replicas):
    a, b = await replicas.start(await stocked(rig), settings=KEPT | {"public_url": "https://mcp.example"})
    first, second = await connected(rig, url=a.url), await connected(rig, url=a.url)
    sessions = [await where(at(client, gateway)) for client in (first, second) for gateway in (b, a, b)]
    assert sessions == [sessions[0]] * 3 + [sessions[3]] * 3
    assert sessions[0] != sessions[3]
    assert (await at(first, a).retry(await at(first, a).call("deploy"), YES)).text == "yes"


@pytest.mark.parametrize("ending", ["dies", "drains"])
async def test_when_its_owner_goes_the_next_call_fails_once(rig, replicas, ending):
    server = await stocked(rig)
    a, b, c = await replicas.start(server, 3, KEPT)
    assert await where(client := rig.modern(url=a.url)) == "s1"
    await (replicas.cut_off(a) if ending == "dies" else a.cluster.begin_drain())
    assert "tools" in (await at(client, c).request("tools/list")).result
    assert refusal(await at(client, b).call("where")) == (200, -32603, "state_lost")
    assert await where(at(client, c)) == await where(at(client, b)) != "s1"
    assert server.runs["where"] == 3


async def test_an_owner_writes_its_conversations_again_to_a_store_that_came_back_empty(rig, replicas):
    a, b = await replicas.start(await stocked(rig), settings=KEPT)
    await where(client := rig.modern(url=a.url))
    replicas.empty()
    await a.cluster.membership.renew()
    await until(lambda: replicas.keys("conversation"))
    assert await where(at(client, b)) == "s1"


async def test_with_the_store_down_a_kept_call_is_refused_and_a_list_is_served(rig, replicas):
    server = await stocked(rig)
    (a,) = await replicas.start(server, 1, KEPT)
    replicas.wires[a].cut()
    assert (await rig.modern(url=a.url).call("where")).status == 503
    assert "tools" in (await rig.modern(url=a.url).request("tools/list")).result
    assert server.runs["where"] == 0


async def test_a_handle_is_found_from_any_replica_until_its_own_is_gone(rig, replicas):
    a, b = await replicas.start(await stocked(rig), settings={"sessions.state": "handles"})
    client = rig.modern(url=a.url)
    handle = (await client.call("open_session")).result["structuredContent"]
    assert [await where(at(client, gateway), **handle) for gateway in (b, a)] == ["s1", "s1"]
    await replicas.cut_off(a)
    assert "Call open_session" in (await at(client, b).call("where", handle)).text


SIGNS = {
    "a key": (ALICE, {}),
    "a header": ({"X-Chat": "one"}, {}),
    "a chat": ({}, {"threadId": "one"}),
    "a cookie": ({}, {}),
}


@pytest.mark.parametrize("sign", SIGNS)
async def test_by_default_a_conversation_has_one_state_and_is_told_when_its_replica_goes(rig, replicas, sign):
    a, b, c = await replicas.start(await stocked(rig), 3, {"sessions.conversation_header": "X-Chat"})
    headers, meta = SIGNS[sign]
    client = await connected(rig, url=a.url) if sign == "a cookie" else rig.modern(headers=headers, url=a.url)
    assert [(await at(client, each).call("where", meta=meta)).text for each in (a, b, c)] == ["s1"] * 3
    await replicas.cut_off(a)
    lost, *others = [(await at(client, each).call("where", meta=meta)).text for each in (b, c, b)]
    assert ("state is gone" in lost, others) == (True, ["s2", "s2"])


async def client_with(rig, sign, gateway):
    """A client, and the `_meta` of its calls."""
    if sign == "a legacy session":
        return await rig.legacy(url=gateway.url), {}
    headers, meta = SIGNS[sign]
    client = await connected(rig, url=gateway.url) if sign == "a cookie" else rig.modern({}, headers, url=gateway.url)
    return client, meta


async def told_of_loss(client, tool, meta):
    """Sends the call again if it is refused, as the refusal says."""
    params = {"name": tool, "arguments": {"target": "sandbox"}, "_meta": meta}
    is_told = "state is gone" in (await client.request("tools/call", params)).text
    if is_told:
        assert not (await client.request("tools/call", params)).result.get("isError")
    return is_told


@pytest.mark.parametrize("sign", [*SIGNS, "a legacy session"])
async def test_a_rolling_restart_tells_only_a_conversation_that_may_hold_state(rig, replicas, sign):
    gateways = await replicas.start(await with_targets(rig), 5, {"sessions.conversation_header": "X-Chat"})
    client, meta = await client_with(rig, sign, gateways[0])
    told = []
    for leaving, staying, tool in zip(gateways, gateways[1:], ["read", "use", "read", "read"], strict=False):
        await leaving.drain()
        told.append(await told_of_loss(at(client, staying), tool, meta))
    assert told == [False, False, True, False]


@pytest.mark.parametrize("sign", ["a chat", "a cookie", "a legacy session"])
async def test_a_loss_that_was_not_yet_told_outlasts_the_next_drain(rig, replicas, sign):
    a, b, c = await replicas.start(await with_targets(rig), 3)
    client, meta = await client_with(rig, sign, a)
    await told_of_loss(client, "use", meta)
    await a.drain()
    await at(client, b).request("tools/list")
    await b.drain()
    assert await told_of_loss(at(client, c), "write", meta)


async def test_a_draining_replica_runs_no_write_that_the_next_would_not_know_of(rig, replicas):
    a, b = await replicas.start(server := await with_targets(rig))
    reader, newcomer = rig.modern(headers=ALICE, url=a.url), rig.modern(headers=BOB, url=a.url)
    await reader.call("read")
    await a.cluster.begin_drain()
    assert refusal(await reader.call("use", {"target": "sandbox"}))[::2] == (503, "shutting_down")
    await newcomer.call("use", {"target": "sandbox"})
    assert [await told_of_loss(at(client, b), "write", {}) for client in (reader, newcomer)] == [False, True]
    assert server.runs["use"] == 1


@pytest.mark.parametrize(("idle", "is_refused"), [(0, True), (1800, False)])
async def test_a_script_that_connected_before_a_drain_still_counts(rig, replicas, idle, is_refused):
    a, b = await replicas.start(await with_targets(rig))
    await rig.modern(headers=ALICE, url=a.url).request("server/discover")
    await a.drain()
    await rig.clock.advance(idle)
    await (second := rig.modern(headers=ALICE, url=b.url)).request("server/discover")
    assert ("Several clients" in (await second.call("write")).text) == is_refused


async def test_with_the_store_down_a_replica_refuses_a_conversation_that_it_knows_to_have_moved(rig, replicas):
    a, b = await replicas.start(server := await with_targets(rig))
    await (client := rig.modern(headers=ALICE, url=a.url)).call("use", {"target": "stale"})
    await replicas.cut_off(a)
    await told_of_loss(at(client, b), "use", {})
    await replicas.reconnect(a)
    await client.call("write")
    replicas.wires[a].cut()
    assert ((await client.call("write")).status, server.written) == (503, ["sandbox"])


async def test_a_replica_that_was_cut_off_does_not_say_that_its_conversations_hold_no_state(rig, replicas):
    a, b, c = await replicas.start(await with_targets(rig), 3)
    await told_of_loss(client := await rig.legacy(url=a.url), "read", {})
    await replicas.cut_off(a)
    await told_of_loss(at(client, b), "use", {})
    await replicas.reconnect(a)
    await until(lambda: f"replica:{a.shared.replica}" in replicas.keys("replica"))
    await a.cluster.begin_drain()
    await replicas.cut_off(b)
    await client.request("ping")
    assert await told_of_loss(at(client, c), "write", {})


async def test_a_client_that_skips_discovery_finds_its_first_session_from_another_replica(rig, replicas):
    a, b = await replicas.start(await stocked(rig), settings={"public_url": "https://mcp.example"})
    first = await rig.modern(url=a.url).call("where")
    cookie = first.headers["Set-Cookie"].partition(";")[0]
    assert await where(rig.modern(headers={"Cookie": cookie}, url=b.url)) == first.text


async def test_a_replica_that_gets_a_conversation_back_after_a_partition_drops_its_stale_session(rig, replicas):
    server = await with_targets(rig)
    a, b = await replicas.start(server)
    await (client := rig.modern(url=a.url)).call("use", {"target": "stale"})
    await replicas.cut_off(a)
    assert (await at(client, b).call("use", {"target": "newer"})).result["isError"]
    await at(client, b).call("use", {"target": "newer"})
    await replicas.reconnect(a)
    await until(lambda: f"replica:{a.shared.replica}" in replicas.keys("replica"))
    await replicas.cut_off(b)
    assert (await client.call("write")).result["isError"]
    await client.call("write")
    assert server.written == ["default"]


async def test_with_the_store_down_a_replica_serves_only_the_conversations_that_it_holds(rig, replicas):
    a, b = await replicas.start(await stocked(rig))
    here, elsewhere = rig.modern(headers=ALICE, url=a.url), rig.modern(headers=BOB, url=b.url)
    assert [await where(here), await where(elsewhere)] == ["s1", "s2"]
    replicas.wires[a].cut()
    assert [await where(here), await where(await connected(rig, url=a.url))] == ["s1", "s3"]
    assert (await at(elsewhere, a).call("where")).status == 503


@pytest.mark.slow
async def test_two_replicas_have_one_state_and_one_count_of_typescript_clients(rig, start_gateway, start_redis):
    server = await with_targets(rig)
    flags, env = ["--store", start_redis().url, "--upstream", server.url], {"MCP_GATEWAY_STATE_KEYS": KEY}
    first, second = [await asyncio.to_thread(start_gateway, *flags, env=env) for _ in range(2)]
    await (await TypeScriptClient.connect(rig, first.url, ALICE)).call("use", target="sandbox")
    await rig.modern({}, ALICE, url=second.url).call("write")  # its next call, as a load balancer would send it
    assert (await (await TypeScriptClient.connect(rig, second.url, ALICE)).call("write"))["isError"]
    assert server.written == ["sandbox"]


async def test_a_legacy_client_whose_session_moves_is_told_that_its_state_is_lost(rig, replicas):
    a, b = await replicas.start(await stocked(rig))
    await where(client := await rig.legacy(url=a.url))
    await replicas.cut_off(a)
    assert [await where(at(client, b)), await where(at(client, b))] == ["lost", "s2"]


async def test_a_cookie_of_version_1_still_leads_to_its_record(rig, replicas):
    await replicas.store.put(VERSION_1["key"], VERSION_1["record"].encode(), 60)
    (a,) = await replicas.start(await stocked(rig), 1, KEPT)
    client = rig.modern(headers={"Cookie": VERSION_1["cookie"]}, url=a.url)
    assert refusal(await client.call("where")) == (200, -32603, "state_lost")
    assert replicas.keys("conversation") == [VERSION_1["key"]]


@pytest.mark.parametrize("has_note", [True, False])
async def test_a_drain_note_of_version_1_still_spares_its_conversations(rig, replicas, has_note):
    stored = json.loads((ROOT / "tests" / "fixtures" / "drain-note-v1.json").read_text())
    (a,) = await replicas.start(await with_targets(rig), 1)
    if has_note:
        await a.cluster.records.write(stored["key"], stored["note"], 60)
    assert await told_of_loss(rig.modern(headers={"Cookie": stored["cookie"]}), "write", {}) != has_note


async def test_a_carried_question_keeps_its_candidates_rules_over_a_takeover(rig, replicas, tmp_path):
    server = await resumable_server(rig)

    @server.tool
    async def guarded(turn):
        await asyncio.Event().wait()

    @server.tool
    async def carrier(turn):
        await server.emit({"method": "notifications/message", "params": {"level": "info", "data": "It has an id."}})
        return await server.follow(turn.request, 0)

    rules = rule_file(tmp_path, "{match: {tool: guarded}, decline: if_unsupported}")
    a, b = await replicas.start(server, 2, {"rules": rules, "sessions.turn_wait": 0})
    rig.stack.callback(asyncio.create_task(rig.modern(url=a.url).call("guarded")).cancel)
    await until(lambda: server.runs["guarded"])
    carrying = asyncio.create_task(rig.modern(url=a.url).call("carrier"))
    await until(lambda: server.runs["carrier"])
    rig.stack.callback(asyncio.create_task(server.sessions["s1"].ask("elicitation/create", form())).cancel)
    await until(lambda: server.sessions["s1"].answers)
    await server.sessions["s1"].ask("ping")  # the gateway has now read the question
    await rig.clock.advance(1)
    asked = await carrying
    await replicas.cut_off(a)
    (key,), records = replicas.keys("call"), b.cluster.records
    record = await records.read(key)
    (stored,) = record["resume"]["question_rules"]
    assert stored[1] == "if_unsupported"
    stored[1] = "always"  # a rule whose effect shows at once on the replica that takes over
    await records.write(key, record, 600)
    rig.stack.callback(asyncio.create_task(rig.modern(url=b.url).retry(asked, YES)).cancel)
    (answer,) = await until(lambda: server.answers()[1:])  # the first is the ping's
    assert answer.message["result"] == {"action": "decline"}


def test_a_handle_of_version_1_still_names_its_replica():
    assert replica_of_handle(VERSION_1["handle"]) == VERSION_1["handle_replica"]


async def test_a_legacy_client_is_told_when_its_session_returns_to_a_replica_that_still_had_it_open(rig, replicas):
    a, b = await replicas.start(await stocked(rig))
    client = await rig.legacy(url=a.url)
    await (await client.open("tools/call", {"name": "deploy"})).next()  # its open question keeps the session open
    await replicas.cut_off(a)
    await where(at(client, b))
    await replicas.reconnect(a)
    await until(lambda: f"replica:{a.shared.replica}" in replicas.keys("replica"))
    assert "_meta" not in (await client.call("where")).result
    await replicas.cut_off(b)
    assert await where(client) == "lost"
    assert await where(client) != "s1"
