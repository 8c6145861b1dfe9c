"""Which upstream session a call gets under `sessions.state: none`. The tool `where` names it."""

import asyncio

import pytest

from tests.behaviour.bridging.helpers import ALICE, BOB, ELICIT, LOG, YES, drop_sessions, hanging, idle, refusal
from tests.behaviour.bridging.helpers import served as served_in_any_mode
from tests.support.scripted_clients import META, accept, until
from tests.support.scripted_server import form, text


def served(rig, settings=None):
    return served_in_any_mode(rig, settings={"sessions.state": "none"} | (settings or {}))


async def where(rig, *arguments, **options):
    return (await rig.modern(*arguments, **options).call("where")).text


async def test_sessions_are_kept_apart_by_credentials_and_capabilities_but_not_by_client_info(rig):
    await served(rig)
    assert [await where(rig, headers=who) for who in (ALICE, BOB, None, ALICE, None)] == ["s1", "s2", "s3", "s1", "s3"]
    assert await where(rig, {"sampling": {}, "roots": {}}) == await where(rig, {"roots": {}, "sampling": {}}) == "s4"
    other = {f"{META}clientInfo": {"name": "other", "version": "1"}}
    assert (await rig.modern().call("where", meta=other)).text == "s3"


async def test_every_forwarded_header_is_part_of_the_caller(rig):
    server = await served(rig, settings={"auth.forward_headers": ["Authorization", "X-Tenant"]})
    tenants = [ALICE | {"X-Tenant": name, "X-Other": "kept back"} for name in "aba"]
    assert [await where(rig, headers=headers) for headers in tenants] == ["s1", "s2", "s1"]
    sent = server.got("tools/call")[1].headers
    assert (sent["Authorization"], sent["X-Tenant"], sent.get("X-Other")) == ("Bearer alice", "b", None)


@pytest.mark.parametrize(
    ("settings", "headers", "second"),
    [
        ({}, {}, "s1"),
        ({}, {"Forwarded": "for=_hidden"}, "s2"),
        ({}, {"Via": "1.1 proxy"}, "s2"),
        ({}, {"X-Real-IP": "192.0.2.1"}, "s2"),
        ({}, {"X-Forwarded-Proto": "https"}, "s2"),
        ({"public_url": "https://mcp.example"}, {}, "s2"),
        ({"sessions.anonymous": "isolated"}, {}, "s2"),
        ({"sessions.anonymous": "shared", "public_url": "https://mcp.example"}, {}, "s1"),
    ],
    ids=str,
)
async def test_requests_with_no_credentials_share_a_session_only_when_local(rig, settings, headers, second):
    await served_in_any_mode(rig, settings=settings)
    assert [await where(rig, headers=headers), await where(rig, headers=headers)] == ["s1", second]


async def test_a_strangers_state_belongs_to_its_holder_and_the_session_ends_with_the_call(rig):
    server = await served(rig, settings={"sessions.anonymous": "isolated"})
    asked = await rig.modern({"elicitation": {}, "roots": {}}).call("deploy")
    assert (await rig.modern().retry(asked, YES)).text == "yes"
    await until(lambda: not server.sessions)
    assert (await rig.modern().retry(asked, YES)).text == "yes"


async def test_the_get_stream_opens_before_the_first_call(rig):
    server = await served(rig)
    await where(rig)
    steps = [item.message.get("method", item.verb) for item in server.received]
    assert steps == ["server/discover", "initialize", "GET", "notifications/initialized", "tools/call"]


async def test_a_parked_call_holds_its_session_alone_and_the_latest_used_is_taken_next(rig):
    await served(rig)
    client = rig.modern()
    asked = await client.call("deploy")
    assert await where(rig) == "s2"
    await client.retry(asked, YES)
    assert await where(rig) == "s1"


async def test_questions_on_the_get_stream_reach_their_own_calls(rig):
    server = await served(rig)
    client, names = rig.modern(), [f"call {number}" for number in range(8)]
    asked = await asyncio.gather(*(client.call("deploy", {"message": n, "on_get": True}, request_id=1) for n in names))
    for name, reply in reversed(list(zip(names, asked, strict=True))):
        assert reply.result["inputRequests"]["answer"]["params"]["message"] == name
        assert (await client.retry(reply, {"answer": accept(answer=name)})).text == name
    assert server.runs["deploy"] == 8


