"""What official servers put up with in a client."""

import asyncio

import pytest

from tests.faults.pairs import across, reason
from tests.support.scripted_clients import accept, until

JSON_ONLY = {"Accept": "application/json"}


@across(["legacy-http", "modern-http"])
@pytest.mark.parametrize("accept_header", ["application/json", "application/json, text/event-stream;q=0"])
async def test_a_client_that_accepts_only_json_gets_json_after_progress_and_a_long_wait(pair, accept_header):
    client = await pair.start()
    calling = asyncio.ensure_future(client.call("stall", meta={"progressToken": 1}, headers={"Accept": accept_header}))
    (turn,) = await until(lambda: pair.stalled)
    await pair.rig.clock.advance(17)
    turn.go.set()
    reply = await calling
    assert (reply.headers["Content-Type"], reply.text, len(reply.messages)) == ("application/json", "done", 1)


@across(["legacy-http", "modern-http"], ["legacy"])
async def test_such_a_client_is_asked_on_its_get_stream(pair):
    client = await pair.start()
    stream = await client.stream()
    calling = asyncio.ensure_future(client.call("approve", headers=JSON_ONLY))
    await client.answer(await stream.next(), accept(answer="yes"), JSON_ONLY)
    assert (await calling).text == "yes"


@across(["modern-http"], ["legacy"])
async def test_with_no_get_stream_its_question_is_refused_at_once(pair):
    reply = await (await pair.start()).call("approve", headers=JSON_ONLY)
    assert (reason(reply), pair.server.runs["approve"]) == ("question_refused", 1)
    assert "accepts only JSON" in reply.error["message"]


@across(["modern-http"], ["modern"])
async def test_a_subscription_cannot_be_json(pair):
    client = await pair.start()
    assert (await client.request("subscriptions/listen", {"notifications": {}}, headers=JSON_ONLY)).status == 406


@across(["legacy-http", "modern-http"], ["legacy"])
async def test_a_quiet_call_can_be_resumed_after_a_few_seconds(pair):
    started, go = asyncio.Event(), asyncio.Event()

    @pair.server.tool
    async def quiet(turn):
        started.set()
        await go.wait()
        return await pair.server.tools["echo"](turn)

    client = await pair.start()
    opening = asyncio.ensure_future(client.open("tools/call", {"name": "quiet"}))
    await started.wait()
    await pair.rig.clock.advance(5)
    reply = await asyncio.wait_for(opening, 10)
    event = await reply._response.content.readuntil(b"\n\n")
    reply.hang_up()
    go.set()
    resumed = await client.stream(event.decode().partition("id: ")[2].split()[0])
    assert ((await resumed.end()).text, pair.server.runs["quiet"]) == ("hello", 1)


@across(["legacy-http", "modern-http"], ["legacy"])
@pytest.mark.parametrize("form", [str, float])
async def test_an_answer_may_have_its_id_in_another_form_and_a_null_error(pair, form):
    client = await pair.start()
    reply = await client.open("tools/call", {"name": "approve"})
    answer = {"jsonrpc": "2.0", "id": form((await reply.next())["id"]), "result": accept(answer="yes"), "error": None}
    assert (await client.post(answer)).status == 202
    assert (await reply.end()).text == "yes"
