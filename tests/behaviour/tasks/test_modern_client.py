"""A modern client, and a legacy server that runs tools as tasks."""

import asyncio

import pytest
from aiohttp import web

from tests.behaviour.tasks.servers import EXTENSION, RELATED, WITH_TASKS, legacy_tasks, poll, polled_again
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import RpcError, form, text

DAY = 86_400


async def started(rig, settings=None, tool="required", headers=None):
    tasks = await legacy_tasks(rig, settings)
    client = rig.modern(WITH_TASKS, headers)
    created = (await client.call(tool)).result
    assert (created["resultType"], created["status"]) == ("task", "working")
    return tasks, client, created["taskId"]


async def update(client, task_id, answers):
    return await client.request("tasks/update", {"taskId": task_id, "inputResponses": answers})


async def test_the_extension_is_offered_only_for_a_server_with_tasks(rig):
    await legacy_tasks(rig)
    capabilities = (await rig.modern().request("server/discover")).result["capabilities"]
    assert capabilities["extensions"] == {EXTENSION: {}}
    assert "tasks" not in capabilities
    await rig.serve(await rig.server())
    assert "extensions" not in (await rig.modern(WITH_TASKS).request("server/discover")).result["capabilities"]


@pytest.mark.parametrize("tool", ["required", "optional"])
async def test_a_task_with_a_question(rig, tool):
    tasks, client, task_id = await started(rig, tool=tool)
    [job] = tasks.jobs
    job.message = "Reading"
    assert (await poll(client, task_id, "working", statusMessage="Reading"))["ttlMs"] == DAY * 1000

    job.ask("q", form())
    [(key, request)] = (await poll(client, task_id, "input_required"))["inputRequests"].items()
    assert request == {"method": "elicitation/create", "params": form()}
    assert (await update(client, task_id, {key: accept(answer=3)})).error["data"]["reason"] == "malformed_answer"
    for answer in ("yes", "no"):
        assert (await update(client, task_id, {key: accept(answer=answer), "other": 1})).result[
            "resultType"
        ] == "complete"

    await until(lambda: job.answers)
    job.ask("q", form())
    [second_key] = (await poll(client, task_id, "input_required"))["inputRequests"]
    assert second_key != key
    await update(client, task_id, {second_key: {"action": "decline"}})
    job.end(text("done"))
    assert (await poll(client, task_id, "completed"))["result"] == text("done", resultType="complete")
    related = {"_meta": {RELATED: {"taskId": job.id}}}
    assert job.answers == [accept(answer="yes") | related, {"action": "decline"} | related]
    assert tasks.server.runs == {tool: 1}
    assert (await client.call("plain")).text == "plainly"
    assert len(tasks.server.got("initialize")) == 1  # the session was fit to be used again


async def test_a_tool_error_completes_and_a_protocol_error_fails(rig):
    tasks, client, first = await started(rig)
    second = (await client.call("required")).result["taskId"]
    tasks.jobs[0].end(text("no", isError=True), "failed")
    tasks.jobs[1].end(RpcError(-32000, "Broken", {"detail": 1}))
    assert (await poll(client, first, "completed"))["result"]["isError"] is True
    failed = await poll(client, second, "failed")
    assert failed["error"] == {"code": -32000, "message": "Broken", "data": {"detail": 1}}
    assert "result" not in failed


async def test_cancelling_reaches_the_server_and_keeps_the_session(rig):
    tasks, client, task_id = await started(rig)
    for _ in range(2):
        assert (await client.request("tasks/cancel", {"taskId": task_id})).result["resultType"] == "complete"
    assert (await poll(client, task_id))["status"] == "cancelled"
    await until(
        lambda: tasks.jobs[0].status == "cancelled" and rig.metric("mcp_gateway_upstream_sessions", state="idle")
    )


async def test_a_task_that_the_server_cancels(rig):
    tasks, client, task_id = await started(rig)
    tasks.jobs[0].end(RpcError(-32603, "Cancelled"), "cancelled")
    assert "error" not in await poll(client, task_id, "cancelled")


