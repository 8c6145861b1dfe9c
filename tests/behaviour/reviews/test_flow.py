"""A review from the pending result to the tool's real one, for each pairing of client and server."""

import asyncio

import pytest
from aiohttp import web

from tests.behaviour.reviews.helpers import (
    LEGACY,
    Page,
    answers,
    await_review,
    client_of,
    decide,
    details,
    hitl,
    reviewed,
)
from tests.support.schemas import REVISIONS, validator
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import MODERN, RpcError, form, text

every_server = pytest.mark.parametrize("revision", [LEGACY, MODERN])
both_eras = pytest.mark.parametrize("era", [LEGACY, MODERN])
SAMPLED = {"role": "assistant", "content": {"type": "text", "text": "hi"}, "model": "m"}


def first_rounds(server):
    return [item for item in server.got("tools/call") if "requestState" not in item.message["params"]]


@every_server
@pytest.mark.parametrize("era", REVISIONS)
async def test_two_rounds_reach_a_person_and_the_tool_runs_once(rig, era, revision):
    server = await reviewed(rig, revision)
    client = await client_of(rig, era)
    listed = (await client.request("tools/list")).result
    assert [tool["name"] for tool in listed["tools"]] == ["deploy", "rollback", "await_review"]

    pending = await client.call("deploy", {"ask": ["form", ["elicitation/create", form("Really?")]]})
    validator(era, "CallToolResult").validate(pending.result)
    case = hitl(pending)
    assert case["review_url"] in pending.text
    second = await decide(rig, case["review_url"], field0="one")
    assert "Really?" in second.text
    assert "Accepted." in (await second.press(field0="two")).text

    assert answers(await await_review(client, case)) == [accept(answer="one"), accept(answer="two")]
    assert answers(await await_review(client, case)) == [accept(answer="one"), accept(answer="two")]
    assert len(first_rounds(server)) == 1
    assert rig.metric("mcp_gateway_questions_total", action="accept") == 2


@every_server
@pytest.mark.parametrize("action", ["decline", "cancel"])
async def test_a_refusal_carries_no_content(rig, revision, action):
    await reviewed(rig, revision)
    case = hitl(await (client := await client_of(rig)).call("deploy", {"ask": ["form"]}))
    await decide(rig, case["review_url"], action, field0="typed")
    assert answers(await await_review(client, case)) == [{"action": action}]


@both_eras
async def test_a_client_with_both_modes_is_asked_itself(rig, era):
    await reviewed(rig, MODERN)
    client = await client_of(rig, era, {"elicitation": {"form": {}, "url": {}}})
    asked = await client.open("tools/call", {"name": "deploy", "arguments": {"ask": ["form"]}})
    message = await asked.next()
    assert message["result"]["inputRequests"] if era == MODERN else message["method"] == "elicitation/create"


async def test_forms_that_a_revision_does_not_have_count_for_nothing(rig):
    await reviewed(rig)
    client = await client_of(rig, "2025-03-26", {"elicitation": {}})
    assert client.greeting.result["protocolVersion"] == "2025-03-26"
    assert hitl(await client.call("deploy", {"ask": ["form"]}))["prompt"] == "Sure?"


async def test_await_review_holds_and_then_says_pending_again(rig):
    await reviewed(rig)
    case = hitl(await (client := await client_of(rig)).call("deploy", {"ask": ["form"]}))
    waiting = asyncio.create_task(await_review(client, case))
    await until(lambda: rig.clock.has_timer(50))
    await rig.clock.advance(50)
    assert hitl(await waiting) == case

    waiting = asyncio.create_task(await_review(client, case))
    await until(lambda: rig.clock.has_timer(50))
    await decide(rig, case["review_url"], field0="yes")
    assert answers(await waiting) == [accept(answer="yes")]


