"""Lost sessions, dropped connections and cut streams. No tool runs twice, and no loss looks like a success."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.scripted_clients import until
from tests.support.scripted_server import event, text
from tests.system.faults.pairs import HTTP_UPSTREAMS, LEGACY_UPSTREAMS, across, echo_once_told, forever, reason

STREAM = {"Content-Type": "text/event-stream"}


def refusal(status, code, message):
    return web.json_response({"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": message}}, status=status)


def forget_sessions(server, status):
    gone = set(server.sessions)

    async def intercept(request, message):
        if request.headers.get("Mcp-Session-Id") not in gone:
            return None
        return web.Response(status=404) if status == 404 else refusal(400, -32000, "Bad Request: No valid session ID")

    server.intercept = intercept


@across(["legacy-http"])
@pytest.mark.parametrize("status", [404, 400])
async def test_a_lost_session_is_opened_again_once_with_its_subscriptions(pair, status):
    client, server, uri = await pair.start(), pair.server, "file:///a"
    if pair.era == "modern":
        stream = await client.open("subscriptions/listen", {"notifications": {"resourceSubscriptions": [uri]}})
        await stream.next()
    else:
        await client.request("resources/subscribe", {"uri": uri})
        stream = await client.stream()
    forget_sessions(server, status)
    assert (await client.call("echo")).text == "hello"
    assert (server.runs["echo"], len(server.got("initialize"))) == (1, 2)
    await until(lambda: uri in server.sessions["s2"].subscriptions)
    await server.sessions["s2"].send({"method": "notifications/resources/updated", "params": {"uri": uri, "new": 1}})
    while "new" not in (await stream.next()).get("params", {}):
        pass


@across(["legacy-http"])
async def test_a_server_that_loses_every_session_is_tried_twice(pair):
    async def intercept(request, message):
        return web.Response(status=404) if message.get("method") == "tools/call" else None

    pair.server.intercept = intercept
    assert reason(await (await pair.start()).call("echo")) == "session_lost"
    assert len(pair.server.got("tools/call")) == 2


@across(["legacy-http"])
async def test_another_400_is_no_lost_session(pair):
    async def intercept(request, message):
        return refusal(400, -32000, "Bad Request: too many widgets") if message.get("method") == "tools/call" else None

    pair.server.intercept = intercept
    assert "too many widgets" in (await (await pair.start()).call("echo")).error["message"]
    assert (len(pair.server.got("tools/call")), len(pair.server.got("initialize"))) == (1, 1)


@across(["legacy-http"])
@pytest.mark.parametrize("status", [404, 400])
async def test_a_session_lost_while_a_question_is_open_is_an_unknown_outcome(pair, status):
    answer = await pair.ask(await pair.start())
    forget_sessions(pair.server, status)
    assert reason(await answer("yes")) == "outcome_unknown"
    assert pair.server.runs["approve"] == 1


@across(LEGACY_UPSTREAMS)
async def test_a_server_that_dies_while_a_question_is_open_is_an_unknown_outcome(pair):
    approve, turns = pair.server.tools["approve"], []
    pair.server.tools["approve"] = lambda turn: turns.append(turn) or approve(turn)
    answer = await pair.ask(await pair.start())
    turns[0].drop()
    assert reason(await answer("yes")) == "outcome_unknown"
    assert pair.server.runs["approve"] == 1


@across()
@pytest.mark.parametrize("spoke", [False, True])
async def test_a_server_that_acts_and_drops_the_connection_runs_once(pair, spoke):
    @pair.server.tool
    async def pay(turn):
        if spoke:
            await turn.notify("notifications/message", {"level": "info", "data": "paying"})
        turn.drop()
        await forever()

    client = await pair.start()
    await client.call("echo")  # a connection that is used again is the one that HTTP libraries retry on
    reply = await client.call("pay")
    assert (reply.status, reason(reply)) == (200, "outcome_unknown")
    assert (await echo_once_told(client)).text == "hello"
    assert pair.server.runs["pay"] == 1


BROKEN_REPLIES = {
    "500": lambda: web.Response(status=500),
    "502": lambda: web.Response(status=502, text="<html>Bad Gateway</html>"),
    "504": lambda: web.Response(status=504),
    "202": lambda: web.Response(status=202),
    "empty stream": lambda: web.Response(headers=STREAM),
    "half an event": lambda: web.Response(body=b'data: {"jsonrpc":"2.0","id":', headers=STREAM),
    "half a body": lambda: web.Response(body=b'{"jsonrpc":"2.0","id":', content_type="application/json"),
    "another id": lambda: web.json_response({"jsonrpc": "2.0", "id": "other", "result": {}}),
}


@across(HTTP_UPSTREAMS)
@pytest.mark.parametrize("broken", BROKEN_REPLIES)
async def test_a_reply_with_no_response_is_an_unknown_outcome(pair, broken):
    @pair.server.tool
    async def pay(turn):
        return BROKEN_REPLIES[broken]()

    calling = asyncio.ensure_future((await pair.start()).call("pay"))
    if broken == "202" and pair.server.era == "legacy":  # the response could still come on the GET stream
        await pair.wait_for_timer(25)
        await pair.rig.clock.advance(25)
    reply = await calling
    assert (reply.status, reason(reply), pair.server.runs["pay"]) == (200, "outcome_unknown", 1)


@across(["legacy-http"])
@pytest.mark.parametrize("cut", ["ends", "is reset"])
@pytest.mark.parametrize("resumption", [200, 404, 405])
async def test_a_cut_stream_is_resumed_where_the_server_gave_ids(pair, cut, resumption):
    server, seen, turns = pair.server, asyncio.Event(), []

    @server.tool
    async def pay(turn):
        turns.append(turn)
        await turn.write(b"id: e1\n")
        await pair.progress(turn, 1)
        await seen.wait()
        if cut == "is reset":
            turn.drop()
        return turn.stream

    async def intercept(request, message):
        if "Last-Event-ID" not in request.headers:
            return None
        if resumption != 200 or request.headers["Last-Event-ID"] != "e1":
            return web.Response(status=resumption)
        return web.Response(body=event({"jsonrpc": "2.0", "id": turns[0].id, "result": text("paid")}), headers=STREAM)

    server.intercept = intercept
    reply = await (await pair.start()).open("tools/call", {"name": "pay"}, meta={"progressToken": 1})
    await reply.next()
    seen.set()
    await reply.end()
    assert (reply.text == "paid") if resumption == 200 else (reason(reply) == "outcome_unknown")
    assert (server.runs["pay"], len(reply.messages)) == (1, 2)


@across(eras=["legacy"])
async def test_a_legacy_client_whose_stream_is_cut_resumes_it(pair):
    client = await pair.start()
    reply, turn = await pair.stall(client)
    reply.hang_up()
    await pair.progress(turn, 1)
    turn.go.set()
    resumed = await (await client.stream(reply.last_event_id)).end()
    assert [params["progress"] for params in resumed.notified("notifications/progress")] == [1]
    assert (resumed.text, pair.server.runs["stall"]) == ("done", 1)


@across(HTTP_UPSTREAMS, ["legacy"])
async def test_a_stream_that_is_being_resumed_when_its_call_is_cancelled_ends(pair):
    checking, cancelled = asyncio.Event(), asyncio.Event()

    async def hold_the_check_of_credentials(request, message):
        if message.get("method") in ("ping", "server/discover"):
            checking.set()
            await cancelled.wait()

    await pair.rig.serve(pair.server.target)
    client = await pair.client("a")
    reply, _ = await pair.stall(client, request_id=7)
    reply.hang_up()
    pair.server.intercept = hold_the_check_of_credentials
    resuming = asyncio.create_task(client.stream(reply.last_event_id))
    await checking.wait()
    await client.notify("notifications/cancelled", {"requestId": 7})
    cancelled.set()
    assert not any("result" in message for message in (await (await resuming).end()).messages)


@across()
@pytest.mark.parametrize("members", ['"result":null', '"result":[]', '"error":"no"', '"error":{}'])
async def test_a_malformed_response_is_an_error(pair, members):
    @pair.server.tool
    async def pay(turn):
        await turn.send({"id": turn.id, **json.loads(f"{{{members}}}")})
        await forever()

    assert reason(await (await pair.start()).call("pay")) == "malformed_response"