async def test_a_question_waits_for_the_tasks_life_and_expiry_is_never_consent(rig):
    tasks, client, task_id = await started(rig)
    tasks.jobs[0].ask("q", form())
    [key] = (await poll(client, task_id, "input_required"))["inputRequests"]
    await rig.clock.advance(DAY - 1)
    assert (await poll(client, task_id))["status"] == "input_required"
    await rig.clock.advance(1)
    assert (await poll(client, task_id, "failed"))["error"]["data"]["reason"] == "expired"
    await update(client, task_id, {key: accept(answer="late")})
    await until(lambda: rig.metric("mcp_gateway_upstream_sessions", state="idle"))
    assert [answer.message["result"] for answer in tasks.server.answers()] == [{"action": "cancel"}]
    assert tasks.jobs[0].status == "cancelled"
    await rig.clock.advance(60)
    assert (await client.request("tasks/get", {"taskId": task_id})).error["code"] == -32602
    assert rig.metric("mcp_gateway_tasks") == 0


async def test_without_the_extension_a_required_task_is_hidden(rig):
    tasks = await legacy_tasks(rig)
    client = rig.modern()
    assert (await client.call("optional")).text == "plainly"
    calling = asyncio.ensure_future(client.call("required"))
    [job] = await until(lambda: tasks.jobs)
    job.ask("q", form())
    asked = await calling
    assert asked.result["inputRequests"]["answer"]["params"] == form()
    retrying = asyncio.ensure_future(client.retry(asked, {"answer": accept(answer="yes")}))
    await until(lambda: job.answers)
    for _ in range(2):  # longer than timeouts.silence in all
        await polled_again(tasks.server)
        await rig.clock.advance(1000)
    job.end(text("done"))
    result = (await retrying).result
    assert (result["content"], RELATED in result["_meta"]) == (text("done")["content"], False)


async def test_a_hang_up_cancels_a_hidden_task(rig):
    tasks = await legacy_tasks(rig)
    calling = asyncio.ensure_future(rig.modern().call("required"))
    await polled_again(tasks.server)
    calling.cancel()
    await until(lambda: tasks.jobs[0].status == "cancelled")


async def test_an_older_legacy_client_gets_the_result_of_a_required_task(rig):
    tasks = await legacy_tasks(rig)
    calling = asyncio.ensure_future((await rig.legacy("2025-06-18")).call("required"))
    (await until(lambda: tasks.jobs))[0].end(text("done"))
    assert (await calling).result == text("done")


async def test_a_server_that_asks_first_and_does_not_block(rig):
    tasks = await legacy_tasks(rig)
    answers = []

    async def call(turn):
        job = tasks.start()
        await turn.notify("notifications/tasks/status", job.state())
        answers.append(await turn.ask("elicitation/create", form() | {"_meta": {RELATED: {"taskId": job.id}}}))
        return {"task": job.state() | {"pollInterval": 10}}

    async def result(turn):
        if tasks.find(turn).ending is None:
            raise RpcError(-32603, "No result stored")
        return await tasks.result(turn)

    tasks.server.methods |= {"tools/call": call, "tasks/result": result}
    client = rig.modern(WITH_TASKS)
    task_id = (await client.call("required")).result["taskId"]
    [key] = (await poll(client, task_id, "input_required"))["inputRequests"]
    await update(client, task_id, {key: accept(answer="yes")})
    await until(lambda: len(tasks.server.got("tasks/result")) > 1)
    tasks.jobs[0].end(text("done"))
    assert (await poll(client, task_id, "completed"))["result"]["content"] == text("done")["content"]
    assert len(answers) == 1


async def test_dropped_streams_and_failed_polls_do_not_end_a_task(rig):
    tasks = await legacy_tasks(rig)
    failing = {"tasks/result": 1, "tasks/get": 2}

    async def intercept(_request, message):
        if failing.get(message.get("method")):
            failing[message["method"]] -= 1
            return web.Response(status=502)
        return None

    tasks.server.intercept = intercept
    client = rig.modern(WITH_TASKS)
    task_id = (await client.call("required")).result["taskId"]
    await polled_again(tasks.server, 4)
    tasks.jobs[0].end(text("done"))
    await poll(client, task_id, "completed")
    assert tasks.server.runs == {"required": 1}


@pytest.mark.parametrize("lost", ["jobs", "sessions"])
async def test_a_lost_task_has_an_unknown_outcome_and_is_not_run_again(rig, lost):
    tasks, client, task_id = await started(rig)
    (tasks.jobs if lost == "jobs" else tasks.server.sessions).clear()
    assert (await poll(client, task_id, "failed"))["error"]["data"]["reason"] == "outcome_unknown"
    assert tasks.server.runs == {"required": 1}


async def test_a_tool_that_has_come_to_require_tasks(rig):
    tasks = await legacy_tasks(rig)
    client = rig.modern(WITH_TASKS)
    assert (await client.call("plain")).text == "plainly"
    tasks.support["plain"] = "required"
    assert (await client.call("plain")).result["resultType"] == "task"
    assert tasks.server.runs == {"plain": 2}


