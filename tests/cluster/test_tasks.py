"""Requests about a task land on any replica."""

from tests.cluster.servers import legacy_server, modern_server
from tests.support.deployments import at
from tests.support.scripted_clients import EVERYTHING, accept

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
