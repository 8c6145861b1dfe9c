"""Two legacy peers behind a gateway that authenticates, with a server that has one task store for all sessions."""

import pytest

from tests.behaviour.tasks.servers import LegacyTasks, legacy_tasks, modern_tasks
from tests.support.deployments import redeploy
from tests.support.scripted_server import text
from tests.support.task_clients import BY_KEY, KEYS, clients, start

ABOUT_ONE = ("tasks/get", "tasks/result", "tasks/cancel")


async def connect(rig, name, revision="2025-11-25"):
    return await rig.legacy(revision, headers={"X-API-Key": KEYS[name]})


async def shared_store(rig, settings=None):
    tasks = await legacy_tasks(rig, BY_KEY | (settings or {}))

    async def list_all(_turn):
        return {"tasks": [job.state() for job in tasks.jobs]}

    tasks.server.methods["tasks/list"] = list_all
    return tasks, await connect(rig, "ada"), await connect(rig, "bob")


async def listed(client):
    return [task["taskId"] for task in (await client.request("tasks/list")).result["tasks"]]


@pytest.mark.parametrize(("revision", "code"), [("2025-11-25", -32602), ("2025-06-18", -32601)])
async def test_another_caller_cannot_reach_a_task(rig, revision, code):
    tasks, ada, _ = await shared_store(rig)
    about, bob = {"taskId": await start(ada, "required")}, await connect(rig, "bob", revision)
    tasks.jobs[0].end(text("for ada"))
    for method in ABOUT_ONE:
        assert (await bob.request(method, about)).error["code"] == code
        assert (await bob.request(method, {"taskId": [about["taskId"]]})).error["code"] == code
        await bob.notify(method, about)
        assert not tasks.server.got(method)
    assert await listed(bob) == []
    assert (await ada.request("tasks/result", about)).text == "for ada"


async def test_a_caller_finds_its_own_tasks_from_a_new_session(rig):
    tasks, ada, bob = await shared_store(rig)
    assert (await start(ada, "required"), await start(bob, "required")) == ("job-1", "job-2")
    await ada.delete()
    ada = await connect(rig, "ada")
    assert (await listed(ada), await listed(bob)) == (["job-1"], ["job-2"])
    assert (await ada.request("tasks/cancel", {"taskId": "job-1"})).result["status"] == "cancelled"
    assert tasks.jobs[1].status == "working"


@pytest.mark.parametrize("limit", ["limits.max_tasks", "limits.max_tasks_per_caller"])
@pytest.mark.parametrize("release", ["tasks/result", "tasks/cancel", "its ttl"])
async def test_at_a_limit_the_tool_does_not_run_until_a_task_is_spent(rig, limit, release):
    tasks, ada, _ = await shared_store(rig, {limit: 1})
    about = {"taskId": await start(ada, "required")}
    tasks.jobs[0].end(text("done"))
    assert limit in (await ada.request("tools/call", {"name": "required", "task": {}})).error["message"]
    assert tasks.server.runs == {"required": 1}
    await (rig.clock.advance(61) if release == "its ttl" else ada.request(release, about))
    assert [await start(ada, "required")] == await listed(ada)


async def test_a_second_spelling_of_the_id_does_not_reach_a_legacy_server(rig):
    tasks, ada, bob = await shared_store(rig)
    await bob.request("tasks/get", {"TaskID": await start(ada, "required"), "taskId": await start(bob, "required")})
    assert [item.message["params"] for item in tasks.server.got("tasks/get")] == [{"taskId": "job-2"}]


async def test_nor_a_modern_one(rig):
    tasks = await modern_tasks(rig, BY_KEY)
    ada, bob = clients(rig)
    await ada.call("job")
    own = (await bob.call("job")).result["taskId"]
    await bob.request("tasks/get", {"taskId": own, "TaskID": "job-1"})
    wanted = {"toolsListChanged": True, "TaskIds": ["job-1"]}
    await (await bob.open("subscriptions/listen", {"notifications": wanted, "Notifications": wanted})).next()
    sent = tasks.server.got("tasks/get") + tasks.server.got("subscriptions/listen")
    assert [b"job-1" in item.raw for item in sent] == [False, False]


async def test_a_session_from_before_a_rollback_reaches_no_others_task(rig):
    server = (await modern_tasks(rig, BY_KEY)).server
    bob = await connect(rig, "bob")
    redeploy(server, "2025-11-25")
    LegacyTasks(server)
    about = {"taskId": await start(await connect(rig, "ada"), "required")}
    assert (await bob.request("tasks/get", about)).error["data"]["reason"] == "unknown_task"
    assert not server.got("tasks/get")
