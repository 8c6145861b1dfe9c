"""A legacy server's questions, as rounds of `input_required`."""

import asyncio

import pytest
from aiohttp import web

from tests.behaviour.bridging.helpers import (
    ALICE,
    CANCELLED,
    ELICIT,
    PROGRESS,
    SAMPLE,
    SAMPLED,
    YES,
    refusal,
    said,
    served,
    token_of,
)
from tests.support.scripted_clients import EVERYTHING, accept, until
from tests.support.scripted_server import RpcError, form, text

SPENT = (400, -32602, "spent")
# Long enough that questions which the server sends together go out together on a loaded machine too.
PATIENT = {"timeouts.question_window": 0.3}


def keys(reply):
    return list(reply.result["inputRequests"])


async def two_questions(rig):
    server = await served(rig, settings=PATIENT)

    @server.tool
    async def both(turn):
        await turn.write(b": open\n\n")
        answers = await asyncio.gather(*(turn.ask(ELICIT, form("Sure?", field)) for field in "ab"))
        return text(" ".join(answer["result"]["action"] for answer in answers))

    return server, await rig.modern().call("both")


@pytest.mark.parametrize("on_get", [False, True], ids=["own stream", "GET stream and a JSON reply"])
@pytest.mark.parametrize(
    ("method", "params", "result"),
    [
        ("tools/call", {"name": "t"}, text("done")),
        ("prompts/get", {"name": "p"}, {"messages": []}),
        ("resources/read", {"uri": "file:///a"}, {"contents": []}),
    ],
)
async def test_each_method_that_can_ask_is_parked_and_runs_once(rig, method, params, result, on_get):
    server = await served(rig)

    async def ask(turn):
        return result | {"heard": (await turn.ask(ELICIT, form(), on_get=on_get))["result"]}

    server.methods[method] = ask
    asked = await rig.modern().request(method, params)
    assert asked.result["resultType"] == "input_required"
    assert asked.result["inputRequests"]["answer"]["params"].items() >= form().items()
    assert "ttlMs" not in asked.result
    assert (await rig.modern().retry(asked, YES)).result["heard"] == YES["answer"]
    assert (len(server.got(method)), server.got(CANCELLED)) == (1, [])


async def test_questions_that_come_together_go_out_together_under_keys_of_their_own(rig):
    server = await served(rig, settings=PATIENT)
    questions = [
        (ELICIT, form("1", "name")),
        (ELICIT, form("2", "name")),
        (ELICIT, form("3", "a", "b")),
        ("sampling/createMessage", SAMPLE),
        ("roots/list", {}),
    ]

    @server.tool
    async def many(turn):
        await turn.write(b": open\n\n")
        answers = await asyncio.gather(*(turn.ask(*question) for question in questions))
        return text("done", heard=[answer["result"] for answer in answers])

    client = rig.modern(EVERYTHING | {"roots": {}})
    asked = await client.call("many")
    assert keys(asked) == ["name", "elicitation_1", "elicitation_2", "sampling_1", "roots_1"]
    answers = [accept(name="one"), accept(name="two"), {"action": "decline"}, SAMPLED, {"roots": []}]
    assert (await client.retry(asked, dict(zip(keys(asked), answers, strict=True)))).result["heard"] == answers


async def test_each_round_has_new_state_and_new_keys_so_an_old_answer_approves_nothing(rig):
    server = await served(rig)

    @server.tool
    async def twice(turn):
        return text(" ".join([said(await turn.ask(ELICIT, form())) for _ in range(2)]))

    client = rig.modern()
    first = await client.call("twice")
    second = await client.retry(first, YES)
    third = await client.retry(second, YES)
    assert keys(second) == keys(third) == ["elicitation_1"]
    assert len({reply.result["requestState"] for reply in (first, second, third)}) == 3
    assert (await client.retry(first, YES)).result == second.result
    assert (await client.retry(third, {"elicitation_1": {"action": "decline"}})).text == "yes decline"


async def test_a_missing_answer_is_asked_for_again_and_unknown_keys_are_ignored(rig):
    server, asked = await two_questions(rig)
    again = await rig.modern().retry(asked, {"a": accept(a="x"), "stray": 5})
    assert keys(again) == ["b"]
    assert (await rig.modern().retry(again, {"a": accept(a="y"), "b": {"action": "cancel"}})).text == "accept cancel"
    assert len(server.answers()) == 2