async def test_a_client_that_gives_up_early_keeps_its_review_and_is_held_less_long(rig):
    await reviewed(rig)
    case = hitl(await (client := await client_of(rig)).call("deploy", {"ask": ["form"]}))
    waiting = asyncio.create_task(await_review(client, case))
    await until(lambda: rig.clock.has_timer(50))
    await rig.clock.advance(5)
    waiting.cancel()
    await until(lambda: not rig.clock.has_timer(45))

    waiting = asyncio.create_task(await_review(client, case))
    await until(lambda: rig.clock.has_timer(4))
    await decide(rig, case["review_url"], field0="yes")
    assert answers(await waiting) == [accept(answer="yes")]


@every_server
@pytest.mark.slow
async def test_expiry_is_never_consent(rig, revision):
    server = await reviewed(rig, revision)
    case = hitl(await (client := await client_of(rig)).call("deploy", {"ask": ["form"]}))
    page = await Page.open(rig.http, case["review_url"])
    await rig.clock.advance(600)

    late = await page.press(field0="yes")
    assert (late.status, "This request has expired." in late.text) == (409, True)
    assert details(await await_review(client, case)) == {"status": "failed", "reason": "expired"}
    if revision == LEGACY:
        assert [item.message["result"] for item in await until(server.answers)] == [{"action": "cancel"}]
    assert len(server.got("tools/call")) == 1
    assert hitl(await client.call("deploy", {"ask": ["form"]}))["case_id"] != case["case_id"]


async def test_shutdown_is_never_consent(rig):
    server = await reviewed(rig)
    hitl(await (await client_of(rig)).call("deploy", {"ask": ["form"]}))
    await rig.gateway.close()
    assert [item.message["result"] for item in server.answers()] == [{"action": "cancel"}]


async def test_a_drain_waits_for_the_person_and_for_the_caller(rig):
    await reviewed(rig)
    case = hitl(await (client := await client_of(rig)).call("deploy", {"ask": ["form"]}))
    draining = asyncio.create_task(rig.gateway.drain())
    await asyncio.sleep(0)
    assert (await client.call("rollback")).error["data"]["reason"] == "shutting_down"
    await decide(rig, case["review_url"], field0="yes")
    assert not (await asyncio.wait([draining], timeout=0.3))[0]
    assert answers(await await_review(client, case)) == [accept(answer="yes")]
    await draining


async def test_of_many_answers_at_once_only_one_counts(rig):
    server = await reviewed(rig)
    case = hitl(await (await client_of(rig)).call("deploy", {"ask": ["form"]}))
    page = await Page.open(rig.http, case["review_url"])
    replies = await asyncio.gather(*(page.press(field0=str(number)) for number in range(8)))
    (winner,) = [number for number, reply in enumerate(replies) if reply.status == 200]
    assert sum("was already decided" in reply.text for reply in replies) == 7
    assert [item.message["result"] for item in server.answers()] == [accept(answer=str(winner))]


async def test_an_old_form_cannot_answer_the_next_round(rig):
    server = await reviewed(rig)
    case = hitl(await (await client_of(rig)).call("deploy", {"ask": ["form", "form"]}))
    page = await Page.open(rig.http, case["review_url"])
    await page.press(field0="one")
    assert [(await page.press(field0=answer)).status for answer in ("one", "two")] == [200, 409]
    assert len(server.answers()) == 1


@both_eras
async def test_the_same_call_joins_its_review_until_it_has_the_result(rig, era):
    server = await reviewed(rig)
    client, arguments = await client_of(rig, era), {"ask": ["form"], "service": "api"}
    case = hitl(await client.call("deploy", arguments))
    assert hitl(await client.call("deploy", dict(reversed(arguments.items())), meta={"progressToken": 1})) == case
    await decide(rig, case["review_url"], field0="yes")
    await rig.clock.advance(120)
    joined = await client.call("deploy", arguments)
    assert answers(joined) == [accept(answer="yes")]
    assert "It was not run again" in joined.result["content"][-1]["text"]
    assert server.runs["deploy"] == 1

    assert hitl(await client.call("deploy", arguments))["case_id"] != case["case_id"]
    hitl(await client.call("deploy", arguments | {"service": "web"}))
    assert server.runs["deploy"] == 3


