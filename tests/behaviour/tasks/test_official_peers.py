"""Tasks between the official SDKs and servers."""

import asyncio
import json
from pathlib import Path

import pytest
from mcp import Client, types

from tests.behaviour.tasks.official import TasksExtension
from tests.behaviour.tasks.servers import RELATED, modern_tasks
from tests.support.peers import everything_command, peer_program
from tests.support.processes import PATIENCE_SECONDS, run
from tests.support.scripted_server import text

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("has_extension", [True, False])
async def test_the_research_task_of_server_everything(rig, has_extension):
    gateway = await rig.serve(everything_command())
    choice = {"action": "accept", "content": {"interpretation": "snake"}}

    async def answer(_params):
        return choice

    async def elicit(_context, _params):
        assert not has_extension
        return types.ElicitResult(**choice)

    extension = TasksExtension(answer)
    options = {"elicitation_callback": elicit, "extensions": [extension] if has_extension else []}
    async with Client(gateway.url_of("default"), mode="2026-07-28", **options) as client:
        result = await client.call_tool("simulate-research-query", {"topic": "python", "ambiguous": True})

    assert result.content[0].text.startswith("# Research Report: python (snake)")
    assert set(extension.statuses) == ({"working", "input_required", "completed"} if has_extension else set())


async def test_the_legacy_client_runs_a_review_as_a_task(rig):
    tasks = await modern_tasks(rig)
    page = {"mode": "url", "message": "Review it", "url": "https://review.example/1"}
    start, update = tasks.call, tasks.update

    async def job(turn):
        created = await start(turn)
        tasks.jobs[0].ask("review", page)
        return created

    async def decide(turn):
        tasks.jobs[0].end(text("approved"))
        return await update(turn)

    tasks.server.tools["job"], tasks.server.methods["tasks/update"] = job, decide
    command = [
        peer_program("mcp1"),
        Path(__file__).with_name("py1_task_client.py"),
        rig.gateway.url_of("default"),
        "job",
    ]
    async with asyncio.timeout(PATIENCE_SECONDS):
        seen = json.loads((await asyncio.to_thread(run, command)).stdout)

    [question] = seen["questions"]
    assert page.items() <= question.items()
    assert question["elicitationId"]
    assert RELATED in question["_meta"]
    assert (seen["statuses"][-2:], seen["text"]) == (["input_required", "completed"], "approved")