@pytest.mark.parametrize("bad", ["yes", None, {}, {"action": "maybe"}, {"action": "accept", "content": []}], ids=str)
async def test_one_malformed_answer_holds_back_all_and_leaves_the_call_parked(rig, bad):
    server, asked = await two_questions(rig)
    reply = await rig.modern().retry(asked, {"a": accept(a="x"), "b": bad})
    assert refusal(reply) == (400, -32602, "malformed_answer")
    assert server.answers() == []
    assert (await rig.modern().retry(asked, {"a": {"action": "decline"}, "b": accept(b="y")})).text == "decline accept"


async def test_the_same_retry_gets_the_same_outcome_for_a_while_and_other_answers_never(rig):
    server = await served(rig)
    client = rig.modern()
    asked = await client.call("deploy")
    replies = await asyncio.gather(*(client.retry(asked, YES) for _ in range(3)))
    await rig.clock.advance(59)
    assert [reply.text for reply in [*replies, await client.retry(asked, YES)]] == ["yes"] * 4
    assert refusal(await client.retry(asked, {"answer": {"action": "decline"}})) == SPENT
    await rig.clock.advance(2)
    assert refusal(await client.retry(asked, YES)) == (400, -32602, "ended")
    assert (server.runs["deploy"], len(server.answers())) == (1, 1)


async def test_of_two_rival_answers_exactly_one_is_delivered(rig):
    server = await served(rig)
    client = rig.modern(headers=ALICE)
    asked = await client.call("deploy")
    replies = await asyncio.gather(*(client.retry(asked, {"answer": accept(answer=word)}) for word in "ab"))
    won, lost = sorted(replies, key=lambda reply: reply.status)
    assert refusal(lost) == SPENT
    assert [said(answer.message) for answer in server.answers()] == [won.text]


async def test_answers_with_no_state_start_a_fresh_call_and_approve_nothing(rig):
    server = await served(rig)
    reply = await rig.modern().request("tools/call", {"name": "deploy", "inputResponses": YES})
    assert keys(reply) == ["answer"]
    assert server.answers() == []
    assert server.got("tools/call")[0].message["params"] == {"name": "deploy"}


async def test_an_answer_that_the_server_refuses_can_be_sent_again(rig):
    server = await served(rig)
    client = rig.modern(headers=ALICE)
    asked = await client.call("deploy")

    async def challenge(request, message):
        return web.Response(status=401, headers={"WWW-Authenticate": "Bearer"})

    server.intercept = challenge
    assert (await client.retry(asked, YES)).status == 401
    server.intercept = None
    assert (await client.retry(asked, YES)).text == "yes"
    assert server.answers()[-1].headers["Authorization"] == "Bearer alice"


@pytest.mark.parametrize("keeps_talking", [False, True])
@pytest.mark.slow
async def test_a_retry_to_a_frozen_server_ends_when_the_server_has_been_silent_for_too_long(rig, keeps_talking):
    server, frozen, turns = await served(rig, settings={"timeouts.silence": 5}), asyncio.Event(), []

    @server.tool
    async def work(turn):
        turns.append(turn)
        await turn.ask(ELICIT, form())
        return text("done")

    async def freeze(request, message):
        frozen.set()
        await asyncio.Event().wait()

    client = rig.modern()
    asked = await client.call("work", meta={"progressToken": 1})
    server.intercept = freeze
    more = {"requestState": asked.result["requestState"], "inputResponses": YES}
    opening = asyncio.create_task(client.open("tools/call", asked.params | more, meta={"progressToken": 1}))
    await frozen.wait()
    await rig.clock.advance(4)
    if keeps_talking:
        await turns[0].notify(PROGRESS, {"progressToken": token_of(turns[0]), "progress": 1})
        await opening
        await rig.clock.advance(4)
    assert rig.metric("mcp_gateway_calls_in_flight") == 1
    await rig.clock.advance(2)
    await until(lambda: rig.metric("mcp_gateway_calls_in_flight") == 0)
    reply = await (await opening).end()
    assert refusal(reply) == (200, -32603, "outcome_unknown")
    assert "timeouts.silence" in reply.error["message"]
    assert (await client.retry(asked, YES)).error == reply.error
    assert server.runs["work"] == 1


async def test_progress_after_an_answer_carries_the_retrys_token(rig):
    server = await served(rig)

    @server.tool
    async def work(turn):
        await turn.ask(ELICIT, form())
        await turn.notify(PROGRESS, {"progressToken": token_of(turn), "progress": 1})
        return text("done")

    client = rig.modern()
    asked = await client.call("work", meta={"progressToken": "first"})
    reply = await client.retry(asked, YES, meta={"progressToken": "second"})
    assert reply.notified(PROGRESS) == [{"progressToken": "second", "progress": 1}]


