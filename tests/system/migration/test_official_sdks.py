"""What an official client did with a server on one SDK replays on the same server written for the other."""

import asyncio

import pytest

from tests.support.clients import call, request, run_client
from tests.system.migration.helpers import lines_of, replay

STEPS = (
    call("add", a=1, b=2),
    call("two_rounds", label="two"),
    call("several", label="all"),
    call("sample", label="model"),
    call("roots"),
    request("prompts/get", name="ask", arguments={"label": "prompt"}),
    request("resources/read", uri="peer://note"),
    request("resources/read", uri="peer://missing"),
)


@pytest.mark.parametrize(("client", "old", "new"), [("py1", "legacy", "modern"), ("py2", "modern", "legacy")])
async def test_a_recording_crosses_the_eras(rig, start_peer, tmp_path, client, old, new):
    path = tmp_path / "calls.jsonl"
    gateway = await rig.serve(start_peer(old).url, {"record.file": str(path)})
    answers = {"answer": "yes", "first": "a", "second": "b"}
    await asyncio.to_thread(run_client, client, gateway.url_of("default"), *STEPS, answers=answers)
    await lines_of(path, len(STEPS))
    replayed = await replay(path, start_peer(new).url)
    # The two servers do not have quite the same tools.
    verdicts = [entry["verdict"] for entry in replayed.json["calls"] if entry["method"] != "tools/list"]
    assert verdicts == ["same"] * len(STEPS), replayed.reports["text"]
