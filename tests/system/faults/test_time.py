"""Slow people, slow tools, idle streams, and clients that never come back."""

import asyncio
import gc
import weakref

from tests.support.scripted_clients import until
from tests.system.faults.pairs import LEGACY_UPSTREAMS, UPSTREAMS, across, reason


@across()
async def test_an_answer_after_five_minutes_is_no_silence(pair):
    answer = await pair.ask(await pair.start({"timeouts.silence": 30, "timeouts.connect": 1}))
    await pair.rig.clock.advance(300)
    assert (await answer("yes")).text == "yes"


@across()
async def test_a_tool_that_reports_progress_may_take_ten_minutes(pair):
    reply, turn = await pair.stall(await pair.start({"timeouts.silence": 90, "timeouts.park": 30}))
    for minute in range(1, 11):
        await pair.rig.clock.advance(60)
        await pair.progress(turn, minute)
        assert (await reply.next())["params"]["progress"] == minute
    turn.go.set()
    assert (await reply.end()).text == "done"


@across()
async def test_a_silent_tool_ends_with_an_error_that_names_the_limit(pair):
    reply, _ = await pair.stall(await pair.start({"timeouts.silence": 90}))
    await pair.rig.clock.advance(92)
    assert "timeouts.silence" in (await reply.end()).error["message"]
    assert pair.server.runs["stall"] == 1


@across()
async def test_an_idle_stream_is_kept_alive(pair):
    client = await pair.start()
    if pair.era == "modern":
        stream = await client.open("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
        await stream.next()
    else:
        stream = await client.stream()
    assert stream.headers["X-Accel-Buffering"] == "no"
    for _ in range(21):
        await pair.wait_for_timer(15)
        await pair.rig.clock.advance(15)
        await asyncio.wait_for(stream._response.content.readuntil(b": keep-alive\n\n"), 30)
    await pair.rig.clock.advance(7200)
    await pair.server.publish("notifications/tools/list_changed")
    assert (await stream.next())["method"] == "notifications/tools/list_changed"


@across(LEGACY_UPSTREAMS)
async def test_an_unanswered_question_is_cancelled_and_never_accepted(pair):
    answer = await pair.ask(await pair.start())
    await pair.rig.clock.advance(601)
    await until(lambda: pair.server.got("notifications/cancelled"))
    assert reason(await answer("yes")) == "expired"
    assert [item.message["result"] for item in pair.server.answers()] == [{"action": "cancel"}]


@across(["modern-http", "modern-stdio"], ["legacy"])
async def test_an_unanswered_input_request_is_never_retried(pair):
    answer = await pair.ask(await pair.start())
    await pair.rig.clock.advance(601)
    assert (reason(await answer("yes")), pair.server.runs["approve"]) == ("expired", 1)


@across(LEGACY_UPSTREAMS, ["modern"])
async def test_calls_that_are_never_retried_give_everything_back(pair):
    rig, client = pair.rig, await pair.start({"sessions.spare": False})
    for _ in range(5):
        await pair.ask(client)
    assert rig.metric("mcp_gateway_parked_calls") == 5
    calls = [weakref.ref(running.call.client.capabilities.setdefault("mark", _Mark())) for running in _running(rig)]
    await rig.clock.advance(601)
    await until(lambda: not rig.metric("mcp_gateway_upstream_sessions", state="busy"))
    assert (rig.metric("mcp_gateway_parked_calls"), rig.metric("mcp_gateway_calls_in_flight")) == (0, 0)
    await rig.clock.advance(3600)
    await until(lambda: not pair.server.sessions and not rig.metric("mcp_gateway_upstream_sessions"))
    gc.collect()
    assert [call() for call in calls] == [None] * 5


class _Mark:
    """Lives as long as whatever holds it."""


def _running(rig):
    return rig.gateway.routes["default"].endpoint.modern.calls.running


@across(UPSTREAMS, ["legacy"])
async def test_sessions_that_are_never_deleted_are_capped_and_expire(pair):
    rig = pair.rig
    first = await pair.start({"limits.max_client_sessions": 4, "sessions.spare": False})
    for _ in range(10):
        await rig.clock.advance(1)
        latest = await pair.client()
    assert rig.metric("mcp_gateway_client_sessions") == 4
    await until(lambda: len(pair.server.sessions) <= 4)
    assert ((await first.call("echo")).status, (await latest.call("echo")).text) == (404, "hello")
    sessions = [weakref.ref(session) for session in rig.gateway.routes["default"].endpoint.legacy.sessions.values()]
    await rig.clock.advance(1801)
    await until(lambda: not pair.server.sessions and not rig.metric("mcp_gateway_upstream_sessions"))
    assert (await latest.call("echo")).status == 404
    await rig.clock.advance(3600)
    gc.collect()
    assert [session() for session in sessions] == [None] * 4
