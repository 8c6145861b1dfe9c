"""Approval at a URL, between scripted peers of different eras."""

import asyncio

import pytest

from tests.behaviour.approvals.waiting import HOLD, held_open
from tests.support.scripted_clients import until
from tests.support.scripted_server import MODERN, RpcError, text

COMPLETE = "notifications/elicitation/complete"
ACCEPT = {"action": "accept"}
PARK = 600


def page(number=1):
    return {"mode": "url", "message": "Review it", "url": f"https://review.example/{number}"}


def legacy_page(number=1):
    return page(number) | {"elicitationId": f"case-{number}"}


def consent(asked, answer=ACCEPT):
    return dict.fromkeys(asked.result["inputRequests"], answer)


async def holding(rig, client, asked, answers):
    """A retry, once the gateway holds it open."""
    retrying = asyncio.ensure_future(client.retry(asked, answers))
    await held_open(rig)
    return retrying


async def test_the_retry_is_held_while_a_person_acts(rig):
    server, decided = await rig.server(), asyncio.Event()

    @server.tool
    async def send(turn):
        await turn.ask("elicitation/create", legacy_page())
        await decided.wait()
        await turn.notify(COMPLETE, {"elicitationId": "case-1"})
        return text("sent")

    await rig.serve(server, {"timeouts.silence": 60})
    client = rig.modern()
    asked = await client.call("send")
    assert [request["params"] for request in asked.result["inputRequests"].values()] == [page()]
    retrying = await holding(rig, client, asked, consent(asked))
    for _ in range(3):  # longer than timeouts.silence
        await rig.clock.advance(HOLD)
        empty = await retrying
        assert (empty.result["resultType"], "inputRequests" in empty.result) == ("input_required", False)
        retrying = await holding(rig, client, empty, {})
    decided.set()
    done = await retrying
    assert (done.text, len(done.messages), server.runs) == ("sent", 1, {"send": 1})


async def needing_pages(rig, wanted):
    """The tool fails with -32042 for as long as `wanted` lists pages."""
    server = await rig.server()

    @server.tool
    async def connect(_turn):
        if wanted:
            raise RpcError(-32042, "Sign in first", {"elicitations": [legacy_page(number) for number in wanted]})
        return text("connected")

    await rig.serve(server)
    return server


async def test_error_32042_is_a_round_and_the_call_is_sent_again_after_every_completion(rig):
    wanted = [1, 2]
    server = await needing_pages(rig, wanted)
    client = rig.modern()
    asked = await client.call("connect")
    assert [request["params"] for request in asked.result["inputRequests"].values()] == [page(1), page(2)]
    await server.publish(COMPLETE, {"elicitationId": "case-1"})  # before the retry
    retrying = await holding(rig, client, asked, consent(asked))
    await server.publish(COMPLETE, {"elicitationId": "another"})
    await client.request("tools/list")
    assert server.runs == {"connect": 1}
    wanted.clear()
    await server.publish(COMPLETE, {"elicitationId": "case-2"})
    assert ((await retrying).text, server.runs) == ("connected", {"connect": 2})


async def test_without_a_completion_the_call_is_tried_again_and_only_a_new_url_is_asked(rig):
    wanted = [1]
    server = await needing_pages(rig, wanted)
    client = rig.modern()
    asked = await client.call("connect")
    retrying = await holding(rig, client, asked, consent(asked))
    await rig.clock.advance(HOLD)
    empty = await retrying
    assert "inputRequests" not in empty.result
    await held_open(rig)
    assert server.runs == {"connect": 2}
    wanted.append(2)
    await rig.clock.advance(HOLD)
    asked = await client.retry(empty)
    assert [request["params"] for request in asked.result["inputRequests"].values()] == [page(2)]


async def test_a_page_that_is_never_finished_ends_the_call(rig):
    await needing_pages(rig, [1])
    client = rig.modern()
    asked = await client.call("connect")
    retrying = await holding(rig, client, asked, consent(asked))
    await rig.clock.advance(PARK)
    assert (await client.retry(await retrying)).error["data"]["reason"] == "expired"


