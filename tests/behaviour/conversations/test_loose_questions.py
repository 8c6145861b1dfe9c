"""Messages on the GET stream, which name no call, while several calls of a conversation are on one session."""

import asyncio

import pytest
from aiohttp import web
from structlog.testing import capture_logs

from tests.behaviour.bridging.helpers import CANCELLED, ELICIT, LOG, YES, hanging, idle, said, served
from tests.support.scripted_clients import META, until
from tests.support.scripted_server import form, text

LOOSE = {"on_get": True}
NO_TURNS = {"sessions.turn_wait": 0}


async def held(rig):
    await until(lambda: rig.clock.has_timer(30))


async def test_a_question_is_held_until_the_call_beside_it_ends(rig):
    server = await served(rig, settings=NO_TURNS)
    slow = await hanging(client := rig.modern())
    asking = asyncio.create_task(client.call("deploy", LOOSE))
    await held(rig)
    server.release.set()
    assert (await slow.end()).text == "released"
    assert (await client.retry(await asking, YES)).text == "yes"


async def test_a_refusal_says_why_to_the_server_and_in_the_log(rig):
    server = await served(rig, settings=NO_TURNS)
    await hanging(client := rig.modern())
    asking = asyncio.create_task(client.call("deploy", LOOSE))
    await held(rig)
    with capture_logs() as logs:
        await rig.clock.advance(30)
    assert (await asking).text == "refused"
    assert "several calls were still running after 30 s" in server.answers()[0].message["error"]["message"]
    assert [len(line["candidates"]) for line in logs if line["event"] == "question_refused"] == [2]


async def test_the_late_question_of_a_cancelled_call_does_not_reach_the_next_call(rig):
    server = await served(rig, settings=NO_TURNS)
    (await hanging(client := rig.modern())).hang_up()
    await until(lambda: server.got(CANCELLED))
    following = await hanging(client)
    assert said(await server.sessions["s1"].ask(ELICIT, form())) == "refused"
    server.release.set()
    assert (await following.end()).text == "released"
    await rig.clock.advance(3)
    assert (await client.retry(await client.call("deploy", LOOSE), YES)).text == "yes"


async def lose_a_call(server, client, how):
    """Ends a call at the gateway in such a way that the server may still be running it."""

    @server.tool
    async def slow(turn):
        if how == "a broken stream":
            await turn.notify(LOG, {"level": "info", "data": "working"})
            turn.drop()
        return web.Response(status=504)

    async def fail_all_but_requests(request, message):
        return None if "id" in message and "method" in message else web.Response(status=502)

    if how == "a cancellation that fails":
        running = await hanging(client)
        server.intercept = fail_all_but_requests
        running.hang_up()
    elif how == "an answer that fails":
        asked = await client.call("deploy")
        server.intercept = fail_all_but_requests
        assert (await client.retry(asked, YES)).error["data"]["reason"] == "outcome_unknown"
    else:
        assert (await client.call("slow")).error["data"]["reason"] == "outcome_unknown"
    await until(lambda: server.got(CANCELLED))


@pytest.mark.parametrize("how", ["a 5xx", "a broken stream", "a cancellation that fails", "an answer that fails"])
async def test_the_late_question_of_a_lost_call_reaches_no_other_call(rig, how):
    server = await served(rig, settings=NO_TURNS)
    await lose_a_call(server, client := rig.modern(), how)
    await idle(rig)
    server.intercept = None
    await rig.clock.advance(1000)
    following = await hanging(client)
    asking = asyncio.create_task(server.sessions["s1"].ask(ELICIT, form("Of the lost call")))
    await until(asking.done)
    assert "timeouts.silence" in asking.result()["error"]["message"]
    server.release.set()
    assert (await following.end()).text == "released"
    assert (await client.retry(await client.call("deploy"), YES)).text == "yes"
    await rig.clock.advance(800)
    assert (await client.retry(await client.call("deploy", LOOSE), YES)).text == "yes"
    assert list(server.sessions) == ["s1"]


async def test_a_cancelled_call_that_the_python_sdk_has_ended_holds_up_no_question(rig, start_peer):
    server = start_peer("legacy", "stdio")
    await rig.serve(server.command)
    client = rig.modern()
    sleeping = asyncio.create_task(client.call("sleep", {"label": "gone", "seconds": 60}))
    await until(server.runs)
    sleeping.cancel()
    await until(lambda: rig.metric("mcp_gateway_calls_total", outcome="cancelled"))
    assert (await client.retry(await client.call("ask", {"label": "next"}), YES)).text == "next: yes"


async def test_any_running_call_carries_roots_and_hands_them_on_when_it_ends(rig):
    server = await served(rig, settings=NO_TURNS)
    client, roots, finish = rig.modern({"roots": {}}), {"roots": [{"uri": "file:///project"}]}, asyncio.Event()

    @server.tool
    async def brief(turn):
        await finish.wait()
        return text("brief")

    slow = await hanging(client)
    carrier = asyncio.create_task(client.call("brief"))
    await until(lambda: server.runs["brief"])
    asking = asyncio.create_task(server.sessions["s1"].ask("roots/list"))
    assert list((await carrier).result["inputRequests"]) == ["roots_1"]
    finish.set()
    retry = asyncio.create_task(client.retry(await slow.end(), {"roots_1": roots}, meta={"progressToken": "p"}))
    assert (await asking)["result"] == roots
    server.release.set()
    assert (await retry).text == "released"


async def test_calls_that_start_together_all_wait_for_the_servers_roots_which_it_gets_once(rig):
    server = await served(rig)
    client, roots = rig.modern({"roots": {}}), {"roots": [{"uri": "file:///project"}]}
    await client.request("tools/list")
    asking = asyncio.create_task(server.sessions["s1"].ask("roots/list"))
    await until(lambda: server.sessions["s1"].answers)
    await server.sessions["s1"].ask("ping")
    asked = await asyncio.gather(client.call("where"), client.call("where"))
    assert server.runs["where"] == 0
    assert [(await client.retry(each, {"roots_1": roots})).text for each in asked] == ["s1", "s1"]
    assert (await asking)["result"] == roots
    assert [item.message["result"] for item in server.answers()] == [{}, roots]


@pytest.mark.parametrize(("calls", "heard"), [(1, ["loose"]), (2, [])])
async def test_a_log_line_goes_to_its_only_candidate_or_nowhere(rig, calls, heard):
    server = await served(rig)
    meta = {"progressToken": 1, f"{META}logLevel": "info"}
    replies = [await rig.modern({}).open("tools/call", {"name": "hang"}, meta=meta) for _ in range(calls)]
    await server.sessions["s1"].send({"method": LOG, "params": {"level": "info", "data": "loose"}})
    await server.sessions["s1"].ask("ping")
    server.release.set()
    assert [line["data"] for reply in replies for line in (await reply.end()).notified(LOG)] == heard


async def test_read_only_tools_are_found_although_the_client_listed_none(rig):
    server = await served(rig)

    async def listed(turn):
        return {"tools": [{"name": "hang", "inputSchema": {}, "annotations": {"readOnlyHint": True}}]}

    server.methods["tools/list"] = listed
    await (client := rig.modern()).retry(await client.call("deploy", LOOSE), YES)
    for _ in range(3):
        await hanging(client)
    assert (len(server.hanging), len(server.got("tools/list"))) == (3, 1)
