"""A server freezes just before it is sent an answer. test_parking.py has the modern client's retry."""

import asyncio
import json

import pytest

from tests.behaviour.bridging.helpers import YES, served
from tests.behaviour.tasks.servers import WITH_TASKS, poll
from tests.support.scripted_clients import until


async def answer_into_silence(rig, server, answering):
    async def freeze(request, message):
        frozen.set()
        await asyncio.Event().wait()

    frozen, server.intercept = asyncio.Event(), freeze
    answering = asyncio.ensure_future(answering)
    await frozen.wait()
    await rig.clock.advance(6)
    return answering


@pytest.mark.parametrize(("setting", "named"), [("silence", "timeouts.silence"), ("park", "--park-timeout")])
async def test_a_legacy_client_learns_that_the_outcome_is_unknown(rig, setting, named):
    server = await served(rig, settings={f"timeouts.{setting}": 5})
    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "deploy"})
    answering = await answer_into_silence(rig, server, client.answer(await reply.next(), YES["answer"]))
    await until(lambda: rig.metric("mcp_gateway_calls_in_flight") == 0)
    assert (await reply.end()).error["data"]["reason"] == "outcome_unknown"
    assert named in reply.error["message"]
    await rig.clock.advance(1800)
    assert (await answering).status == 202


async def test_the_update_of_a_held_task_ends_and_fails_the_task(rig, tmp_path):
    rules = tmp_path / "rules.yaml"
    rules.write_text(json.dumps({"version": 1, "rules": [{"match": {"tool": "*"}, "promote_after": 60}]}))
    server, client = await served(rig, settings={"rules": rules, "timeouts.silence": 5}), rig.modern(WITH_TASKS)
    task_id = (await client.call("deploy")).result["taskId"]
    (key,) = (await poll(client, task_id, "input_required"))["inputRequests"]
    update = client.request("tasks/update", {"taskId": task_id, "inputResponses": {key: YES["answer"]}})
    answering = await answer_into_silence(rig, server, update)
    await until(answering.done)
    assert answering.result().error["data"]["reason"] == "outcome_unknown"
    assert "timeouts.silence" in (await poll(client, task_id, "failed"))["error"]["message"]