@pytest.mark.parametrize(("cap", "status"), [("sessions.max_per_caller", 429), ("sessions.max_total", 503)])
async def test_at_a_cap_a_call_waits_briefly_and_is_then_refused(rig, cap, status):
    server = await served(rig, settings={cap: 2})
    client = rig.modern()
    await client.call("deploy")
    await client.call("deploy")
    third = asyncio.create_task(client.call("where"))
    await until(lambda: rig.clock.has_timer(5))
    await rig.clock.advance(5)
    reply = await third
    assert refusal(reply) == (status, -32603, "session_cap")
    assert cap in reply.error["message"]
    assert "Retry-After" in reply.headers
    assert server.runs["where"] == 0


async def test_a_waiting_call_takes_the_session_that_comes_free(rig):
    await served(rig, settings={"sessions.max_per_caller": 1})
    client = rig.modern()
    asked = await client.call("deploy")
    waiting = asyncio.create_task(where(rig))
    await until(lambda: rig.clock.has_timer(5))
    assert await where(rig, headers=BOB) == "s2"
    await client.retry(asked, YES)
    assert await waiting == "s1"


async def test_at_a_cap_the_longest_idle_session_is_evicted_and_never_a_parked_one(rig):
    server = await served(rig, settings={"sessions.max_total": 3})
    asked = await rig.modern().call("deploy")
    await where(rig, headers=ALICE)
    await where(rig, headers=BOB)
    assert await where(rig, headers={"Authorization": "Bearer carol"}) == "s4"
    assert list(server.sessions) == ["s1", "s3", "s4"]
    assert (await rig.modern().retry(asked, YES)).text == "yes"


async def test_an_idle_session_is_closed_and_use_puts_that_off(rig):
    server = await served(rig)
    await where(rig, headers=ALICE)
    await where(rig, headers=BOB)
    await rig.clock.advance(599)
    await where(rig, headers=BOB)
    await rig.clock.advance(2)
    await until(lambda: list(server.sessions) == ["s2"])
    await rig.clock.advance(600)
    await until(lambda: not server.sessions)


async def test_a_cap_of_one_keeps_its_session_for_its_caller_and_says_so(rig):
    await served(rig, settings={"sessions.max_total": 1, "sessions.wait": 0})
    await where(rig)
    await rig.clock.advance(86_400)
    assert await where(rig) == "s1"
    for other in (rig.modern(headers=BOB), rig.modern({})):
        assert "sessions.max_total is 1" in (await other.call("where")).error["message"]


async def test_lists_and_ui_reads_do_not_wait_behind_a_parked_call(rig):
    server = await served(rig, settings={"sessions.max_total": 1})

    async def read(turn):
        return {"contents": [{"uri": turn.params["uri"], "text": turn.session.id}]}

    server.methods["resources/read"] = read
    client = rig.modern()
    asked = await client.call("deploy")
    assert len((await client.request("tools/list")).result["tools"]) == 3
    assert (await client.request("resources/read", {"uri": "ui://form"})).result["contents"][0]["text"] == "s1"
    assert (await client.retry(asked, YES)).text == "yes"


async def test_multiplexed_calls_share_a_session_and_ask_on_their_own_streams(rig):
    server = await served(rig, settings={"sessions.multiplex": True})
    client = rig.modern()
    first, second = await client.call("deploy"), await client.call("deploy")
    assert (await client.retry(second, {"answer": accept(answer="second")})).text == "second"
    assert (await client.retry(first, {"answer": accept(answer="first")})).text == "first"
    assert list(server.sessions) == ["s1"]


