"""A request about a held task is logged, counted and bounded like any other."""

import asyncio

import pytest

from tests.behaviour.tasks.servers import WITH_TASKS, legacy_tasks, poll
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import form, text
from tests.support.task_clients import BY_KEY, clients, next_of, started

CALLS = "mcp_gateway_calls_total"
IN_FLIGHT = "mcp_gateway_calls_in_flight"
# Task methods have a reserve of 100 beyond the limit.
ROOM = 2 + 100


async def test_each_request_is_counted_once_and_so_is_each_question(rig):
    tasks, client, task_id = await started(rig)
    about, [job] = {"taskId": task_id}, tasks.jobs
    await client.request("tasks/get", about)
    await client.request("tasks/list")
    job.ask("name", form())
    fetch = await client.open("tasks/result", about)
    await client.answer(await next_of(fetch, "elicitation/create"), accept(answer="Ada"))
    await until(lambda: job.answers)
    job.end(text("done"))
    assert (await fetch.end()).text == "done"
    await client.request("tasks/cancel", about)
    for method in ("tools/call", "tasks/get", "tasks/list", "tasks/result"):
        assert rig.metric(CALLS, mcp_method_name=method, outcome="ok", server_era="modern") == 1, method
    assert rig.metric(CALLS, mcp_method_name="tasks/cancel", outcome="task_ended") == 1
    assert (rig.metric("mcp_gateway_questions_total"), rig.metric(IN_FLIGHT)) == (1, 0)


async def test_a_request_about_anothers_task_is_counted(rig):
    await legacy_tasks(rig, BY_KEY)
    ada, bob = clients(rig)
    for task_id in ((await ada.call("required")).result["taskId"], "job-1"):
        await bob.request("tasks/get", {"taskId": task_id})
    assert rig.metric(CALLS, mcp_method_name="tasks/get", outcome="unknown_task") == 2


async def test_waiting_fetches_are_bounded(rig):
    tasks, client, task_id = await started(rig, {"limits.max_calls_per_caller": 2})
    fetches = [asyncio.ensure_future(client.request("tasks/result", {"taskId": task_id})) for _ in range(ROOM - 1)]
    await until(lambda: rig.metric(IN_FLIGHT) == ROOM)
    assert "max_calls_per_caller" in (await client.request("tasks/result", {"taskId": task_id})).error["message"]
    tasks.jobs[0].end(text("done"))
    assert {reply.text for reply in await asyncio.gather(*fetches)} == {"done"}


@pytest.mark.parametrize("also", [{}, {"resourceSubscriptions": ["docs://guide"]}])
async def test_listen_streams_about_held_tasks_are_bounded(rig, also):
    tasks = await legacy_tasks(rig, {"limits.max_calls_per_caller": 2})
    client = rig.modern(WITH_TASKS)
    tasks.server.capabilities.pop("resources")  # so the server honours nothing of the filter
    task_id = (await client.call("required")).result["taskId"]
    wanted = {"notifications": {"taskIds": [task_id]} | also}
    stream = await client.open("subscriptions/listen", wanted)
    await until(lambda: rig.metric(IN_FLIGHT) == 2)
    assert (await client.request("subscriptions/listen", wanted)).status == 429
    tasks.jobs[0].end(text("done"))
    assert (await stream.end()).notified("notifications/tasks")[-1]["status"] == "completed"
    await poll(client, task_id, "completed")
