"""Calls in flight, parked calls, rounds, questions, sessions and batches."""

import asyncio

import pytest

from tests.behaviour.auth.parts import AS_ALICE, AS_BOB, KEYS, YES, address, each_server, open_old_stream, tool_server
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import MODERN, form, text

LISTEN = ("subscriptions/listen", {"notifications": {"toolsListChanged": True}})


async def occupy(client, server):
    runs = server.runs["wait"]
    call = asyncio.ensure_future(client.call("wait"))
    await until(lambda: server.runs["wait"] > runs)
    return call


@each_server
@pytest.mark.parametrize(("limit", "status", "for_bob"), [("max_calls_per_caller", 429, 200), ("max_calls", 503, 503)])
async def test_calls_in_flight(rig, revision, limit, status, for_bob):
    await rig.serve(server := await tool_server(rig, revision), KEYS | {f"limits.{limit}": 2})
    alice = rig.modern(headers=AS_ALICE)
    running = [await occupy(alice, server), await occupy(alice, server)]
    refused = await alice.call("hello")
    assert (refused.status, refused.headers["Retry-After"], server.runs["hello"]) == (status, "1", 0)
    assert f"(limits.{limit})" in refused.error["message"]
    assert (await rig.modern(headers=AS_BOB).call("hello")).status == for_bob
    server.release.set()
    await asyncio.gather(*running)
    assert (await alice.call("hello")).text == "hello"


async def test_changing_a_header_brings_no_new_allowance(rig):
    settings = KEYS | {"limits.max_calls_per_caller": 1, "auth.forward_headers": "X-Tenant"}
    await rig.serve(server := await tool_server(rig), settings)
    running = await occupy(rig.modern(headers=AS_ALICE | {"X-Tenant": "one"}), server)
    assert (await rig.modern(headers=AS_ALICE | {"X-Tenant": "two"}).call("hello")).status == 429
    running.cancel()


@each_server
async def test_a_listen_stream_counts_until_its_client_hangs_up(rig, revision):
    await rig.serve(await tool_server(rig, revision), {"limits.max_calls": 1})
    stream = await rig.modern().open(*LISTEN)
    assert (await rig.modern().open(*LISTEN)).status == 503
    stream.hang_up()
    await until(lambda: rig.gateway.routes["default"].observer.in_flight == 0)
    assert (await rig.modern().call("hello")).text == "hello"


@each_server
async def test_a_retry_passes_a_full_gateway(rig, revision):
    most = 1 if revision == MODERN else 2  # only a legacy server's call stays in flight between rounds
    await rig.serve(server := await tool_server(rig, revision), {"limits.max_calls": most})
    client = rig.modern()
    asked = await client.call("deploy")
    running = await occupy(client, server)
    assert (await client.call("hello")).status == 503
    assert (await client.retry(asked, YES)).text == "yes"
    running.cancel()


@each_server
async def test_answers_and_cancellations_pass_a_full_gateway(rig, revision):
    await rig.serve(await tool_server(rig, revision), {"limits.max_calls": 1})
    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "deploy"})
    question = await reply.next()
    refused = await client.call("hello")
    assert (refused.status, refused.error["data"]["reason"]) == (200, "call_limit")
    assert (await client.stream()).status == 200
    await client.answer(question, accept(answer="yes"))
    assert (await reply.end()).text == "yes"
    await (await client.open("tools/call", {"name": "deploy"}, request_id=5)).next()
    await client.notify("notifications/cancelled", {"requestId": 5})
    await until(lambda: rig.gateway.routes["default"].observer.in_flight == 0)
    assert (await client.call("hello")).text == "hello"


@pytest.mark.parametrize(("limit", "bob_may"), [("max_parked_per_caller", True), ("max_parked", False)])
async def test_parked_calls(rig, limit, bob_may):
    await rig.serve(await tool_server(rig), KEYS | {f"limits.{limit}": 1})
    alice = rig.modern(headers=AS_ALICE)
    asked = await alice.call("deploy")
    assert f"(limits.{limit})" in (await alice.call("deploy")).error["message"]
    assert ("result" in (await rig.modern(headers=AS_BOB).call("deploy")).messages[-1]) == bob_may
    assert (await alice.retry(asked, YES)).text == "yes"
    assert (await alice.call("deploy")).result["resultType"] == "input_required"


async def test_rounds_of_a_legacy_server(rig):
    await rig.serve(server := await rig.server(), {"limits.max_rounds": 2})

    @server.tool
    async def endless(turn):
        while "result" in await turn.ask("elicitation/create", form()):
            pass
        return text("refused")

    client = rig.modern()
    reply = await client.call("endless")
    for _ in range(2):
        reply = await client.retry(reply, dict.fromkeys(reply.result["inputRequests"], YES["answer"]))
    assert "(limits.max_rounds)" in reply.error["message"]