async def test_a_hang_up_during_a_retry_cancels_and_a_repeat_learns_that_the_outcome_is_unknown(rig):
    server = await served(rig)

    @server.tool
    async def slow(turn):
        await turn.ask(ELICIT, form())
        return await server.tools["hang"](turn)

    client = rig.modern()
    asked = await client.call("slow", meta={"progressToken": 1})
    more = {"requestState": asked.result["requestState"], "inputResponses": YES}
    (await client.open("tools/call", asked.params | more, meta={"progressToken": 1})).hang_up()
    await until(lambda: server.got(CANCELLED))
    assert refusal(await client.retry(asked, YES)) == (200, -32603, "outcome_unknown")
    assert (server.runs["slow"], len(server.answers())) == (1, 1)


@pytest.mark.parametrize("ending", ["expiry", "shutdown"])
async def test_a_call_that_nobody_answers_is_released_with_cancel_and_then_cancelled(rig, ending):
    server = await served(rig, settings={"sessions.state": "none"})
    await rig.modern().call("deploy")
    await rig.clock.advance(599)
    assert rig.metric("mcp_gateway_parked_calls") == 1
    before = len(server.received)
    await (rig.clock.advance(2) if ending == "expiry" else rig.gateway.close())
    await until(lambda: not server.sessions)
    answer, cancellation, goodbye = server.received[before:]
    assert answer.message["result"] == {"action": "cancel"}
    assert (cancellation.message["method"], goodbye.verb) == (CANCELLED, "DELETE")


@pytest.mark.parametrize("delay", [601, 86_400])
async def test_an_answer_after_expiry_is_refused(rig, delay):
    server = await served(rig)
    asked = await rig.modern().call("deploy")
    await rig.clock.advance(delay)
    assert refusal(await rig.modern().retry(asked, YES)) == (400, -32602, "expired")
    await until(lambda: server.got(CANCELLED))
    assert [said(answer.message) for answer in server.answers()] == ["cancel"]


async def test_each_round_gets_the_whole_park_timeout(rig):
    await served(rig, settings={"timeouts.park": 10, "timeouts.silence": 5})
    client = rig.modern()
    asked = await client.call("deploy")
    await rig.clock.advance(9)
    again = await client.retry(asked, {})
    await rig.clock.advance(9)
    assert (await client.retry(again, YES)).text == "yes"


async def test_a_late_retry_gets_the_outcome_of_a_server_that_gave_up_first(rig):
    server = await served(rig)

    @server.tool
    async def impatient(turn):
        await turn.send({"id": "q", "method": ELICIT, "params": form()})
        await server.release.wait()
        await turn.notify(CANCELLED, {"requestId": "q"})
        raise RpcError(-32001, "Request timed out")

    asked = await rig.modern().call("impatient")
    server.release.set()
    await until(lambda: rig.clock.has_timer(599))
    await rig.clock.advance(500)
    told = await rig.modern().retry(asked, YES)
    assert (told.text, told.result["isError"]) == ("Request timed out", True)
    assert "send it again" in told.result["content"][1]["text"]
    assert server.answers() == []


async def test_a_server_that_dies_while_a_call_is_parked_leaves_an_unknown_outcome(rig):
    server = await served(rig)
    asked = await rig.modern().call("deploy")
    await server.close()
    await until(lambda: rig.metric("mcp_gateway_parked_calls") == 0)
    assert refusal(await rig.modern().retry(asked, YES)) == (200, -32603, "outcome_unknown")


async def test_a_tool_that_copes_without_a_capability_returns_its_result(rig):
    await served(rig)
    assert (await rig.modern({}).call("deploy")).text == "refused"


@pytest.mark.parametrize("fails_with", ["result", "error"])
@pytest.mark.parametrize(
    ("declared", "question", "needed"),
    [
        ({}, (ELICIT, form()), "elicitation"),
        ({"elicitation": {"url": {}}}, (ELICIT, form()), "elicitation"),
        ({"elicitation": {}}, ("sampling/createMessage", SAMPLE), "sampling"),
    ],
)
async def test_a_tool_that_fails_for_want_of_a_capability_names_it(rig, declared, question, needed, fails_with):
    server = await served(rig)

    @server.tool
    async def needy(turn):
        assert "error" in await turn.ask(*question)
        if fails_with == "error":
            raise RpcError(-32603, "Failed")
        return text("Failed", isError=True)

    reply = await rig.modern(declared).call("needy")
    assert (reply.status, reply.error["code"]) == (400, -32021)
    assert list(reply.error["data"]["requiredCapabilities"]) == [needed]


async def test_a_question_during_a_list_is_refused(rig):
    server = await served(rig)

    async def curious(turn):
        return {"prompts": [], "heard": said(await turn.ask(ELICIT, form()))}

    server.methods["prompts/list"] = curious
    assert (await rig.modern().request("prompts/list")).result["heard"] == "refused"
