"""Calls that ask nothing: results, notifications on the way, and hang-ups."""

import asyncio

import pytest

from tests.behaviour.bridging.helpers import (
    CANCELLED,
    LOG,
    PROGRESS,
    dead_url,
    hanging,
    next_line,
    refusal,
    served,
    token_of,
)
from tests.support.scripted_clients import META, MODERN, until
from tests.support.scripted_server import CAPABILITIES, RpcError, text

SERVER_INFO = {f"{META}serverInfo": {"name": "scripted", "version": "1"}}


async def test_discover_describes_the_legacy_server(rig):
    await served(rig)
    assert (await rig.modern().request("server/discover")).result == {
        "resultType": "complete",
        "supportedVersions": [MODERN],
        "capabilities": CAPABILITIES,
        "ttlMs": 0,
        "cacheScope": "private",
        "_meta": SERVER_INFO,
    }


async def test_the_server_is_told_who_the_client_is_and_sees_no_envelope(rig):
    server = await served(rig)
    info = {"name": "editor", "version": "3"}
    await rig.modern({"elicitation": {"form": {}}}).call("where", meta={f"{META}clientInfo": info, "x/y": 1})
    handshake = server.sessions["s1"].handshake
    assert (handshake["clientInfo"], handshake["capabilities"]) == (info, {"elicitation": {"form": {}}})
    assert server.got("tools/call")[0].message["params"] == {"name": "where", "arguments": {}, "_meta": {"x/y": 1}}


@pytest.mark.parametrize(
    ("method", "params", "result", "is_cacheable"),
    [
        ("tools/list", {}, {"tools": []}, True),
        ("prompts/list", {}, {"prompts": []}, True),
        ("resources/list", {}, {"resources": []}, True),
        ("resources/templates/list", {}, {"resourceTemplates": []}, True),
        ("resources/read", {"uri": "file:///a"}, {"contents": [{"uri": "file:///a", "text": "a"}]}, True),
        ("prompts/get", {"name": "p"}, {"messages": []}, False),
        ("tools/call", {"name": "t"}, text("no", isError=True), False),
        ("completion/complete", {"argument": {"name": "a", "value": ""}}, {"completion": {"values": []}}, False),
        ("acme/custom", {"a": 1}, {"b": 2}, False),
    ],
)
async def test_a_result_gains_what_modern_clients_need_and_loses_nothing(rig, method, params, result, is_cacheable):
    server = await served(rig)

    async def respond(turn):
        return result | {"future": [None], "_meta": {"acme/trace": 1}}

    server.methods[method] = respond
    cache = {"ttlMs": 0, "cacheScope": "private"} if is_cacheable else {}
    added = {"resultType": "complete", "future": [None], "_meta": {"acme/trace": 1} | SERVER_INFO}
    assert (await rig.modern().request(method, params)).result == result | added | cache
    assert server.got(method)[0].message["params"] == params


async def test_pages_follow_the_servers_cursors(rig):
    server = await served(rig)
    pages = {None: {"prompts": [{"name": "a"}], "nextCursor": "é/2"}, "é/2": {"prompts": [{"name": "b"}]}}

    async def page(turn):
        return pages[turn.params.get("cursor")]

    server.methods["prompts/list"] = page
    first = (await rig.modern().request("prompts/list")).result
    second = (await rig.modern().request("prompts/list", {"cursor": first["nextCursor"]})).result
    assert first["prompts"] + second["prompts"] == [{"name": "a"}, {"name": "b"}]
    assert "nextCursor" not in second


@pytest.mark.parametrize(("code", "seen_as"), [(-32002, -32602), (-32603, -32603), (17, 17)])
async def test_a_servers_error_keeps_its_message_and_data(rig, code, seen_as):
    server = await served(rig)

    async def fail(turn):
        raise RpcError(code, "No luck", {"uri": "file:///a"})

    server.methods["resources/read"] = fail
    reply = await rig.modern().request("resources/read", {"uri": "file:///a"})
    assert (reply.status, reply.error) == (200, {"code": seen_as, "message": "No luck", "data": {"uri": "file:///a"}})


