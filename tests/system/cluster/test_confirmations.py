"""One confirmation is one run, whichever replicas its retries reach."""

import asyncio

import pytest

from tests.behaviour.policy.helpers import rule_file
from tests.support.scripted_clients import accept
from tests.system.cluster.servers import legacy_server, modern_server, resumable_server


@pytest.fixture
def confirming(tmp_path):
    return {"rules": str(rule_file(tmp_path, "{match: {tool: approve}, confirm: true, replayable: true}"))}


def approval(asked):
    return {key: accept(confirm=True) for key in asked.result["inputRequests"]}


@pytest.mark.parametrize("start_server", [legacy_server, modern_server])
async def test_a_retry_that_is_sent_to_every_replica_runs_once(rig, replicas, confirming, start_server):
    server = await start_server(rig)
    a, *others = await replicas.start(server, 3, confirming)
    asked = await rig.modern(url=a.url).call("approve")
    retries = (rig.modern(url=gateway.url).retry(asked, approval(asked)) for gateway in (a, *others) * 2)
    replies = await asyncio.gather(*retries)
    assert all(list(reply.result["inputRequests"]) == ["first"] for reply in replies)
    await replicas.cut_off(a)
    late = await rig.modern(url=others[0].url).retry(replies[0], {"first": accept(first="a")})
    assert late.error["data"]["reason"] == "outcome_unknown"
    assert server.runs["approve"] == 1


async def test_a_running_call_that_is_taken_over_is_not_confirmed_again(rig, replicas, confirming):
    server = await resumable_server(rig)
    a, b = await replicas.start(server, 2, confirming)
    asked = await rig.modern(url=a.url).call("approve")
    asked = await rig.modern(url=a.url).retry(asked, approval(asked))
    await replicas.cut_off(a)
    asked = await rig.modern(url=b.url).retry(asked, {"first": accept(first="a")})
    assert (await rig.modern(url=b.url).retry(asked, {"second": accept(second="b")})).text == "a b"
    assert server.runs["approve"] == 1
