"""Calls that wait for an upstream session."""

import asyncio

from gateway.limits.descriptors import DescriptorLimits
from tests.behaviour.bridging.helpers import YES, refusal, served
from tests.support.scripted_clients import until

STRANGERS = {"sessions.anonymous": "isolated", "upstream.era": "legacy"}


async def queued(rig, calls):
    """Starts the calls one after another, each once the one before has reached the gateway."""
    tasks, before = [], rig.metric("mcp_gateway_calls_in_flight")
    for number, call in enumerate(calls, 1):
        tasks.append(asyncio.create_task(call))
        await until(lambda number=number: rig.metric("mcp_gateway_calls_in_flight") == before + number)
    return tasks


async def test_a_free_session_goes_to_the_call_that_has_waited_longest_whoever_its_caller_is(rig):
    server = await served(rig, settings={"sessions.state": "none", "sessions.max_total": 2})
    first = rig.modern(headers={"Authorization": "Bearer 0"})
    await first.call("deploy")
    parked = await first.call("deploy")
    callers = [rig.modern(headers={"Authorization": f"Bearer {number % 3}"}) for number in range(1, 13)]
    waiting = await queued(rig, (client.call("where", {"place": place}) for place, client in enumerate(callers)))
    await first.retry(parked, YES)
    await asyncio.gather(*waiting)
    assert [item.message["params"]["arguments"]["place"] for item in server.got("tools/call")[2:]] == list(range(12))


async def test_the_waiting_calls_of_a_conversation_go_together_and_one_that_left_takes_no_session(rig):
    await served(rig, settings={"sessions.max_total": 2})
    holders = [rig.modern(headers={"Authorization": f"Bearer {name}"}) for name in "ab"]
    parked = [await client.call("deploy") for client in holders]
    left, stays = rig.modern({}, {"Authorization": "Bearer c"}), rig.modern({})
    gone, *waiting = await queued(rig, [left.call("where"), *(stays.call("where") for _ in range(3))])
    gone.cancel()
    await until(lambda: rig.metric("mcp_gateway_calls_total", outcome="cancelled"))
    await holders[0].retry(parked[0], YES)
    assert [reply.text for reply in await asyncio.gather(*waiting)] == ["s3"] * 3


async def test_more_handshakes_than_the_server_can_finish_in_time_are_refused_at_once(rig):
    server = await served(rig, settings=STRANGERS | {"sessions.max_opening": 2})
    answering = asyncio.Event()

    async def slowly(request, message):
        if message.get("method") == "initialize":
            await answering.wait()

    server.intercept = slowly
    waiting = await queued(rig, (rig.modern().call("where") for _ in range(8)))
    await until(lambda: len(server.got("initialize")) == 2)
    await rig.clock.advance(1)  # so the six that wait need three seconds at least
    refused = await rig.modern().call("where")
    assert (refusal(refused), refused.headers["Retry-After"]) == ((503, -32603, "session_cap"), "1")
    assert len(server.got("initialize")) == 2
    answering.set()
    assert len({reply.text for reply in await asyncio.gather(*waiting)}) == 8
    assert (await rig.modern().call("where")).text == "s9"


async def test_a_burst_at_a_hung_server_ends_after_one_startup_timeout(rig):
    server = await served(rig, settings=STRANGERS | {"sessions.max_opening": 2})

    async def never(request, message):
        await asyncio.Event().wait()

    server.intercept = never
    waiting = await queued(rig, (rig.modern().call("where") for _ in range(8)))
    await until(lambda: len(server.got("initialize")) == 2)
    await rig.clock.advance(61)
    reasons = [reply.error["data"]["reason"] for reply in await asyncio.wait_for(asyncio.gather(*waiting), 30)]
    assert reasons == ["startup_timeout"] * 2 + ["session_cap"] * 6


async def test_idle_sessions_give_way_before_they_take_half_of_the_descriptors(rig, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(
            "gateway.proxy.upstream.pool.descriptor_limits", lambda: DescriptorLimits(new_work=6, clients=8)
        )
        server = await served(rig)
    for number in range(5):
        await rig.modern(headers={"Authorization": f"Bearer {number}"}).call("where")
    assert list(server.sessions) == ["s3", "s4", "s5"]