@pytest.mark.parametrize("own", [0, -1, "7", "", 2**70])
async def test_ids_and_progress_tokens_are_minted_for_the_server_and_restored_for_the_client(rig, own):
    server = await served(rig)
    server.release.set()
    reply = await rig.modern().call("hang", request_id=own, meta={"progressToken": own})
    progress, response = reply.messages
    assert [repr(progress["params"]["progressToken"]), repr(response["id"])] == [repr(own)] * 2
    sent = server.got("tools/call")[0].message
    assert sent["id"] == sent["params"]["_meta"]["progressToken"] != own


async def test_progress_reaches_only_a_call_that_asked_for_it(rig):
    server = await served(rig)

    @server.tool
    async def work(turn):
        await turn.notify(PROGRESS, {"progressToken": "nobody's", "progress": 9})
        await turn.notify(PROGRESS, {"progressToken": token_of(turn), "progress": 1, "total": 2, "message": "half"})
        return text("done")

    asked = await rig.modern().call("work", meta={"progressToken": "p"})
    assert asked.notified(PROGRESS) == [{"progressToken": "p", "progress": 1, "total": 2, "message": "half"}]
    assert (await rig.modern().call("work")).notified(PROGRESS) == []


async def test_each_request_chooses_its_own_log_level(rig):
    server = await served(rig)

    @server.tool
    async def chatter(turn):
        for level in ("debug", "warning", "error"):
            await turn.notify(LOG, {"level": level, "data": level})
        return text("done")

    async def heard(level):
        reply = await rig.modern().call("chatter", meta={f"{META}logLevel": level} if level else None)
        return [line["data"] for line in reply.notified(LOG)]

    assert await heard("warning") == ["warning", "error"]
    assert await heard("debug") == ["debug", "warning", "error"]
    assert await heard("error") == ["error"]
    assert await heard(None) == []
    assert [item.message["params"]["level"] for item in server.got("logging/setLevel")] == ["warning", "debug"]


async def test_under_none_a_hang_up_cancels_the_call_and_its_session_is_never_used_again(rig):
    server = await served(rig, settings={"sessions.state": "none"})
    (await hanging(rig.modern())).hang_up()
    await until(lambda: not server.sessions)
    assert server.got(CANCELLED)[0].message["params"]["requestId"] == server.got("tools/call")[0].message["id"]
    assert (await rig.modern().call("where")).text == "s2"


async def test_the_status_is_held_for_15_seconds_and_then_errors_travel_in_the_stream(rig):
    server = await served(rig)

    @server.tool
    async def slow(turn):
        await server.release.wait()
        await turn.ask("roots/list")
        return text("no roots", isError=True)

    opening = asyncio.create_task(rig.modern().open("tools/call", {"name": "slow"}))
    await until(lambda: server.runs["slow"])
    await rig.clock.advance(14.9)
    assert not opening.done()
    await rig.clock.advance(0.2)
    reply = await opening
    assert (reply.status, reply.headers["X-Accel-Buffering"]) == (200, "no")
    assert (await next_line(reply)).startswith(b":")
    server.release.set()
    assert (await reply.end()).error["code"] == -32021


async def test_a_silent_server_ends_the_call(rig):
    server = await served(rig, settings={"timeouts.silence": 5})
    reply = await hanging(rig.modern())
    await rig.clock.advance(6)
    assert "timeouts.silence" in (await reply.end()).error["message"]
    await until(lambda: server.got(CANCELLED))


async def test_a_call_whose_connection_breaks_is_not_sent_again(rig):
    server = await served(rig)

    @server.tool
    async def pay(turn):
        turn.drop()
        return text("paid")

    assert refusal(await rig.modern().call("pay")) == (200, -32603, "outcome_unknown")
    assert server.runs["pay"] == 1


async def test_a_call_to_a_session_that_the_server_forgot_runs_once_on_a_new_one(rig):
    server = await served(rig, settings={"sessions.state": "none"})
    await rig.modern().call("where")
    server.sessions.clear()
    assert (await rig.modern().call("where")).text == "s2"
    assert server.runs["where"] == 2


async def test_an_unreachable_server_is_named_as_the_cause(rig):
    with dead_url() as url:
        await rig.serve(f"{url}?key=hunter2")
        reply = await rig.modern().call("where")
    assert refusal(reply) == (502, -32603, "upstream_unreachable")
    assert "hunter2" not in reply.error["message"]