async def test_a_new_tool_is_looked_up_before_it_is_called(rig):
    tasks = await legacy_tasks(rig)
    client = rig.modern(WITH_TASKS)
    await client.request("tools/list")
    assert (await client.call("plain")).text == "plainly"
    tasks.support["new"] = "required"
    assert (await client.call("new")).result["resultType"] == "task"
    assert (len(tasks.server.got("tools/list")), len(tasks.server.got("tools/call"))) == (2, 2)


async def test_requests_need_the_extension_and_a_known_id(rig):
    _, client, task_id = await started(rig)
    for method in ("tasks/get", "tasks/update", "tasks/cancel"):
        for known in (task_id, "job-1"):
            refused = await rig.modern().request(method, {"taskId": known})
            assert refused.error["data"]["requiredCapabilities"] == {"extensions": {EXTENSION: {}}}
        assert (await client.request(method, {"taskId": "job-1"})).error["code"] == -32602
    listening = await rig.modern().request("subscriptions/listen", {"notifications": {"taskIds": [task_id]}})
    assert listening.error["code"] == -32021
    assert (await poll(client, task_id))["status"] == "working"


async def test_a_task_belongs_to_its_credentials_while_the_server_accepts_them(rig):
    tasks, client, task_id = await started(rig, headers={"Authorization": "Bearer one"})
    tasks.jobs[0].end(text("secret"))
    await poll(client, task_id, "completed")
    for other in (rig.modern(WITH_TASKS, {"Authorization": "Bearer two"}), rig.modern(WITH_TASKS)):
        assert "refreshed token" in (await other.request("tasks/get", {"taskId": task_id})).error["message"]

    async def revoked(_request, _message):
        return web.Response(status=401, headers={"WWW-Authenticate": "Bearer"})

    tasks.server.intercept = revoked
    refused = await client.request("tasks/get", {"taskId": task_id})
    assert (refused.status, b"secret" in refused.raw) == (401, False)


@pytest.mark.parametrize("also", [{}, {"toolsListChanged": True}])
async def test_status_notifications(rig, also):
    tasks, client, task_id = await started(rig)
    stream = await client.open("subscriptions/listen", {"notifications": also | {"taskIds": [task_id, "job-1"]}})
    assert (await stream.next())["params"]["notifications"] == also | {"taskIds": [task_id]}
    assert (await stream.next())["params"]["status"] == "working"
    tasks.jobs[0].end(text("done"))
    last = await stream.next()
    assert (last["method"], last["params"]["result"]["content"]) == ("notifications/tasks", text("done")["content"])
    if also:
        await tasks.server.publish("notifications/tools/list_changed")
        assert (await stream.next())["method"] == "notifications/tools/list_changed"
    else:
        assert (await stream.end()).result["resultType"] == "complete"


@pytest.mark.parametrize("limit", ["limits.max_tasks", "limits.max_tasks_per_caller"])
async def test_at_a_limit_the_call_stays_plain_until_a_task_is_collected(rig, limit):
    tasks, client, task_id = await started(rig, {limit: 1})
    calling = asyncio.ensure_future(client.call("required"))
    await until(lambda: len(tasks.jobs) == 2)
    tasks.jobs[1].end(text("second"))
    assert (await calling).text == "second"
    tasks.jobs[0].end(text("first"))
    await poll(client, task_id, "completed")
    assert (await client.call("required")).result["resultType"] == "task"
    assert rig.metric("mcp_gateway_tasks") == 1


async def test_kept_results_are_bounded(rig):
    tasks, client, first = await started(rig, {"limits.max_kept_bytes": 1500})
    second = (await client.call("required")).result["taskId"]
    for job, task_id in zip(tasks.jobs, (first, second), strict=True):
        job.end(text("x" * 1000))
        await poll(client, task_id, "completed")
    assert "max_kept_bytes" in (await client.request("tasks/get", {"taskId": first})).error["message"]


async def test_legacy_peers_keep_the_servers_own_tasks(rig):
    tasks = await legacy_tasks(rig)
    client = await rig.legacy()
    created = await client.request("tools/call", {"name": "required", "task": {"ttl": 5}})
    assert created.result["task"]["taskId"] == "job-1"
    tasks.jobs[0].end(text("done"))
    assert (await client.request("tasks/result", {"taskId": "job-1"})).text == "done"
    assert rig.metric("mcp_gateway_tasks") == 0