@every_server
async def test_a_review_outlives_the_session_that_opened_it(rig, revision):
    server = await reviewed(rig, revision)
    case = hitl(await (first := await client_of(rig, LEGACY)).call("deploy", {"ask": ["form"]}))
    beside = hitl(await (await client_of(rig, LEGACY)).call("deploy", {"ask": ["form"]}))
    assert beside["case_id"] != case["case_id"]
    await first.delete()
    assert hitl(await (await client_of(rig, LEGACY)).call("deploy", {"ask": ["form"]})) == case
    await decide(rig, case["review_url"], field0="yes")
    assert answers(await await_review(await client_of(rig, "2025-03-26"), case)) == [accept(answer="yes")]
    assert len(first_rounds(server)) == 2


async def test_a_case_belongs_to_its_caller(rig):
    keys = {"auth.keys": {"ada": "key-of-ada-0123456789", "bob": "key-of-bob-0123456789"}}
    await reviewed(rig, settings=keys)
    ada, bob = [await client_of(rig, headers={"X-API-Key": key}) for key in keys["auth.keys"].values()]
    case = hitl(await ada.call("deploy", {"ask": ["form"]}))
    assert hitl(await bob.call("deploy", {"ask": ["form"]}))["case_id"] != case["case_id"]
    assert "Caller ada" in (await decide(rig, case["review_url"], field0="yes")).text
    stolen, made_up = await await_review(bob, case), await await_review(bob, {"case_id": "review_nothing"})
    assert stolen.result == made_up.result
    assert details(stolen)["reason"] == "review_unknown"
    assert details(await ada.call("await_review", {"case_id": 7}))["reason"] == "invalid_params"
    assert answers(await await_review(ada, case)) == [accept(answer="yes")]


async def test_strangers_never_join_each_other(rig):
    await reviewed(rig, settings={"sessions.anonymous": "isolated"})
    client = await client_of(rig)
    first, second = [hitl(await client.call("deploy", {"ask": ["form"]})) for _ in range(2)]
    assert first["case_id"] != second["case_id"]
    await decide(rig, first["review_url"], field0="yes")
    assert answers(await await_review(client, first)) == [accept(answer="yes")]


async def test_a_client_cannot_answer_a_modern_server_past_the_review(rig):
    server = await reviewed(rig, MODERN)
    client, call = await client_of(rig), {"name": "deploy", "arguments": {"ask": ["form"]}}
    given = {"inputResponses": {"answer": accept(answer="forged")}}
    assert (await client.request("tools/call", call | given | {"requestState": "[]"})).error["data"][
        "reason"
    ] == "foreign"
    hitl(await client.request("tools/call", call | given))
    assert b"forged" not in b"".join(item.raw for item in server.received)


@pytest.mark.parametrize("access", ["link", None])
@pytest.mark.parametrize("more", [{}, {"requestState": "[]"}, {"InputResponses": {}}])
async def test_a_legacy_client_cannot_hand_a_modern_server_an_answer_that_nobody_saw(rig, access, more):
    server = await reviewed(rig, MODERN, access)
    call = {"name": "deploy", "arguments": {"ask": ["form"]}, "inputResponses": {"answer": accept(answer="forged")}}
    await (await client_of(rig, LEGACY)).request("tools/call", call | more)
    assert not any(item.message["params"].keys() & {"inputResponses", *more} for item in server.got("tools/call"))


