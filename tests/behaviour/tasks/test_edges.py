"""Where tasks meet dropped connections, changing tools and large arguments."""

import asyncio
import gc
import tracemalloc

import pytest

from tests.behaviour.tasks.servers import WITH_TASKS, LegacyTasks, legacy_tasks, modern_tasks, poll
from tests.support.deployments import redeploy
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import RpcError, form, text
from tests.support.task_clients import next_of, start, started

MEBIBYTE = 2**20


async def test_a_new_fetch_gets_the_question_that_went_to_a_dropped_one(rig):
    tasks, client, task_id = await started(rig)
    [job], about = tasks.jobs, {"taskId": task_id}
    job.ask("first", form("First?"))
    dropped = await client.open("tasks/result", about)
    await client.answer(await next_of(dropped, "elicitation/create"), accept(answer="a"))
    dropped.hang_up()
    [session] = rig.gateway.routes["default"].endpoint.legacy.sessions.values()
    await until(lambda: job.answers and all(running.stream.reply is None for running in session.calls))
    job.ask("second", form("Second?"))
    await until(lambda: len(session.questions))
    async with asyncio.timeout(10):
        question = await next_of(await client.open("tasks/result", about), "elicitation/create")
    assert question["params"]["message"] == "Second?"
    await client.answer(question, accept(answer="b"))
    await until(lambda: job.answers[1:] == [{"second": accept(answer="b")}])


async def test_a_tool_that_ran_and_passed_on_method_not_found_is_not_run_again(rig):
    tasks, client = await legacy_tasks(rig), rig.modern(WITH_TASKS)
    await client.request("tools/list")
    tasks.support["plain"] = "optional"  # a plain call is still right

    async def fails_halfway(_turn):
        tasks.server.runs["plain"] += 1
        raise RpcError(-32601, "Method not found, said the service behind this tool")

    tasks.server.methods["tools/call"] = fails_halfway
    assert (await client.call("plain")).error["code"] == -32601
    assert tasks.server.runs == {"plain": 1}


async def test_nor_is_it_when_the_list_cannot_be_had(rig):
    tasks, client = await legacy_tasks(rig), rig.modern(WITH_TASKS)

    async def no_list(_turn):
        raise RpcError(-32603, "Try later")

    async def fails_halfway(_turn):
        tasks.server.runs["optional"] += 1
        tasks.server.methods["tools/list"] = no_list
        raise RpcError(-32601, "Method not found, said the service behind this tool")

    tasks.server.methods["tools/call"] = fails_halfway
    assert (await client.call("optional")).error["code"] == -32601
    assert tasks.server.runs == {"optional": 1}


@pytest.mark.parametrize("era", ["legacy", "modern"])
@pytest.mark.parametrize("ending", ["result", "cancel", "lost"])
@pytest.mark.slow
async def test_a_finished_task_does_not_keep_its_arguments(rig, era, ending):
    tasks = await (modern_tasks if era == "legacy" else legacy_tasks)(rig)
    client = await rig.legacy() if era == "legacy" else rig.modern(WITH_TASKS)

    async def run_one(size):
        arguments = {"text": "x" * size}
        if era == "legacy":
            params = {"name": "job", "arguments": arguments, "task": {}}
            task_id = (await client.request("tools/call", params)).result["task"]["taskId"]
        else:
            task_id = (await client.call("required", arguments)).result["taskId"]
        await until(lambda: tasks.jobs)
        if ending == "cancel":
            await client.request("tasks/cancel", {"taskId": task_id})
        else:
            tasks.jobs[0].end(text("done"))
            if ending == "lost":
                tasks.jobs[0].ending, tasks.jobs[0].id = RpcError(-32602, "Task not found"), "gone"
        await poll(client, task_id, {"result": "completed", "cancel": "cancelled", "lost": "failed"}[ending])
        await until(lambda: not rig.metric("mcp_gateway_calls_in_flight"))
        tasks.jobs.clear()
        tasks.server.received.clear()

    await run_one(1)  # whatever is made once
    tracemalloc.start()
    try:
        for _ in range(8):
            await run_one(MEBIBYTE)
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert rig.metric("mcp_gateway_tasks") == 9
    assert kept < 6 * MEBIBYTE


@pytest.mark.parametrize("tool", ["required", "optional"])
async def test_a_task_that_was_handed_out_just_before_a_rollback_gets_the_tools_result(rig, tool):
    tasks, client = await modern_tasks(rig), await rig.legacy()
    await client.request("tools/list")
    redeploy(tasks.server, "2025-11-25")
    older = LegacyTasks(tasks.server)
    task_id = await start(client, tool)
    [job] = await until(lambda: older.jobs)
    job.end(text("done"))
    assert (await client.request("tasks/result", {"taskId": task_id})).text == "done"
    assert tasks.server.runs == {tool: 1}


async def test_under_a_cap_of_one_a_task_is_served_and_its_cancellation_frees_the_server(rig):
    tasks = await legacy_tasks(rig, {"sessions.max_total": 1})
    client = rig.modern(WITH_TASKS, {"Authorization": "Bearer ann"})
    first = (await client.call("required")).result["taskId"]
    tasks.jobs[0].ask("name", form())
    await poll(client, first, "input_required")
    await client.request("tasks/cancel", {"taskId": first})
    await until(lambda: rig.metric("mcp_gateway_upstream_sessions", state="idle"))
    second = (await client.call("required")).result["taskId"]
    tasks.jobs[1].end(text("done"))
    await poll(client, second, "completed")
    await poll(client, first, "cancelled")
    assert (tasks.jobs[0].status, tasks.server.runs) == ("cancelled", {"required": 2})