@pytest.mark.parametrize("action", ["decline", "cancel"])
async def test_a_refused_page_ends_the_call(rig, action):
    server = await needing_pages(rig, [1])
    client = rig.modern()
    asked = await client.call("connect")
    refused = await client.retry(asked, consent(asked, {"action": action}))
    assert (refused.error["data"]["reason"], server.runs) == ("url_not_accepted", {"connect": 1})


async def test_an_unanswered_page_never_sends_the_call_again(rig):
    server = await needing_pages(rig, [1])
    client = rig.modern()
    asked = await client.call("connect")
    await server.publish(COMPLETE, {"elicitationId": "case-1"})
    await rig.clock.advance(PARK + 1)
    assert (await client.retry(asked, consent(asked))).error["data"]["reason"] == "expired"
    assert server.runs == {"connect": 1}


async def test_error_32042_for_other_clients(rig):
    await needing_pages(rig, [1])
    lacking = await rig.modern({"elicitation": {"form": {}}}).call("connect")
    assert (lacking.status, lacking.error["data"]) == (400, {"requiredCapabilities": {"elicitation": {"url": {}}}})
    assert (await (await rig.legacy()).call("connect")).error["data"] == {"elicitations": [legacy_page()]}


async def test_error_32042_without_a_url_is_an_ordinary_error(rig):
    server = await rig.server()

    @server.tool
    async def connect(_turn):
        raise RpcError(-32042, "Sign in first", {"elicitations": [{"message": "Where?"}]})

    await rig.serve(server)
    error = (await rig.modern().call("connect")).error
    assert (error["code"], error["data"]["originalCode"]) == (-32603, -32042)


async def repeating(rig, pending):
    """A modern server that repeats the first page in `pending`, and has its result when there is none."""
    server = await rig.server(MODERN)

    @server.tool
    async def send(turn):
        if turn.params.get("inputResponses", {}).get("review", ACCEPT) != ACCEPT:
            return text("not sent")
        if not pending:
            return text("sent")
        request = {"method": "elicitation/create", "params": page(pending[0])}
        return {"resultType": "input_required", "inputRequests": {"review": request}, "requestState": "case"}

    await rig.serve(server, {"limits.max_rounds": 2})
    return server


async def test_a_legacy_client_consents_once_for_each_url_and_hears_of_completion_before_the_result(rig):
    pending = [1, 2]
    server = await repeating(rig, pending)
    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "send"})
    ids = []
    for number in (1, 2):
        question = await reply.next()
        ids.append(question["params"].pop("elicitationId"))
        assert question["params"] == page(number)
        enough = server.runs["send"] + 3
        await client.answer(question, ACCEPT)
        await until(lambda: server.runs["send"] >= enough)  # noqa: B023
        pending.pop(0)
        assert await reply.next() == {"jsonrpc": "2.0", "method": COMPLETE, "params": {"elicitationId": ids[-1]}}
    assert ((await reply.end()).text, len(reply.messages), len(set(ids))) == ("sent", 5, 2)
    for retry in server.got("tools/call")[1:]:
        assert (retry.message["params"]["inputResponses"], retry.message["params"]["requestState"]) == (
            {"review": ACCEPT},
            "case",
        )


async def test_a_declined_url_gets_no_completion(rig):
    await repeating(rig, [1])
    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "send"})
    await client.answer(await reply.next(), {"action": "decline"})
    assert ((await reply.end()).text, reply.notified(COMPLETE)) == ("not sent", [])


async def test_a_repeated_url_has_a_deadline(rig):
    server = await repeating(rig, [1])
    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "send"})
    await client.answer(await reply.next(), ACCEPT)
    await until(lambda: server.runs["send"] > 1)
    await rig.clock.advance(PARK)
    assert (await reply.end()).error["data"]["reason"] == "expired"


@pytest.mark.parametrize("revision", ["2025-11-25", "2025-06-18"])
async def test_a_client_without_url_mode_is_declared_so_and_never_gets_a_form(rig, revision):
    server = await repeating(rig, [1])
    reply = await (await rig.legacy(revision, {"elicitation": {}})).call("send")
    declared = server.got("tools/call")[0].message["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"]
    assert declared == {"elicitation": {"form": {}}}
    assert (len(reply.messages), reply.error["data"]) == (1, {"requiredCapabilities": {"elicitation": {"url": {}}}})
