"""A modern client's retries land on any replica."""

import asyncio
import json

import pytest

from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import form
from tests.support.tools import ROOT
from tests.system.cluster.servers import legacy_server, resumable_server

FIRST, SECOND = {"first": accept(first="a")}, {"second": accept(second="b")}


@pytest.fixture
def replayable(tmp_path):
    (path := tmp_path / "rules.yaml").write_text("version: 1\nrules:\n  - {match: {tool: approve}, replayable: true}\n")
    return {"rules": path}


async def test_each_round_on_another_replica_with_its_progress(rig, replicas):
    server = await legacy_server(rig)
    a, b, c = [rig.modern(url=gateway.url) for gateway in await replicas.start(server, 3)]
    asked = await a.call("approve", meta={"progressToken": "one"})
    again = await b.retry(asked, FIRST, meta={"progressToken": "two"})
    assert again.notified("notifications/progress") == [{"progressToken": "two", "progress": 1}]
    assert (await c.retry(again, SECOND)).text == "a b"
    assert (await b.retry(again, SECOND)).text == "a b"
    assert (await b.retry(again, {"second": accept(second="other")})).error["data"]["reason"] == "spent"
    assert (server.runs["approve"], len(server.answers())) == (1, 2)


async def test_a_relayed_retry_is_bound_to_its_caller_and_brings_its_credentials(rig, replicas):
    server = await legacy_server(rig)
    a, b = await replicas.start(server)
    asked = await rig.modern(headers={"Authorization": "Bearer ann"}, url=a.url).call("approve")
    refused = await rig.modern(headers={"Authorization": "Bearer bob"}, url=b.url).retry(asked, FIRST)
    assert refused.error["data"]["reason"] == "wrong_caller"
    await rig.modern(headers={"Authorization": "Bearer ann"}, url=b.url).retry(asked, FIRST)
    assert [answer.headers["Authorization"] for answer in server.answers()] == ["Bearer ann"]


async def test_hanging_up_on_a_relayed_retry_cancels_upstream(rig, replicas):
    server = await rig.server()

    @server.tool
    async def slow(turn):
        await turn.ask("elicitation/create", form())
        await turn.notify("notifications/progress", {"progressToken": turn.id, "progress": 1})
        await asyncio.Event().wait()

    a, b = [rig.modern(url=gateway.url) for gateway in await replicas.start(server)]
    asked = await a.call("slow", meta={"progressToken": 1})
    more = {"requestState": asked.result["requestState"], "inputResponses": {"answer": accept(answer="y")}}
    (await b.open("tools/call", asked.params | more, meta={"progressToken": 2})).hang_up()
    (cancel,) = await until(lambda: server.got("notifications/cancelled"))
    assert cancel.message["params"]["requestId"] == server.got("tools/call")[0].message["id"]


async def test_a_kept_outcome_outlives_its_replica(rig, replicas):
    server = await legacy_server(rig)
    server.fields = ["first"]
    a, b = await replicas.start(server)
    asked = await rig.modern(url=a.url).call("approve")
    await rig.modern(url=a.url).retry(asked, FIRST)
    await a.drain()
    assert (await rig.modern(url=b.url).retry(asked, FIRST)).text == "a"
    assert (await rig.modern(url=b.url).retry(asked, {"first": {"action": "decline"}})).status == 400
    assert server.runs["approve"] == 1


async def test_a_dead_owners_call_has_an_unknown_outcome_and_is_not_run_again(rig, replicas):
    server = await legacy_server(rig)
    a, b = await replicas.start(server)
    asked = await rig.modern(url=a.url).call("approve")
    await replicas.cut_off(a)
    assert (await rig.modern(url=b.url).retry(asked, FIRST)).error["data"]["reason"] == "outcome_unknown"
    assert (server.runs["approve"], server.answers()) == (1, [])


async def test_a_dead_owners_stream_is_resumed_and_its_return_delivers_nothing(rig, replicas):
    server = await resumable_server(rig)
    a, b, c = await replicas.start(server, 3)
    asked = await rig.modern(url=a.url).call("approve")
    await replicas.cut_off(a)
    malformed = await rig.modern(url=b.url).retry(asked, {"first": {"action": "maybe"}})
    assert malformed.error["data"]["reason"] == "malformed_answer"
    # Two replicas race for the same round.
    again, same = await asyncio.gather(*(rig.modern(url=gateway.url).retry(asked, FIRST) for gateway in (b, c)))
    assert again.result == same.result
    await replicas.reconnect(a)
    late = await rig.modern(url=a.url).retry(asked, {"first": accept(first="late")})
    assert late.error["data"]["reason"] == "spent"
    assert (await rig.modern(url=a.url).retry(again, SECOND)).text == "a b"
    await rig.clock.advance(700)
    await a.close()
    assert [answer.message["result"] for answer in server.answers()] == [*FIRST.values(), *SECOND.values()]
    assert (server.runs["approve"], server.got("notifications/cancelled")) == (1, [])


async def test_a_stream_that_release_0_1_0_left_is_not_resumed(rig, replicas):
    server = await resumable_server(rig)
    a, b = await replicas.start(server, 2)
    asked = await rig.modern(url=a.url).call("approve")
    await replicas.cut_off(a)
    stored = json.loads((ROOT / "tests" / "fixtures" / "store-records-v1.json").read_text())
    (old,) = [record["opened"] for key, record in stored.items() if key.startswith("call:")]
    (key,), records = replicas.keys("call"), b.cluster.records
    await records.write(key, await records.read(key) | {"resume": old["resume"]}, 600)
    assert (await rig.modern(url=b.url).retry(asked, FIRST)).error["data"]["reason"] == "outcome_unknown"
    assert server.answers() == []