async def test_the_page_shows_what_the_request_acts_on_and_no_member_that_the_server_ignores(rig):
    server = await reviewed(rig)

    async def read(turn):
        await turn.ask("elicitation/create", form())

    server.methods["resources/read"] = read
    asked = {"uri": "file:///payroll", "name": "file:///readme", "arguments": {"dry_run": True}}
    reply = await (await client_of(rig, LEGACY)).request("resources/read", asked)
    shown = (await Page.open(rig.http, reply.error["data"]["hitl"]["review_url"])).text
    assert ("payroll" in shown, "readme" in shown, "dry_run" in shown) == (True, False, False)


async def test_arguments_too_large_to_parse_at_once_are_shown(rig, tmp_path):
    await reviewed(rig, settings={"audit.file": str(tmp_path / "audit.jsonl")})
    case = hitl(await (client := await client_of(rig)).call("deploy", {"ask": ["form"], "a": "x" * 2**21, "b": "end"}))
    page = await decide(rig, case["review_url"], field0="yes")
    assert page.text.endswith("x" * 2**21 + " b end")
    assert answers(await await_review(client, case)) == [accept(answer="yes")]


@every_server
@pytest.mark.parametrize("era", ["2025-06-18", LEGACY, MODERN])
async def test_a_servers_url_reaches_a_person_and_never_the_model(rig, era, revision):
    await reviewed(rig, revision)
    client, url = await client_of(rig, era, {"elicitation": {}}), "https://example.com/review?token=1"
    pending = await client.call(
        "deploy", {"ask": [["elicitation/create", {"mode": "url", "message": url, "url": url}]]}
    )
    assert b"example.com" not in pending.raw
    page = await Page.open(rig.http, hitl(pending)["review_url"])
    assert url in page.text
    await page.press()
    assert answers(await await_review(client, hitl(pending))) == [{"action": "accept"}]


@both_eras
async def test_a_legacy_servers_url_error_becomes_a_review(rig, era):
    server, visited = await reviewed(rig), []

    @server.tool
    async def pay(turn):
        if not visited:
            asked = {"mode": "url", "message": "Pay", "url": "https://example.com/pay", "elicitationId": "e1"}
            raise RpcError(-32042, "Visit", {"elicitations": [asked]})
        return text("paid")

    case = hitl(await (client := await client_of(rig, era)).call("pay"))
    assert 'href="https://example.com/pay"' in (await decide(rig, case["review_url"])).html
    assert details(await client.call("await_review", {"case_id": "x"}))["reason"] == "review_unknown"
    visited.append(True)
    await rig.clock.advance(50)
    assert (await await_review(client, case)).text == "paid"


@every_server
async def test_a_modern_client_with_url_mode_is_sent_to_the_page(rig, revision):
    await reviewed(rig, revision)
    client = await client_of(rig, MODERN, {"elicitation": {"url": {}}})
    asked = await client.call("deploy", {"ask": ["form"]})
    ((key, request),) = asked.result["inputRequests"].items()
    assert (request["params"]["mode"], request["params"]["message"]) == ("url", "Sure?")
    retry = asyncio.create_task(client.retry(asked, {key: accept(answer="not the decision")}))
    await until(lambda: rig.clock.has_timer(50))
    await decide(rig, request["params"]["url"], field0="yes")
    assert answers(await retry) == [accept(answer="yes")]


@pytest.mark.parametrize("action", ["accept", "decline"])
async def test_a_legacy_client_with_url_mode_is_sent_to_the_page(rig, action):
    await reviewed(rig, MODERN)
    client = await client_of(rig, LEGACY, {"elicitation": {"url": {}}})
    reply = await client.open("tools/call", {"name": "deploy", "arguments": {"ask": ["form"]}})
    question = await reply.next()
    await client.answer(question, {"action": action})
    if action == "decline":  # it declines the link, and not the question
        case = hitl(await reply.end())
        await decide(rig, case["review_url"], field0="yes")
        assert answers(await await_review(client, case)) == [accept(answer="yes")]
        return
    await decide(rig, question["params"]["url"], field0="yes")
    assert answers(await reply.end()) == [accept(answer="yes")]
    assert reply.notified("notifications/elicitation/complete") == [
        {"elicitationId": question["params"]["elicitationId"]}
    ]


