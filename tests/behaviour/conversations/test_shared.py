"""`sessions.state: shared`: one session for all callers, and still nothing reaches another caller."""

import asyncio

import pytest

from gateway.config.values import ConfigError
from tests.behaviour.bridging.helpers import ALICE, BOB, LOG, UPDATED, YES, hanging, said, served, stdio_server
from tests.behaviour.conversations.helpers import restart, where
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import CAPABILITIES, RpcError, form, text

SHARED = {"sessions.state": "shared"}


async def test_callers_of_both_eras_use_one_session_and_each_is_told_of_its_loss(rig):
    server = await served(rig, settings=SHARED | {"public_url": "https://mcp.example"})
    clients = [rig.modern({}, ALICE), rig.modern(headers=BOB), rig.modern(), await rig.legacy("2025-03-26")]
    assert [await where(client) for client in clients] == ["s1"] * 4
    assert clients[3].greeting.result["protocolVersion"] == "2025-03-26"
    await restart(server)
    assert [await where(client) for client in clients * 2] == ["lost"] * 4 + ["s2"] * 4


async def test_a_client_with_forms_is_asked_although_the_first_had_none(rig):
    server = await served(rig, settings=SHARED)
    await where(rig.modern({}, ALICE))
    assert "elicitation" in server.sessions["s1"].handshake["capabilities"]
    bob = rig.modern(headers=BOB)
    assert (await bob.retry(await bob.call("deploy", {"on_get": True}), YES)).text == "yes"
    legacy = await rig.legacy()
    reply = await legacy.open("tools/call", {"name": "deploy", "arguments": {"on_get": True}})
    await legacy.answer(await reply.next(), accept(answer="legacy"))
    assert (await reply.end()).text == "legacy"


@pytest.mark.slow
async def test_a_loose_question_is_never_given_to_one_caller_while_anothers_call_waits(rig):
    server = await served(rig, settings=SHARED)
    alice, bob = rig.modern(headers=ALICE), rig.modern(headers=BOB)
    parked = await alice.call("deploy", {"on_get": True, "message": "Alice's"})
    asking = asyncio.create_task(bob.call("deploy", {"on_get": True, "message": "Bob's"}))
    await until(lambda: len(server.sessions["s1"].answers) == 2)
    await server.sessions["s1"].ask("ping")
    assert not asking.done()
    assert (await alice.retry(parked, YES)).text == "yes"
    assert (await asking).result["inputRequests"]["answer"]["params"]["message"] == "Bob's"


@pytest.mark.parametrize(("first", "heard"), [(ALICE, []), (BOB, ["late"])], ids=["another caller", "the same"])
async def test_a_loose_log_line_is_dropped_once_it_may_be_another_callers(rig, first, heard):
    server = await served(rig, settings=SHARED)
    await where(await rig.legacy(headers=first))
    running = await hanging(await rig.legacy(headers=BOB))
    await server.sessions["s1"].send({"method": LOG, "params": {"level": "error", "data": "late"}})
    await server.sessions["s1"].ask("ping")
    server.release.set()
    assert [line["data"] for line in (await running.end()).notified(LOG)] == heard


async def test_the_completion_of_a_url_elicitation_reaches_its_own_legacy_client(rig):
    server, complete = await served(rig, settings=SHARED), "notifications/elicitation/complete"

    @server.tool
    async def connect(turn):
        page = {"mode": "url", "message": "Sign in", "url": "https://review.example/", "elicitationId": "alices"}
        raise RpcError(-32042, "Sign in first", {"elicitations": [page]})

    with_urls = {"elicitation": {"url": {}}}
    alice, bob = [await rig.legacy(capabilities=with_urls, headers=caller) for caller in (ALICE, BOB)]
    stream = await alice.stream()
    assert (await alice.call("connect")).error["code"] == -32042
    running = await hanging(bob)
    await server.publish(complete, {"elicitationId": "alices"})
    await server.sessions["s1"].ask("ping")
    server.release.set()
    assert (await running.end()).notified(complete) == []
    assert (await stream.next())["params"] == {"elicitationId": "alices"}


async def test_the_only_session_is_never_closed_for_being_idle(rig):
    await served(rig, settings=SHARED | {"sessions.max_total": 1})
    await where(alice := rig.modern(headers=ALICE))
    await rig.clock.advance(7 * 24 * 3600)
    assert [await where(client) for client in (rig.modern(headers=BOB), await rig.legacy(), alice)] == ["s1"] * 3


async def test_legacy_clients_keep_their_own_log_levels_and_subscriptions(rig):
    server = await served(rig, settings=SHARED)

    @server.tool
    async def talk(turn):
        for level in ("debug", "error"):
            await turn.notify(LOG, {"level": level, "data": level})
        return text("said")

    clients = {"debug": await rig.legacy(), "error": await rig.legacy()}
    streams = {name: await client.stream() for name, client in clients.items()}
    for name, client in clients.items():
        await client.request("logging/setLevel", {"level": name})
        for uri in (f"note://{name}", "note://both"):
            assert (await client.request("resources/subscribe", {"uri": uri})).result == {}
    heard = [[line["level"] for line in (await client.call("talk")).notified(LOG)] for client in clients.values()]
    assert heard == [["debug", "error"], ["error"]]
    await clients["debug"].request("resources/unsubscribe", {"uri": "note://both"})
    assert "note://both" in server.sessions["s1"].subscriptions
    for uri in ("note://both", "note://debug"):
        await server.publish(UPDATED, {"uri": uri})
    assert [(await stream.next())["params"]["uri"] for stream in streams.values()] == ["note://debug", "note://both"]


async def test_a_legacy_clients_task_and_its_questions_are_its_own(rig):
    server = await served(rig, settings=SHARED)
    server.capabilities = CAPABILITIES | {"tasks": {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}}
    task = {"taskId": "t1", "status": "working", "createdAt": "2026-01-01T00:00:00Z", "ttl": None}

    async def answer_with(value):
        return value

    server.tools["start"] = lambda turn: answer_with({"task": task})
    server.methods["tasks/get"] = lambda turn: answer_with(task)
    server.methods["tasks/list"] = lambda turn: answer_with({"tasks": [task]})
    owner, other = await rig.legacy(), await rig.legacy()
    stream = await owner.stream()
    await owner.request("tools/call", {"name": "start", "task": {}})
    assert [(await client.request("tasks/list")).result["tasks"] for client in (owner, other)] == [[task], []]
    assert (await owner.request("tasks/get", {"taskId": "t1"})).result == task
    for method in ("tasks/get", "tasks/cancel", "tasks/result"):
        assert (await other.request(method, {"taskId": "t1"})).error["code"] == -32602
    related = {"_meta": {"io.modelcontextprotocol/related-task": {"taskId": "t1"}}}
    asking = asyncio.create_task(server.sessions["s1"].ask("elicitation/create", form() | related))
    await owner.answer(await stream.next(), accept(answer="mine"))
    assert said(await asking) == "mine"


async def test_it_cannot_be_set_where_each_caller_brings_its_own_variables(rig):
    with pytest.raises(ConfigError, match=r"auth\.header_env"):
        await rig.serve(stdio_server("legacy"), SHARED | {"auth.header_env": {"X-Token": "TOKEN"}})
