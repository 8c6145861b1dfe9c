"""Endings that look like a refusal, though the tool may have run or may still be running."""

import pytest
from aiohttp import web

from tests.behaviour.bridging.helpers import CANCELLED, ELICIT, PROGRESS, YES, hanging, served, token_of
from tests.support.scripted_clients import until
from tests.support.scripted_server import MODERN, RpcError, form


@pytest.mark.parametrize("code", [-32020, -32022])
async def test_a_tool_that_has_reported_progress_is_not_run_again_whatever_its_error(rig, code):
    """A tool that calls another MCP server may pass that server's error on."""
    server = await served(rig, MODERN)

    @server.tool
    async def pay(turn):
        await turn.notify(PROGRESS, {"progressToken": token_of(turn), "progress": 1})
        raise RpcError(code, "From further up")

    reply = await (await rig.legacy()).call("pay", meta={"progressToken": 1})
    assert "error" in reply.messages[-1]
    assert server.runs["pay"] == 1


@pytest.mark.parametrize("status", [500, 502, 504])
async def test_the_late_question_of_a_call_that_a_proxy_gave_up_on_reaches_no_other_call(rig, status):
    server = await served(rig, settings={"sessions.state": "none"})

    @server.tool
    async def slow(turn):
        return web.Response(status=status)

    client = rig.modern()
    assert (await client.call("slow")).error["data"]["reason"] == "outcome_unknown"
    await hanging(client)
    assert server.hanging[0].session.id == "s2"


async def test_an_answer_that_may_have_arrived_is_not_sent_again(rig):
    server = await served(rig)
    client = rig.modern()
    asked = await client.call("deploy")

    async def fail_answers(request, message):
        return web.Response(status=502) if "result" in message else None

    server.intercept = fail_answers
    for _ in range(2):
        assert (await client.retry(asked, YES)).error["data"]["reason"] == "outcome_unknown"
    assert len(server.answers()) == 1


async def test_the_answer_to_a_withdrawn_question_does_not_answer_the_next(rig):
    server = await served(rig)

    @server.tool
    async def fickle(turn):
        await turn.send({"id": "q", "method": ELICIT, "params": form("Delete one file?")})
        await server.release.wait()
        await turn.notify(CANCELLED, {"requestId": "q"})
        await turn.send({"id": "q", "method": ELICIT, "params": form("Delete everything?")})
        await turn.ask("ping")
        server.release.clear()
        await server.release.wait()

    client = rig.modern()
    asked = await client.call("fickle")
    server.release.set()
    await until(lambda: not server.release.is_set())
    (request,) = (await client.retry(asked, YES)).result["inputRequests"].values()
    assert request["params"]["message"] == "Delete everything?"
    assert [answer.message["result"] for answer in server.answers()] == [{}]
