"""A subject's token that lacks a tool's scopes can neither carry on that tool's call nor fetch its outcome."""

import pytest

from tests.behaviour.auth.parts import YES, tool_server
from tests.behaviour.tasks.servers import WITH_TASKS, legacy_tasks, modern_tasks, poll
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import form, text
from tests.support.task_clients import next_of, start


@pytest.fixture(params=['match: {tool: "*"}, scopes: [deploy]', "scopes: [deploy]"], ids=["tool", "route"])
def guarded(request, issuer, tmp_path):
    (rules := tmp_path / "rules.yaml").write_text(f"rules: [{{{request.param}}}]")
    return issuer.settings() | {"rules": rules}


@pytest.fixture
def full(issuer):
    return issuer.headers(scope="read deploy")


@pytest.fixture
def narrow(issuer):
    return issuer.headers(scope="read")


def is_sent_to_step_up(reply):
    return reply.status == 403 and 'error="insufficient_scope", scope="deploy"' in reply.headers["WWW-Authenticate"]


@pytest.mark.parametrize(("serve", "tool"), [(legacy_tasks, "required"), (modern_tasks, "job")])
async def test_a_modern_clients_task(rig, guarded, full, narrow, serve, tool):
    tasks, client = await serve(rig, guarded), rig.modern(WITH_TASKS, full)
    task_id = (await client.call(tool)).result["taskId"]
    tasks.jobs[0].ask("name", form())
    [key] = (await poll(client, task_id, "input_required"))["inputRequests"]
    about = {"taskId": task_id, "inputResponses": {key: accept(answer="yes")}}
    for method in ("tasks/get", "tasks/update", "tasks/cancel"):
        assert is_sent_to_step_up(await client.request(method, about, headers=narrow)), method
    wanted = {"notifications": {"taskIds": [task_id]}}
    assert is_sent_to_step_up(await client.open("subscriptions/listen", wanted, headers=narrow))
    assert (tasks.jobs[0].status, tasks.jobs[0].answers) == ("input_required", [])
    await client.request("tasks/update", about)
    await until(lambda: tasks.jobs[0].answers)


@pytest.mark.parametrize(("serve", "tool"), [(legacy_tasks, "required"), (modern_tasks, "job")])
async def test_a_legacy_clients_task(rig, guarded, full, narrow, serve, tool):
    tasks = await serve(rig, guarded)

    async def list_all(_turn):
        return {"tasks": [job.state() for job in tasks.jobs]}

    tasks.server.methods["tasks/list"] = list_all
    client = await rig.legacy(headers=full)
    about = {"taskId": await start(client, tool)}
    [job] = await until(lambda: tasks.jobs)
    job.end(text("done"))
    for method in ("tasks/get", "tasks/result", "tasks/cancel"):
        assert is_sent_to_step_up(await client.request(method, about, headers=narrow)), method
    listing = await client.request("tasks/list", headers=narrow)
    assert is_sent_to_step_up(listing) or listing.result["tasks"] == []
    assert len((await client.request("tasks/list")).result["tasks"]) == 1
    assert (await client.request("tasks/result", about)).text == "done"


async def test_a_parked_call_and_its_kept_outcome(rig, guarded, full, narrow):
    await rig.serve(server := await tool_server(rig), guarded)
    client = rig.modern(headers=full)
    asked = await client.call("deploy")
    assert is_sent_to_step_up(await client.retry(asked, YES, headers=narrow))
    assert not server.answers()
    assert (await client.retry(asked, YES)).text == "yes"
    assert is_sent_to_step_up(await client.retry(asked, YES, headers=narrow))


async def test_a_legacy_clients_answer(rig, guarded, full, narrow):
    await rig.serve(await tool_server(rig), guarded)
    client = await rig.legacy(headers=full)
    reply = await client.open("tools/call", {"name": "deploy"})
    question = await next_of(reply, "elicitation/create")
    assert is_sent_to_step_up(await client.answer(question, accept(answer="narrow"), narrow))
    await client.answer(question, accept(answer="full"))
    assert (await reply.end()).text == "full"
