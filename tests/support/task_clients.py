"""What clients do in the tests of tasks."""

from tests.behaviour.tasks.servers import WITH_TASKS, modern_tasks, polled_again

KEYS = {"ada": "a" * 32, "bob": "b" * 32}
BY_KEY = {"auth.mode": "keys", "auth.keys": KEYS}


def clients(rig):
    return [rig.modern(WITH_TASKS, {"X-API-Key": key}) for key in KEYS.values()]


async def start(client, tool="job", **task):
    created = (await client.request("tools/call", {"name": tool, "task": task})).result
    assert created["task"]["status"] == "working"
    return created["task"]["taskId"]


async def started(rig, settings=None, **task):
    tasks = await modern_tasks(rig, settings)
    client = await rig.legacy()
    task_id = await start(client, **task)
    await polled_again(tasks.server, 1)
    return tasks, client, task_id


async def next_of(reply, method):
    while (message := await reply.next()).get("method") != method:
        pass
    return message
