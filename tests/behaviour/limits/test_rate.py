"""The optional rate of requests."""

import asyncio

from tests.behaviour.auth.parts import AS_ALICE, AS_BOB, KEYS, YES, each_server, open_old_stream, tool_server
from tests.support.scripted_clients import Reply, until

SLOW = {"limits.requests_per_second": 0.5, "limits.request_burst": 2}


def ping(number):
    return {"jsonrpc": "2.0", "id": number, "method": "ping"}


async def statuses(client, count):
    return [(await client.call("hello")).status for _ in range(count)]


async def test_each_caller_has_a_burst_that_refills(rig):
    await rig.serve(server := await tool_server(rig), KEYS | SLOW)
    alice = rig.modern(headers=AS_ALICE)
    assert await statuses(alice, 2) == [200, 200]
    refused = await alice.call("hello", request_id="mine")
    assert (refused.status, refused.headers["Retry-After"], refused.messages[0]["id"]) == (429, "2", "mine")
    assert "(limits.requests_per_second)" in refused.error["message"]
    assert server.runs["hello"] == 2
    assert await statuses(rig.modern(headers=AS_BOB), 1) == [200]
    await rig.clock.advance(2)
    assert await statuses(alice, 2) == [200, 429]
    await rig.clock.advance(100)
    assert await statuses(alice, 3) == [200, 200, 429]


async def test_strangers_share_one_allowance(rig):
    await rig.serve(await tool_server(rig), SLOW | {"sessions.anonymous": "isolated"})
    assert await statuses(rig.modern(), 3) == [200, 200, 429]


@each_server
async def test_retries_have_their_own_allowance(rig, revision):
    await rig.serve(await tool_server(rig, revision), SLOW)
    client = rig.modern()
    asked = await client.call("deploy")
    assert await statuses(client, 2) == [200, 429]
    assert (await client.retry(asked, YES)).text == "yes"
    assert [(await client.retry(asked, YES)).status for _ in range(20)] == [200] * 19 + [429]


async def test_a_legacy_client_is_refused_with_200_and_may_still_answer(rig):
    await rig.serve(await tool_server(rig), SLOW)
    client = await rig.legacy("2025-06-18")
    reply = await client.open("tools/call", {"name": "deploy"})
    question = await reply.next()
    refused = await client.call("hello")
    assert (refused.status, refused.error["data"]["reason"]) == (200, "rate_limit")
    await client.answer(question, YES["answer"])
    assert (await reply.end()).text == "yes"


async def test_a_batch_costs_each_request_and_its_cancellation_always_counts(rig):
    await rig.serve(server := await tool_server(rig), SLOW | {"limits.request_burst": 3})
    client = await rig.legacy("2025-03-26")
    running = asyncio.ensure_future(client.call("wait", request_id=9))
    await until(lambda: server.runs["wait"])
    await (await client.post([ping(1), ping(2), ping(3)])).end()
    await rig.clock.advance(4)
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 9}}
    errors = await (await client.post([ping(4), cancel, ping(5)])).next()
    assert [(each["id"], each["error"]["data"]["reason"]) for each in errors] == [(4, "rate_limit"), (5, "rate_limit")]
    await until(lambda: server.got("notifications/cancelled"))
    await running


async def test_an_old_sse_client_gets_the_refusal_in_its_stream(rig):
    await rig.serve(await tool_server(rig), SLOW)
    stream, url = await open_old_stream(rig)
    for number in range(3):
        assert (await rig.http.post(url, json=ping(number))).status == 202
    events = Reply(stream)
    assert ["error" in await events.next() for _ in range(3)] == [False, False, True]
    stream.close()