@pytest.mark.parametrize(("at_once", "limit", "asked"), [(1, "max_rounds", 2), (3, "max_questions", 0)])
async def test_rounds_and_questions_of_a_modern_server(rig, at_once, limit, asked):
    await rig.serve(server := await rig.server(MODERN), {f"limits.{limit}": 2})

    @server.tool
    async def endless(turn):
        question = {"method": "elicitation/create", "params": form()}
        return {"resultType": "input_required", "inputRequests": {str(n): question for n in range(at_once)}}

    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "endless"})
    for _ in range(asked):
        await client.answer(await reply.next(), YES["answer"])
    assert f"(limits.{limit})" in (await reply.end()).error["message"]


async def test_a_legacy_servers_surplus_question_is_refused(rig):
    await rig.serve(server := await rig.server(), {"limits.max_questions": 2})

    @server.tool
    async def many(turn):
        await turn.notify("notifications/message", {"level": "debug", "data": "opens the stream"})
        await asyncio.gather(*(turn.ask("elicitation/create", form()) for _ in range(3)))

    await rig.modern().call("many")
    (refusal,) = await until(server.answers)
    assert "(limits.max_questions)" in refusal.message["error"]["message"]


@pytest.mark.parametrize(
    ("limit", "bob_may"), [("max_client_sessions_per_caller", True), ("max_client_sessions", False)]
)
async def test_client_sessions(rig, limit, bob_may):
    await rig.serve(await tool_server(rig), KEYS | {f"limits.{limit}": 1})
    idle = await rig.legacy(headers=AS_ALICE)
    busy = await rig.legacy(headers=AS_ALICE)
    assert (await idle.call("hello")).status == 404
    stream = await busy.stream()
    assert f"(limits.{limit})" in (await rig.legacy(headers=AS_ALICE)).greeting.error["message"]
    assert ("Mcp-Session-Id" in (await rig.legacy(headers=AS_BOB)).headers) == bob_may
    assert (await busy.call("hello")).text == "hello"
    stream.hang_up()


async def test_old_sse_streams_of_one_caller(rig):
    await rig.serve(await tool_server(rig), KEYS | {"limits.max_client_sessions_per_caller": 1})
    streams = [(await open_old_stream(rig, headers))[0] for headers in (AS_ALICE, AS_BOB)]
    assert (await rig.http.get(address(rig, "/sse"), headers=AS_ALICE)).status == 429
    for stream in streams:
        stream.close()


@pytest.mark.parametrize(("limit", "status"), [("max_per_caller", 429), ("max_total", 503)])
async def test_upstream_sessions(rig, limit, status):
    await rig.serve(await tool_server(rig), {"sessions.state": "none", f"sessions.{limit}": 2, "sessions.wait": 0})
    client = rig.modern()
    asked = [await client.call("deploy") for _ in range(2)]
    refused = await client.call("hello")
    assert refused.status == status
    assert f"(sessions.{limit})" in refused.error["message"]
    assert [(await client.retry(each, YES)).text for each in asked] == ["yes", "yes"]


async def test_batches(rig):
    await rig.serve(await tool_server(rig), {"limits.max_batch": 2})
    client = await rig.legacy("2025-03-26")
    pings = [{"jsonrpc": "2.0", "id": number, "method": "ping"} for number in range(3)]
    assert (await client.post(pings[:2])).status == 200
    refused = await (await client.post(pings)).end()
    assert refused.status == 400
    assert "(limits.max_batch)" in refused.error["message"]


async def test_subscriptions(rig):
    await rig.serve(await tool_server(rig), {"limits.max_subscriptions": 1})
    listen = await rig.modern().request(LISTEN[0], {"notifications": {"resourceSubscriptions": ["a:1", "a:2"]}})
    client = await rig.legacy()
    assert (await client.request("resources/subscribe", {"uri": "a:1"})).result == {}
    for refused in (listen, await client.request("resources/subscribe", {"uri": "a:2"})):
        assert "(limits.max_subscriptions)" in refused.error["message"]


async def test_the_oldest_kept_outcome_gives_way_and_is_not_run_again(rig):
    await rig.serve(server := await tool_server(rig), {"limits.max_kept_outcomes": 1})
    client = rig.modern()
    asked = [await client.call("deploy") for _ in range(2)]
    assert [(await client.retry(each, YES)).text for each in (*asked, asked[1])] == ["yes"] * 3
    assert (await client.retry(asked[0], YES)).error["data"]["reason"] == "ended"
    assert server.runs["deploy"] == 2
