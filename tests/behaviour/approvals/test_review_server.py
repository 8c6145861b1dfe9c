"""The official clients get the decision that a person made on the review page of a server that runs only once."""

import asyncio
import json
import re
import sys
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from mcp import Client, types

from tests.behaviour.approvals.waiting import HOLD, held_open
from tests.behaviour.tasks.official import TasksExtension
from tests.support.clients import call, run_client
from tests.support.peers import everything_command, peer_program
from tests.support.processes import free_port
from tests.support.scripted_clients import until

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
ONCE = {"sessions.max_total": 1}


def legacy_review_server():
    return [peer_program("mcp1"), HERE / "legacy_review_server.py", free_port()]


async def decide(rig, link, action):
    parts = urlsplit(link)
    form = {"token": parse_qs(parts.query)["token"][0], "action": action}
    async with rig.http.post(f"http://{parts.netloc}{parts.path}/respond", data=form) as response:
        assert response.status == 200


async def test_the_modern_client_gets_the_decision(rig):
    gateway, links = await rig.serve(legacy_review_server(), ONCE), []

    async def elicit(_context, params):
        links.append(params.url)
        return types.ElicitResult(action="accept")

    async with Client(gateway.url_of("default"), mode="2026-07-28", elicitation_callback=elicit) as client:
        for number, action in enumerate(["confirm", "reject"], 1):
            calling = asyncio.ensure_future(client.call_tool("send_emails", {"count": 3}))
            for _ in range(3):  # the person takes longer than the client would wait for one request
                await held_open(rig)
                await rig.clock.advance(HOLD)
            await decide(rig, links[-1], action)
            assert (await calling).content[0].text == f"review_{number}: {action}, 0 page visits"
    assert len(links) == 2


async def test_the_modern_client_gets_the_decision_as_a_task_hours_later(rig, tmp_path):
    rules = tmp_path / "rules.yaml"
    rules.write_text(json.dumps({"version": 1, "rules": [{"match": {"tool": "send_emails"}, "promote_after": "5s"}]}))
    gateway, links = await rig.serve(legacy_review_server(), ONCE | {"rules": str(rules)}), []

    async def answer(params):
        links.append(params["url"])
        return {"action": "accept"}

    async def elicit(_context, _params):
        pytest.fail("the question must come with the task")

    extension = TasksExtension(answer)
    options = {"elicitation_callback": elicit, "extensions": [extension]}
    async with Client(gateway.url_of("default"), mode="2026-07-28", **options) as client:
        calling = asyncio.ensure_future(client.call_tool("send_emails", {"count": 3}))
        await until(lambda: calling.done() or (links and extension.statuses[-1] == "working"))
        await rig.clock.advance(3 * 3600)
        await decide(rig, links[0], "confirm")
        assert (await calling).content[0].text == "review_1: confirm, 0 page visits"


async def test_a_client_without_url_mode_gets_the_link_and_polls(rig):
    gateway = await rig.serve(legacy_review_server(), ONCE)

    async def text_of(tool, **arguments):
        async with Client(gateway.url_of("default"), mode="2026-07-28") as client:
            return (await client.call_tool(tool, arguments)).content[0].text

    link, case_id = re.fullmatch(r"Open (\S+) .* with (\S+)", await text_of("send_emails", count=3)).groups()
    assert await text_of("check_review", case_id=case_id) == "review_1: pending"
    await rig.clock.advance(3600)  # longer than sessions.idle_timeout
    await decide(rig, link, "confirm")
    assert await text_of("check_review", case_id=case_id) == "review_1: confirm, 0 page visits"


async def test_the_legacy_client_gets_the_decision_of_a_modern_server(rig):
    command = [sys.executable, HERE / "modern_review_server.py", port := free_port(), "known-token"]
    gateway = await rig.serve(command, ONCE | {"upstream.era": "modern"})

    step = call("send_emails", count=3)
    calling = asyncio.ensure_future(asyncio.to_thread(run_client, "py1", gateway.url_of("default"), step))
    await until(lambda: calling.done() or rig.metric("mcp_gateway_questions_total", action="accept"))
    link = f"http://127.0.0.1:{port}/review/review_1?token=known-token"
    await asyncio.sleep(0.5)  # lets the server repeat its URL
    await decide(rig, link, "confirm")
    seen = await calling

    assert seen.texts == ["review_1: confirm, 0 page visits"]
    [question] = seen.asked("elicitation/create")
    assert question["url"] == link
    assert seen.notified("notifications/elicitation/complete") == [{"elicitationId": question["elicitationId"]}]


async def test_error_32042_of_server_everything_which_never_reports_completion(rig):
    gateway, links = await rig.serve(everything_command()), []

    async def elicit(_context, params):
        links.append(params.url)
        return types.ElicitResult(action="accept")

    async with Client(gateway.url_of("default"), mode="2026-07-28", elicitation_callback=elicit) as client:
        arguments = {"url": "https://review.example/1", "errorPath": True}
        calling = asyncio.ensure_future(client.call_tool("trigger-url-elicitation", arguments))
        await held_open(rig)
        await rig.clock.advance(HOLD)
        await until(calling.done)
        assert "User completed the URL elicitation" in (await calling).content[0].text
    assert links[1:] == [arguments["url"]]
