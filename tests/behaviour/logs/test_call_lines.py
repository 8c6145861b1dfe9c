"""An operator can follow one call through the log."""

import asyncio

import pytest

from tests.behaviour.auth.parts import AS_ALICE, KEYS
from tests.behaviour.bridging.helpers import BOTH_ERAS, YES, dead_url, hanging, served, stdio_server
from tests.support.scripted_clients import until


def lines_of(logged, event):
    return [line for line in logged if line["event"] == event]


async def test_a_call_has_one_line_that_names_its_caller_and_the_session_that_was_opened_for_it(rig, logged):
    await served(rig, settings=KEYS)
    client = rig.modern(headers=AS_ALICE)
    assert (await client.retry(await client.call("deploy"), YES)).text == "yes"
    (line,) = lines_of(logged, "call")
    (opened,) = [other for other in lines_of(logged, "session_opened") if "call_id" in other]
    assert line["caller"] == opened["caller"] == "alice"
    assert (line["call_id"], line["upstream_session"]) == (opened["call_id"], opened["upstream_session"])


@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_a_call_names_its_child(rig, logged, era):
    await rig.serve(stdio_server(era))
    await rig.modern().request("tools/list")
    assert lines_of(logged, "call")[0]["upstream_session"].startswith("child-")


@pytest.mark.parametrize("revision", BOTH_ERAS)
async def test_an_error_has_the_id_of_its_line(rig, logged, revision):
    with dead_url() as url:
        await rig.serve(url)
        reply = await rig.modern().call("where") if revision == BOTH_ERAS[1] else (await rig.legacy()).greeting
    assert [line["call_id"] for line in lines_of(logged, "call")] == [reply.error["data"]["call_id"]]


async def test_an_expired_retry_names_the_call_that_expired(rig, logged):
    await served(rig, settings={"timeouts.park": 10})
    asked = await rig.modern().call("deploy")
    await rig.clock.advance(11)
    reply = await rig.modern().retry(asked, YES)
    (line,), (refused,) = lines_of(logged, "call"), lines_of(logged, "refused")
    assert line["call_id"] == refused["call_id"] == reply.error["data"]["call_id"]


async def test_debug_lines_show_detection_turns_and_the_end_of_a_session(rig, logged):
    server = await served(rig)
    first = await hanging(rig.modern())
    second = asyncio.create_task(rig.modern().call("hang"))
    (waiting,) = await until(lambda: lines_of(logged, "waiting_for_turn"))
    server.release.set()
    await asyncio.gather(first.end(), second)
    await rig.gateway.close()
    assert waiting["call_id"] in [line["call_id"] for line in lines_of(logged, "call")]
    debug = {line["event"] for line in logged if line["log_level"] == "debug"}
    assert {"era_failed", "session_opened", "session_retired"} <= debug