async def test_a_multiplexed_question_that_names_no_call_names_its_candidates(rig):
    server = await served(rig, settings={"sessions.multiplex": True})
    await hanging(rig.modern())
    asking = asyncio.create_task(rig.modern().call("deploy", {"on_get": True}))
    await until(lambda: server.sessions["s1"].answers)
    await server.sessions["s1"].ask("ping")
    await rig.clock.advance(1)
    assert (await asking).result["inputRequests"]["answer"]["params"]["message"].endswith('"hang", "deploy".')


async def test_only_the_listed_tools_are_multiplexed(rig):
    await served(rig, settings={"sessions.multiplex": ["han*", "where"]})
    await hanging(rig.modern())
    assert await where(rig) == "s1"
    asked = await rig.modern().call("deploy", {"on_get": True})
    assert (await rig.modern().retry(asked, YES)).text == "yes"


async def test_the_late_question_of_a_cancelled_call_does_not_pass_for_that_of_the_call_beside_it(rig):
    server = await served(rig, settings={"sessions.multiplex": True})
    gone, stays = await hanging(rig.modern()), await hanging(rig.modern())
    gone.hang_up()
    await until(lambda: len(server.hanging) == 1)
    await rig.clock.advance(60)
    asking = asyncio.create_task(server.sessions["s1"].ask(ELICIT, form()))
    assert (await stays.end()).result["inputRequests"]["answer"]["params"]["message"].endswith("(cancelled).")
    asking.cancel()


async def test_a_log_line_on_the_get_stream_reaches_only_the_call_that_holds_the_session(rig):
    server = await served(rig)
    replies = [
        await rig.modern().open("tools/call", {"name": "hang"}, meta={"progressToken": 1, f"{META}logLevel": "info"})
        for _ in range(2)
    ]
    for session in ("s2", "s1"):
        await server.sessions[session].send({"method": LOG, "params": {"level": "info", "data": session}})
    for reply, session in zip(replies, ("s1", "s2"), strict=True):
        await reply.next()
        assert (await reply.next())["params"]["data"] == session


async def test_outside_any_call_ping_is_answered_and_questions_are_refused(rig):
    server = await served(rig)
    await where(rig)
    await idle(rig)
    session = server.sessions["s1"]
    assert (await session.ask("ping"))["result"] == {}
    assert "error" in await session.ask(ELICIT, form())
    assert "error" in await session.ask("roots/list")
    assert await where(rig) == "s1"


async def test_roots_asked_outside_any_call_are_put_to_the_next_call_before_it_is_forwarded(rig):
    server = await served(rig)
    client, roots = rig.modern({"roots": {}}), {"roots": [{"uri": "file:///project"}]}
    await client.request("tools/list")
    session = server.sessions["s1"]
    asking = asyncio.create_task(session.ask("roots/list"))
    await until(lambda: session.answers)
    await session.ask("ping")
    assert "tools" in (await client.request("tools/list")).result
    asked = await client.call("where")
    assert (asked.result["inputRequests"]["roots_1"]["method"], server.runs["where"]) == ("roots/list", 0)
    assert (await client.retry(asked, {"roots_1": roots})).text == "s1"
    assert (await asking)["result"] == roots


async def test_a_server_without_sessions_sees_no_request_id_twice_and_can_ask(rig):
    server = await served(rig)
    drop_sessions(server)
    client = rig.modern()
    first, second = await client.call("deploy"), await client.call("deploy")
    assert (await client.retry(second, {"answer": accept(answer="second")})).text == "second"
    assert (await client.retry(first, {"answer": accept(answer="first")})).text == "first"
    assert len({item.message["id"] for item in server.got("tools/call")}) == 2
    assert not any("Mcp-Session-Id" in item.headers for item in server.received)


async def test_a_server_without_sessions_that_loses_the_answer_does_not_hang_the_call(rig):
    server = await served(rig)
    drop_sessions(server)

    @server.tool
    async def deaf(turn):
        await turn.ask(ELICIT, form())
        await server.release.wait()
        return text("never")

    client = rig.modern()
    retry = asyncio.create_task(client.retry(await client.call("deaf"), YES))
    await until(lambda: rig.clock.has_timer(30))
    await rig.clock.advance(30)
    assert "run it with sessions" in (await retry).error["message"]
