"""A modern server's input rounds, as real requests to a legacy client."""

import pytest

from tests.behaviour.bridging.helpers import CANCELLED, ELICIT, SAMPLE, SAMPLED, input_required, served
from tests.support.scripted_clients import EVERYTHING, accept
from tests.support.scripted_server import MODERN, form, text


async def server_that_returns(rig, *results, settings=None):
    """Its tool `next` gives the results in turn, and then the last one for ever."""
    server = await served(rig, MODERN, settings)

    async def in_turn(turn):
        return results[min(server.runs["next"], len(results)) - 1]

    server.tools["next"] = in_turn
    return server


def retries(server):
    calls = [item.message["params"] for item in server.got("tools/call")]
    return [{name: call[name] for name in ("requestState", "inputResponses") if name in call} for call in calls[1:]]


async def test_each_retry_has_the_exact_state_and_only_its_own_rounds_answers(rig):
    state = ' é\u0000"\n\U0001f600 '
    server = await server_that_returns(
        rig,
        input_required(state, who=(ELICIT, form()), think=("sampling/createMessage", SAMPLE), at=("roots/list", {})),
        input_required(who=(ELICIT, form("Again?"))),
        text("done"),
    )
    client = await rig.legacy(capabilities=EVERYTHING | {"roots": {}})
    reply = await client.open("tools/call", {"name": "next", "arguments": {"n": 1}})
    who, think, at = [await reply.next() for _ in range(3)]
    for question, answer in [(at, {"roots": []}), (think, SAMPLED), (who, accept(answer="me"))]:
        await client.answer(question, answer)
    again = await reply.next()
    await client.answer(who, accept(answer="an old question's"))
    await client.answer(again, {"action": "decline"})
    assert (await reply.end()).result == text("done")
    assert retries(server) == [
        {"requestState": state, "inputResponses": {"who": accept(answer="me"), "think": SAMPLED, "at": {"roots": []}}},
        {"inputResponses": {"who": {"action": "decline"}}},
    ]
    assert [item.message["params"]["arguments"] for item in server.got("tools/call")] == [{"n": 1}] * 3
    assert len({item.message["id"] for item in server.got("tools/call")}) == 3


async def test_only_the_first_answer_of_the_session_that_was_asked_counts(rig):
    server = await served(rig, MODERN)
    client, other = await rig.legacy(), await rig.legacy()
    reply = await client.open("tools/call", {"name": "deploy"})
    question = await reply.next()
    await other.answer(question, accept(answer="the other session's"))
    await client.answer(question, accept(answer="first"))
    await client.answer(question, accept(answer="second"))
    assert (await reply.end()).text == "first"
    assert len(retries(server)) == 1


async def test_a_retry_goes_with_the_answers_credentials(rig):
    server = await served(rig, MODERN)
    client = await rig.legacy(headers={"Authorization": "Bearer old"})
    reply = await client.open("tools/call", {"name": "deploy"})
    await client.answer(await reply.next(), accept(answer="yes"), {"Authorization": "Bearer new"})
    await reply.end()
    assert [item.headers["Authorization"] for item in server.got("tools/call")] == ["Bearer old", "Bearer new"]


async def test_rounds_with_nothing_to_ask_are_repeated_by_the_gateway(rig):
    server = await server_that_returns(rig, input_required("a"), input_required(""), text("done"))
    assert len((await (await rig.legacy()).call("next")).messages) == 1
    assert retries(server) == [{"requestState": "a"}, {"requestState": ""}]


async def test_rounds_with_nothing_to_ask_have_a_deadline(rig):
    server = await served(rig, MODERN)

    @server.tool
    async def never_ready(turn):
        await rig.clock.advance(0 if server.runs["never_ready"] < 3 else 601)
        return input_required("wait")

    assert (await (await rig.legacy()).call("never_ready")).error["data"]["reason"] == "expired"
    assert server.runs["never_ready"] == 3


@pytest.mark.parametrize("result", [input_required(), input_required() | {"inputRequests": {"a": 5}}], ids=str)
async def test_a_round_that_makes_no_sense_is_an_error(rig, result):
    await server_that_returns(rig, result)
    assert (await (await rig.legacy()).call("next")).error["data"]["reason"] == "malformed_response"


@pytest.mark.parametrize(
    "response", [{"error": {"code": -1, "message": "No"}}, {"result": {"action": "maybe"}}, {"result": 5}], ids=str
)
async def test_a_refused_or_malformed_answer_ends_the_call_with_no_retry(rig, response):
    server = await served(rig, MODERN)
    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "deploy"})
    await client.post({"jsonrpc": "2.0", "id": (await reply.next())["id"], **response})
    assert (await reply.end()).error["data"]["reason"] == "question_refused"
    assert retries(server) == []


async def test_a_client_is_not_asked_what_it_did_not_declare(rig):
    server = await served(rig, MODERN)
    reply = await (await rig.legacy(capabilities={})).call("deploy")
    assert (reply.status, len(reply.messages)) == (200, 1)
    assert "elicitation" in reply.error["message"]
    assert retries(server) == []


@pytest.mark.parametrize("ending", ["expiry", "cancellation"])
async def test_the_question_of_a_call_that_ended_is_withdrawn_and_a_late_answer_does_nothing(rig, ending):
    server = await served(rig, MODERN)
    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "deploy"}, request_id=1)
    question = await reply.next()
    await (rig.clock.advance(601) if ending == "expiry" else client.notify(CANCELLED, {"requestId": 1}))
    await reply.end()
    assert reply.notified(CANCELLED) == [{"requestId": question["id"]}]
    assert ("error" in reply.messages[-1]) == (ending == "expiry")
    assert (await client.answer(question, accept(answer="yes"))).status == 202
    await client.call("where")
    assert server.runs["deploy"] == 1