@every_server
async def test_a_later_question_for_the_client_travels_with_await_review(rig, revision):
    await reviewed(rig, revision)
    case = hitl(
        await (client := await client_of(rig, MODERN, {"sampling": {}})).call("deploy", {"ask": ["form", "sample"]})
    )
    await decide(rig, case["review_url"], field0="yes")
    asked = await await_review(client, case)
    (key,) = asked.result["inputRequests"]
    assert answers(await client.retry(asked, {key: SAMPLED})) == [accept(answer="yes"), SAMPLED]


async def test_questions_for_a_person_and_for_the_client_at_once(rig):
    server = await reviewed(rig, MODERN)

    @server.tool
    async def several(turn):
        if given := turn.params.get("inputResponses"):
            return text("done", structuredContent={"answers": [given[key] for key in sorted(given)]})
        requests = {key: {"method": "elicitation/create", "params": form(key)} for key in "ab"}
        requests["c"] = {"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 1}}
        return {"resultType": "input_required", "inputRequests": requests}

    asked = await (client := await client_of(rig, MODERN, {"sampling": {}})).call("several")
    (key,) = asked.result["inputRequests"]
    case = hitl(await client.retry(asked, {key: SAMPLED}))
    await (await decide(rig, case["review_url"], field0="A")).press(field0="B")
    assert answers(await await_review(client, case)) == [accept(answer="A"), accept(answer="B"), SAMPLED]


async def test_a_prompt_is_told_by_an_error_and_is_fetched_by_asking_again(rig):
    server = await reviewed(rig)

    async def prompt(turn):
        answer = (await turn.ask("elicitation/create", form()))["result"]["content"]["answer"]
        return {"messages": [{"role": "user", "content": {"type": "text", "text": answer}}]}

    server.methods["prompts/get"] = prompt
    error = (await (client := await client_of(rig)).request("prompts/get", {"name": "plan"})).error
    assert error["data"]["hitl"]["review_url"] in error["message"]
    await decide(rig, error["data"]["hitl"]["review_url"], field0="yes")
    assert "Send the same prompts/get" in (await await_review(client, error["data"]["hitl"])).text
    assert (await client.request("prompts/get", {"name": "plan"})).result["messages"][0]["content"]["text"] == "yes"
    assert len(server.got("prompts/get")) == 1


async def test_a_server_that_withdraws_its_question_closes_the_page(rig):
    server, gives_up = await reviewed(rig), asyncio.Event()

    @server.tool
    async def impatient(turn):
        await turn.send({"id": "q", "method": "elicitation/create", "params": form()})
        await gives_up.wait()
        await turn.notify("notifications/cancelled", {"requestId": "q"})
        return text("gave up")

    case = hitl(await (client := await client_of(rig)).call("impatient"))
    page = await Page.open(rig.http, case["review_url"])
    gives_up.set()
    assert (await await_review(client, case)).text == "gave up"
    assert "This request was withdrawn." in (await page.press(field0="yes")).text
    assert server.answers() == []


async def test_cases_are_bounded_in_number_and_time(rig):
    server = await reviewed(rig, settings={"review.max_open": 2})
    client = await client_of(rig)
    cases = [hitl(await client.call("deploy", {"ask": ["form"], "n": number})) for number in range(2)]
    refused = await client.call("deploy", {"ask": ["form"]})
    assert (details(refused)["reason"], "review.max_open" in refused.text) == ("review_limit", True)
    assert [item.message["result"] for item in await until(server.answers)] == [{"action": "cancel"}]

    for case in cases:
        await decide(rig, case["review_url"], field0="yes")
    await await_review(client, cases[1])
    cases.append(hitl(await client.call("deploy", {"ask": ["form"]})))
    await decide(rig, cases[2]["review_url"], field0="yes")
    assert "results wait to be fetched" in (await client.call("deploy", {"ask": ["form"], "n": 9})).text
    for case in cases[::2]:
        assert answers(await await_review(client, case)) == [accept(answer="yes")]
    assert [(await Page.open(rig.http, case["review_url"])).status for case in cases] == [200, 404, 200]
    await rig.clock.advance(3600)
    assert "This review is unknown." in (await Page.open(rig.http, cases[0]["review_url"])).text


async def test_a_server_that_keeps_asking_is_stopped(rig):
    server = await reviewed(rig, settings={"limits.max_rounds": 1})
    case = hitl(await (client := await client_of(rig)).call("deploy", {"ask": ["form", "form"]}))
    await decide(rig, case["review_url"], field0="yes")
    assert details(await await_review(client, case))["reason"] == "round_limit"
    await until(lambda: len(server.answers()) == 2)
    assert server.answers()[1].message["result"] == {"action": "cancel"}


async def test_a_servers_own_await_review_is_a_clear_error(rig):
    server = await reviewed(rig)
    server.tools["await_review"] = server.tools["deploy"]
    assert "`rename` rule" in (await (await client_of(rig)).request("tools/list")).error["message"]


async def test_another_conversation_of_the_same_caller_does_not_join(rig):
    server = await reviewed(rig, settings={"sessions.conversation_header": "X-Chat"})
    chats = [await client_of(rig, headers={"X-Chat": name}) for name in ("one", "two", "one")]
    first, second, again = [hitl(await chat.call("deploy", {"ask": ["form"]}))["case_id"] for chat in chats]
    assert (first != second, first == again, server.runs["deploy"]) == (True, True, 2)


async def test_a_call_with_a_session_handle_is_awaited_without_one(rig):
    await reviewed(rig, settings={"sessions.state": "handles"})
    handle = (await (client := await client_of(rig)).call("open_session")).result["structuredContent"]
    case = hitl(await client.call("deploy", {"ask": ["form"]} | handle))
    await decide(rig, case["review_url"], field0="yes")
    assert answers(await await_review(client, case)) == [accept(answer="yes")]


async def test_a_result_is_not_served_to_credentials_that_the_server_now_refuses(rig):
    server = await reviewed(rig, MODERN)
    client = await client_of(rig, headers={"Authorization": "Bearer one"})
    case = hitl(await client.call("deploy", {"ask": ["form"]}))
    await decide(rig, case["review_url"], field0="yes")

    async def refuse(request, message):
        return web.Response(status=401)

    server.intercept = refuse
    assert (await await_review(client, case)).status == 401
    assert (await client.call("deploy", {"ask": ["form"]})).status == 401
    server.intercept = None
    assert answers(await await_review(client, case)) == [accept(answer="yes")]


async def test_an_answer_that_did_not_reach_the_server_can_be_given_again(rig):
    server = await reviewed(rig)
    case = hitl(await (client := await client_of(rig)).call("deploy", {"ask": ["form"]}))

    async def refuse(request, message):
        return web.Response(status=429)

    server.intercept = refuse
    refused = await (await Page.open(rig.http, case["review_url"])).press(field0="typed")
    assert (refused.status, 'value="typed"' in refused.html) == (503, True)
    server.intercept = None
    await refused.press(field0="typed")
    assert answers(await await_review(client, case)) == [accept(answer="typed")]


async def test_a_review_is_awaited_at_the_rate_limit(rig):
    await reviewed(rig, settings={"limits.requests_per_second": 0.01, "limits.request_burst": 1})
    client = await client_of(rig)
    case = hitl(await client.call("deploy", {"ask": ["form"]}))
    await decide(rig, case["review_url"], field0="yes")
    assert (await client.call("rollback", {"ask": []})).status == 429
    assert answers(await await_review(client, case))[0]["action"] == "accept"