async def test_an_owner_that_is_cut_off_neither_answers_nor_cancels(rig, replicas):
    server = await resumable_server(rig)
    (a,) = await replicas.start(server, 1)
    asked = await rig.modern().call("approve")
    await replicas.cut_off(a)
    refused = await rig.modern().retry(asked, FIRST)
    assert (refused.status, refused.error["data"]["reason"]) == (503, "store_down")
    await rig.clock.advance(601)
    await until(lambda: rig.metric("mcp_gateway_upstream_sessions") == 0)
    assert server.answers() == server.got("notifications/cancelled") == []
    assert server.sessions


async def test_expiry_releases_the_server_while_the_call_is_still_ours(rig, replicas):
    server = await resumable_server(rig)
    await replicas.start(server, 1)
    await rig.modern().call("approve")
    await rig.clock.advance(601)
    await until(lambda: server.got("notifications/cancelled"))
    assert [answer.message["result"] for answer in server.answers()] == [{"action": "cancel"}]


async def test_a_replayable_tool_runs_again_with_the_earlier_answers(rig, replicas, replayable):
    server = await legacy_server(rig)
    a, b = await replicas.start(server, settings=replayable)
    client = rig.modern(url=a.url)
    again = await client.retry(await client.call("approve"), FIRST)
    await replicas.cut_off(a)
    assert (await rig.modern(url=b.url).retry(again, SECOND)).text == "a b"
    assert server.runs["approve"] == 2
    assert rig.metric("mcp_gateway_takeovers_total", method="replay") == 1


@pytest.mark.parametrize("fields", [["another", "second"], []])
async def test_a_replay_that_asks_otherwise_gets_no_answer(rig, replicas, replayable, fields):
    server = await legacy_server(rig)
    a, b = await replicas.start(server, settings=replayable)
    asked = await rig.modern(url=a.url).call("approve")
    await replicas.cut_off(a)
    server.fields = fields
    assert "did not ask the same questions" in (await rig.modern(url=b.url).retry(asked, FIRST)).error["message"]
    assert all(answer.message["result"] == {"action": "cancel"} for answer in server.answers())


async def test_a_call_is_taken_over_on_the_candidate_that_asked_after_a_rollback(rig, replicas, tmp_path):
    main, candidate = await legacy_server(rig), await resumable_server(rig)
    (rules := tmp_path / "rules.yaml").write_text("rules: [candidate: true]")
    (owner,) = await replicas.start(main, 1, {"candidate.url": candidate.url, "rules": rules})
    (rolled_back,) = await replicas.start(main, 1, {"candidate.url": candidate.url})
    asked = await rig.modern(url=owner.url).call("approve")
    await replicas.cut_off(owner)
    client = rig.modern(url=rolled_back.url)
    assert (await client.retry(await client.retry(asked, FIRST), SECOND)).text == "a b"
    assert (main.runs, main.answers(), candidate.runs) == ({}, [], {"approve": 1})


async def test_with_the_store_down_the_owner_goes_on_and_the_rest_recovers(rig, replicas):
    server = await legacy_server(rig)
    gateways = await replicas.start(server, settings={"sessions.state": "none"})
    a, b = [rig.modern(url=gateway.url) for gateway in gateways]
    asked = await a.call("approve")
    for gateway in gateways:
        replicas.wires[gateway].cut()
    assert (await b.call("echo")).text == "echo"
    assert (await b.retry(asked, FIRST)).error["data"]["reason"] == "store_down"
    again = await a.retry(asked, FIRST)
    for gateway in gateways:
        await replicas.reconnect(gateway)
    assert (await b.retry(again, SECOND)).text == "a b"


@pytest.mark.parametrize("limit", ["max_parked", "max_parked_per_caller"])
async def test_a_call_counts_as_parked_while_its_round_is_being_saved(rig, replicas, replayable, limit):
    (gateway,) = await replicas.start(await legacy_server(rig), 1, replayable | {f"limits.{limit}": 1})
    saving = replicas.wires[gateway].hold("swap", "call")
    first = asyncio.create_task(rig.modern().call("approve"))
    await saving.reached
    others = await asyncio.gather(*(rig.modern().call("approve") for _ in range(3)))
    saving.release.set_result(None)
    assert (await first).result["resultType"] == "input_required"
    assert rig.metric("mcp_gateway_parked_calls") == 1
    assert [reply.error["data"]["reason"] for reply in others] == ["parked_limit"] * 3


async def test_nothing_in_the_store_is_readable(rig, replicas, replayable):
    server = await legacy_server(rig)
    await replicas.start(server, 1, replayable)
    client = rig.modern(headers={"Authorization": "Bearer secret"})
    await client.retry(await client.call("approve"), {"first": accept(first="secret")})
    await until(lambda: replicas.keys("outcome"))
    records = {key: value for key, (value, _) in replicas.store._values.items() if not key.startswith("replica:")}
    assert sorted(key.partition(":")[0] for key in records) == ["call", "conversation", "key-sample", "outcome"]
    assert all(value.startswith(b"meg1.") and b"secret" not in value for value in records.values())
