"""The pytest plugin, in a pytest process of its own. test_walk.py runs the example of its page."""

import asyncio
import re
import sys

from gateway_rules import REVISIONS
from tests.support.processes import run
from tests.support.scripted_server import MODERN, form, text
from tests.system.migration.helpers import asking, line, returning, write

TESTS = """
import pytest
from gateway.testing.client import RequestFailed

def test_each_revision(era_client, era_revision):
    assert era_client.call_tool("status")["content"][0]["text"] == "up"
    assert ("resultType" in era_client.request("tools/list")) == (era_revision == "2026-07-28")
    assert era_client.has_forms == (era_revision >= "2025-06-18")
    if era_client.has_forms:
        assert era_client.call_tool("ask")["content"][0]["text"] == "cancel"
    with pytest.raises(RequestFailed, match="-32601"):
        era_client.request("prompts/list")

@pytest.mark.era_recording("calls.jsonl")
def test_recorded(era_case):
    era_case.verify()
"""


async def test_revisions_and_recorded_calls_are_test_cases(rig, tmp_path, path):
    server = await rig.server(MODERN)
    server.tools = {"status": returning(text("up")), "ask": asking(server, form()), "count": returning(text("2"))}
    write(path, line("count", text("2")), line("count", text("3")), line("count", incomplete="cancelled"))
    (tmp_path / "test_mine.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-v", "--strict-markers", f"--era-server={server.url}"]
    done = await asyncio.to_thread(run, command, check=False, cwd=tmp_path)
    assert dict(re.findall(r"::test_\w+\[(.*?)\] (PASSED|FAILED|SKIPPED|ERROR)", done.stdout)) == {
        **dict.fromkeys(REVISIONS, "PASSED"),
        "1-count": "PASSED",
        "2-count": "FAILED",
        "3-count": "SKIPPED",
        "lists": "SKIPPED",
    }, done.stdout
    assert "The result changed  [outcome_changed result.content.0.text]" in done.stdout
    assert server.runs["count"] == 2


def test_loading_the_plugin_does_not_load_the_gateway():
    script = "import sys, gateway.testing.plugin; print('aiohttp' in sys.modules, 'gateway.app' in sys.modules)"
    assert run([sys.executable, "-c", script]).stdout.split() == ["False", "False"]
