"""Whose a task is where the gateway authenticates, so that the server sees one principal."""

from gateway.core.exchange.call import Call, Caller, Client
from gateway.core.wire.sealing import Sealer
from gateway.proxy.stages.tasks.registry import SealedIds
from tests.behaviour.tasks.servers import WITH_TASKS, legacy_tasks, modern_tasks, poll
from tests.support.scripted_clients import until
from tests.support.scripted_server import MODERN, text
from tests.support.task_clients import BY_KEY, clients

# The server's id "job-1", sealed to "ada" on the route "default" in version 1 of the format, with a key of zeros.
SEALED_V1 = "meg1.3917939a.yNKmZXh9zak5dpI_j2J3cw7hB6GRMyltVUdc1WZC-poifuKTbHiVtghxODQ7oyTzQA0"


async def test_a_servers_ids_cross_unchanged_when_it_knows_its_callers(rig):
    tasks = await modern_tasks(rig)
    client = rig.modern(WITH_TASKS)
    assert (await client.call("job")).result["taskId"] == "job-1"
    stream = await client.open("subscriptions/listen", {"notifications": {"taskIds": ["job-1"]}})
    assert (await stream.next())["params"]["notifications"] == {"taskIds": ["job-1"]}
    tasks.jobs[0].end(text("done"))
    await poll(client, "job-1", "completed")
    assert (len(tasks.server.got("tasks/get")), rig.metric("mcp_gateway_tasks")) == (1, 0)


async def test_a_servers_ids_are_sealed_to_their_caller(rig):
    tasks = await modern_tasks(rig, BY_KEY)
    ada, bob = clients(rig)
    task_id = (await ada.call("job")).result["taskId"]
    assert "job-1" not in task_id
    for method in ("tasks/get", "tasks/update", "tasks/cancel"):
        for client, known in ((bob, task_id), (bob, "job-1"), (ada, "job-1"), (ada, None)):
            assert (await client.request(method, {"taskId": known})).error["code"] == -32602
        assert not tasks.server.got(method)
    assert (await poll(ada, task_id))["taskId"] == task_id
    await ada.request("tasks/cancel", {"taskId": task_id})
    assert tasks.jobs[0].status == "cancelled"


async def test_listen_streams_carry_only_the_callers_sealed_ids(rig):
    tasks = await modern_tasks(rig, BY_KEY)
    ada, bob = clients(rig)
    task_id = (await ada.call("job")).result["taskId"]
    wanted = {"notifications": {"taskIds": [task_id, "job-2"]}}
    assert (await bob.request("subscriptions/listen", wanted)).messages[0]["params"]["notifications"] == {}
    stream = await ada.open("subscriptions/listen", wanted)
    assert (await stream.next())["params"]["notifications"] == {"taskIds": [task_id]}
    [listen] = await until(lambda: tasks.server.listens)
    assert listen.params["notifications"] == {"taskIds": ["job-1"]}
    for own in ("job-2", "job-1"):
        await tasks.server.publish("notifications/tasks", {"taskId": own, "status": "working"})
    assert (await stream.next())["params"]["taskId"] == task_id


async def test_a_held_task_is_not_found_by_another_caller(rig):
    tasks = await legacy_tasks(rig, BY_KEY)
    ada, bob = clients(rig)
    task_id = (await ada.call("required")).result["taskId"]
    for method in ("tasks/get", "tasks/update", "tasks/cancel"):
        assert (await bob.request(method, {"taskId": task_id})).error["data"]["reason"] == "unknown_task"
    listening = await bob.request("subscriptions/listen", {"notifications": {"taskIds": [task_id]}})
    assert listening.messages[0]["params"]["notifications"] == {}
    tasks.jobs[0].end(text("done"))
    await poll(ada, task_id, "completed")


def test_an_id_of_version_1_still_opens():
    call = Call("default", "tasks/get", {}, Caller("ada", verified=True), Client("modern", MODERN, {}))
    assert SealedIds(Sealer([bytes(32)])).open(call, SEALED_V1) == "job-1"
