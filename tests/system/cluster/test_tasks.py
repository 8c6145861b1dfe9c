"""Requests about a task land on any replica."""

import pytest

from tests.support.deployments import KEY, at
from tests.support.scripted_clients import EVERYTHING, accept
from tests.support.scripted_server import text
from tests.system.cluster.servers import legacy_server, modern_server
from tests.system.cluster.stores import ask

EXTENSION = {"extensions": {"io.modelcontextprotocol/tasks": {}}}


async def poll(client, task_id, status):
    for _ in range(1000):
        if (task := (await client.request("tasks/get", {"taskId": task_id})).result)["status"] == status:
            return task
    raise AssertionError(task)


async def test_a_modern_clients_task_is_answered_elsewhere_and_its_result_outlives_its_replica(rig, replicas, tmp_path):
    (rules := tmp_path / "rules.yaml").write_text("version: 1\nrules: [{match: {tool: approve}, promote_after: 5}]")
    server = await legacy_server(rig)
    server.fields = ["first"]
    a, b = await replicas.start(server, settings={"rules": rules})
    client = rig.modern(EVERYTHING | EXTENSION, {"Authorization": "Bearer ann"}, url=a.url)
    task_id = (await client.call("approve")).result["taskId"]
    (key,) = (await poll(at(client, b), task_id, "input_required"))["inputRequests"]
    await at(client, b).request("tasks/update", {"taskId": task_id, "inputResponses": {key: accept(first="a")}})
    await a.drain()
    assert (await poll(at(client, b), task_id, "completed"))["result"]["content"][0]["text"] == "a"
    other = rig.modern(EXTENSION, {"Authorization": "Bearer bob"}, url=b.url)
    assert "no result for this caller" in (await other.request("tasks/get", {"taskId": task_id})).error["message"]


async def test_a_legacy_clients_task_likewise(rig, replicas):
    server = await modern_server(rig)
    server.capabilities = server.capabilities | EXTENSION
    a, b, c = await replicas.start(server, 3)
    client = await rig.legacy(url=a.url)
    created = await at(client, b).request("tools/call", {"name": "approve", "task": {}})
    about = {"taskId": created.result["task"]["taskId"]}
    fetch = await at(client, c).open("tasks/result", about)
    await at(client, b).answer(await fetch.next(), accept(first="a"))
    await at(client, c).answer(await fetch.next(), accept(second="b"))
    assert (await fetch.end()).text == "a b"
    await a.drain()
    assert (await at(client, b).request("tasks/get", about)).result["status"] == "completed"
    assert (await at(client, c).request("tasks/result", about)).result == fetch.result


async def test_a_new_fetch_gets_the_question_that_went_through_a_replica_that_died(rig, replicas):
    server = await modern_server(rig)
    server.capabilities = server.capabilities | EXTENSION
    a, b = await replicas.start(server)
    client = await rig.legacy(url=a.url)
    created = await client.request("tools/call", {"name": "approve", "task": {}})
    about = {"taskId": created.result["task"]["taskId"]}
    question = await (await at(client, b).open("tasks/result", about)).next()
    await replicas.cut_off(b)
    fetch = await client.open("tasks/result", about)
    assert await fetch.next() == question
    await client.answer(question, accept(first="a"))
    await client.answer(await fetch.next(), accept(second="b"))
    assert (await fetch.end()).text == "a b"


async def fetch_reports(server, client, count):
    """Runs tasks with results of 200 KB, one after another. Returns what names the last."""

    @server.tool
    async def report(turn):
        return text("x" * 200_000)

    for _ in range(count):
        created = await client.request("tools/call", {"name": "report", "task": {}})
        about = {"taskId": created.result["task"]["taskId"]}
        assert len((await client.request("tasks/result", about)).text) == 200_000
    return about


@pytest.mark.parametrize("limit", [{"limits.max_tasks": 3}, {"limits.max_kept_bytes": 700_000}])
async def test_the_task_limits_bound_the_store(rig, replicas, limit):
    server = await modern_server(rig)
    server.capabilities = server.capabilities | EXTENSION
    a, b = await replicas.start(server, settings=limit)
    client = await rig.legacy(url=a.url)
    last = await fetch_reports(server, client, 10)
    await a.drain()
    assert len(replicas.keys("task")) == 3
    assert len((await at(client, b).request("tasks/result", last)).text) == 200_000


async def test_results_leave_a_small_store_room_for_approvals(rig, start_redis):
    redis, server = start_redis("--maxmemory", "10mb"), await modern_server(rig)
    server.capabilities = server.capabilities | EXTENSION
    a, b = [await rig.serve(server, {"state_keys": KEY, "store.url": redis.url, "store.timeout": 30}) for _ in range(2)]
    client = await rig.legacy(url=a.url)
    await fetch_reports(server, client, 60)
    reply = await client.open("tools/call", {"name": "approve"})
    for answer in (accept(first="a"), accept(second="b")):
        assert (await at(client, b).answer(await reply.next(), answer)).status == 202
    assert (await reply.end()).text == "a b"
    assert 0 < len(ask(redis, "KEYS", "*:task:????????????????????????????????")) < 30
    assert "errorstat_OOM" not in ask(redis, "INFO", "errorstats")
