"""State, ids, questions and cancellations reach the call that they belong to."""

import asyncio

import pytest
from aiohttp import web

from tests.support.scripted_clients import META, until
from tests.support.scripted_server import text
from tests.system.faults.pairs import LEGACY_UPSTREAMS, STDIO_UPSTREAMS, across


@across([*LEGACY_UPSTREAMS, "modern-stdio"])
async def test_a_caller_keeps_its_state_and_sees_no_other(pair):
    @pair.server.tool
    async def remember(turn):
        turn.session.state.update(turn.arguments)
        return text(turn.session.state.get("value", "nothing"))

    await pair.rig.serve(pair.server.target)
    a, b = await pair.client("a"), await pair.client("b")
    await a.call("remember", {"value": "of a"})
    assert [(await client.call("remember")).text for client in (b, a)] == ["nothing", "of a"]


@across()
@pytest.mark.parametrize("ids", [(1, 1, 1), (0, 1, "1", "")], ids=str)
async def test_overlapping_requests_with_like_ids_get_their_own_results(pair, ids):
    client = await pair.start()
    tokens = ids if pair.era == "modern" else range(len(ids))  # within a session, tokens must differ
    calls = [await pair.stall(client, f"call {n}", tokens[n], request_id=ids[n]) for n in range(len(ids))]
    for n, (reply, turn) in reversed(list(enumerate(calls))):
        await pair.progress(turn, n + 1)
        turn.go.set()
        await reply.end()
        assert (reply.text, reply.messages[-1]["id"]) == (f"call {n}", ids[n])
        assert reply.notified("notifications/progress") == [
            {"progressToken": tokens[n], "progress": p} for p in (0, n + 1)
        ]


@across(["legacy-http"])
async def test_a_question_on_the_get_stream_reaches_the_first_call(pair):
    answer = await pair.ask(await pair.start(), on_get=True)
    assert (await answer("yes")).text == "yes"


@across(["legacy-http"], ["modern"])
async def test_questions_on_get_streams_reach_their_own_calls(pair):
    client = await pair.start()
    answers = [await pair.ask(client, on_get=True) for _ in range(3)]
    assert [(await answers[n](str(n))).text for n in (1, 2, 0)] == ["1", "2", "0"]


@across(["legacy-http"])
async def test_a_get_stream_that_ended_is_opened_again(pair):
    client = await pair.start()
    await client.call("echo")
    session = pair.server.sessions["s1"]
    first = session.stream
    session.stream_ends.set()
    await until(lambda: session.stream is not first and session.stream.prepared)
    assert (await (await pair.ask(client, on_get=True))("yes")).text == "yes"


@across(["legacy-http"])
@pytest.mark.parametrize("status", [405, 404, 400])
async def test_a_server_with_no_get_stream_is_served(pair, status):
    async def intercept(request, message):
        return web.Response(status=status) if request.method == "GET" else None

    pair.server.intercept = intercept
    client = await pair.start()
    for _ in range(3):
        assert (await (await pair.ask(client))("yes")).text == "yes"
    assert sum(item.verb == "GET" for item in pair.server.received) <= 2
    assert len(pair.server.got("initialize")) == 1


async def cancel(pair, client, reply, request_id):
    if pair.era == "modern":
        reply.hang_up()
    else:
        await client.notify("notifications/cancelled", {"requestId": request_id})


@across()
async def test_a_cancellation_names_the_upstream_id_and_spares_other_calls(pair):
    client, server = await pair.start(), pair.server
    kept, kept_turn = await pair.stall(client, request_id="101")
    reply, turn = await pair.stall(client, request_id=101)
    await cancel(pair, client, reply, 101)
    if (server.era, server.transport) == ("modern", "http"):
        await until(lambda: turn.request.transport is None)
    else:
        cancels = await until(lambda: server.got("notifications/cancelled"))
        assert [item.message["params"]["requestId"] for item in cancels] == [turn.id] != [101]
    kept_turn.go.set()
    assert (await kept.end()).text == "done"


@across(LEGACY_UPSTREAMS, ["modern"])
async def test_a_cancellation_passes_the_calls_that_wait_for_a_session(pair):
    client = await pair.start({"sessions.state": "none", "sessions.max_per_caller": 1, "sessions.wait": 7})
    reply, turn = await pair.stall(client)
    queued = asyncio.create_task(client.call("echo"))
    await pair.wait_for_timer(7)
    reply.hang_up()
    assert (await queued).text == "hello"
    assert [item.message["params"]["requestId"] for item in pair.server.got("notifications/cancelled")] == [turn.id]


@across(STDIO_UPSTREAMS, ["modern"])
async def test_a_log_line_of_a_cancelled_call_does_not_reach_the_next_call_where_each_has_a_session(pair):
    client = await pair.start({"sessions.state": "none"})
    meta = {"progressToken": "p", f"{META}logLevel": "info"}
    first = await client.open("tools/call", {"name": "stall"}, meta=meta)
    first.hang_up()
    await until(lambda: pair.server.got("notifications/cancelled"))
    second = await client.open("tools/call", {"name": "stall"}, meta=meta)
    await pair.stalled[0].notify("notifications/message", {"level": "info", "data": "of the first call"})
    pair.stalled[1].go.set()
    assert (await second.end()).notified("notifications/message") == []
