"""Agent frameworks and official SDKs through the real command, with the decision made in real Chromium."""

import asyncio
import json
import re
import sys

import pytest

from tests.behaviour.reviews.helpers import asking_server, await_review, client_of, decide, fake_browser, hitl
from tests.support.clients import call, request, run_client
from tests.support.gateways import gateway_command
from tests.support.peers import PEERS, peer_program
from tests.support.processes import run
from tests.support.scripted_clients import until

pytestmark = pytest.mark.slow


def start_agent(start_process, framework, *target, **options):
    agent = start_process(
        [peer_program("agents"), PEERS / "reviewing_agent.py", framework, "deploy", *target], **options
    )
    return lambda: [json.loads(line) for line in agent.logs().split("\n")[:-1] if line.startswith('"')]


async def approve(page, link):
    await page.goto(link)
    await page.get_by_role("heading", name="Question for deploy").wait_for()
    await page.get_by_label("answer").fill("yes")
    await page.get_by_role("button", name="Accept").click()
    await page.get_by_role("heading", name="Accepted.").wait_for()


@pytest.mark.parametrize("framework", ["openai-agents", "pydantic-ai"])
async def test_a_framework_finishes_a_legacy_servers_approval(
    page, start_peer, start_gateway, start_process, tmp_path, framework
):
    peer, recording = start_peer("legacy"), tmp_path / "calls.jsonl"
    gateway = start_gateway("--review", "link", "--log-level", "debug", "--record", recording, *peer.target)
    seen = start_agent(start_process, framework, gateway.url)
    link = re.search(r"http://\S+", (await until(seen))[0])[0]
    await approve(page, link)
    await until(lambda: "deploy: yes" in seen()[-1])
    assert peer.runs() == {"deploy": 1}

    assert gateway.logged("agent_can_approve")
    assert link.partition("key=")[2] not in gateway.logs() + gateway.metrics() + recording.read_text()


async def test_the_stdio_command_opens_a_browser(page, start_peer, start_process, tmp_path):
    peer, (browser, opened) = start_peer("legacy", "stdio"), fake_browser(tmp_path)
    command = gateway_command("stdio", "--review", "browser", *peer.target)
    seen = start_agent(start_process, "openai-agents", *command, env={"BROWSER": browser})
    link = (await until(opened.read_text)).strip()
    await approve(page, link)
    await until(lambda: seen()[-1:] == ["deploy: yes"])
    assert link.partition("key=")[2] not in "".join(seen())
    assert peer.runs() == {"deploy": 1}


async def test_a_client_of_2025_03_26_before_a_modern_server(rig, page, start_peer):
    await rig.serve((peer := start_peer("modern")).url, {"review.access": "link"})
    client = await client_of(rig, "2025-03-26")
    case = hitl(await client.call("ask", {"label": "deploy"}))
    await approve(page, case["review_url"])
    assert (await await_review(client, case)).text == "deploy: yes"
    assert peer.runs("finished") == {"deploy": 1}


async def test_an_old_client_before_a_stdio_server_that_checks_its_capabilities(rig, start_peer):
    await rig.serve((peer := start_peer("legacy", "stdio")).command, {"review.access": "link"})
    client = await client_of(rig, "2024-11-05")
    cases = {label: hitl(await client.call("ask", {"label": label})) for label in ("one", "two", "three")}
    for label, case in reversed(cases.items()):
        assert case["prompt"] == f"Question for {label}"
        await decide(rig, case["review_url"], field0=label.upper())
        assert (await await_review(client, case)).text == f"{label}: {label.upper()}"
    assert peer.runs() == dict.fromkeys(cases, 1)


@pytest.mark.parametrize("name", ["py1", "py2", "ts1", "ts2"])
async def test_the_official_clients_take_the_pending_result_of_a_tool_with_an_output_schema(rig, name):
    server = await asking_server(rig)

    async def listed(turn):
        schema = {"type": "object", "properties": {"answers": {"type": "array"}}, "required": ["answers"]}
        return {"tools": [{"name": "deploy", "inputSchema": {"type": "object"}, "outputSchema": schema}]}

    server.methods["tools/list"] = listed
    gateway = await rig.serve(server, {"review.access": "link"})
    steps = request("tools/list"), call("deploy", ask=["form"])
    seen = await asyncio.to_thread(run_client, name, gateway.url_of("default"), *steps, capabilities=())
    assert hitl(seen.results[1])["prompt"] == "Sure?"


def test_a_gateway_without_reviews_does_not_load_them():
    script = (
        "import asyncio, sys; from gateway.app import Gateway; from gateway.config.load import load_settings\n"
        "async def main(): await Gateway(load_settings({'upstream.url': 'http://127.0.0.1:9/mcp'}, {})).close()\n"
        "asyncio.run(main()); print([name for name in sys.modules if name.startswith(('gateway.reviews', 'authlib'))])"
    )
    assert run([sys.executable, "-c", script]).stdout.strip().endswith("[]")
