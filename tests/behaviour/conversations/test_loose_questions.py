"""Messages on the GET stream, which name no call, while several calls of a conversation are on one session."""

import asyncio
import json

import pytest
from aiohttp import web
from structlog.testing import capture_logs

from tests.behaviour.audit.helpers import decisions_in
from tests.behaviour.bridging.helpers import CANCELLED, ELICIT, LOG, YES, hanging, idle, said, served
from tests.behaviour.policy.helpers import connect, rule_file
from tests.behaviour.reviews.helpers import Page, Webhook
from tests.support.scripted_clients import EVERYTHING, META, until
from tests.support.scripted_server import form, text

LOOSE = {"on_get": True}
NO_TURNS = {"sessions.turn_wait": 0}


AMONG = "\n\nThe server asked this for one of these calls: "


async def held(server, questions=1):
    """Waits until the gateway has read this many questions from the GET stream."""
    session = await until(lambda: server.sessions.get("s1"))
    await until(lambda: len(session.answers) >= questions)
    await session.ask("ping")


def message_of(reply):
    (question,) = reply.result["inputRequests"].values()
    return question["params"]["message"]


async def test_a_question_is_held_until_the_call_beside_it_ends(rig):
    server = await served(rig, settings=NO_TURNS)
    slow = await hanging(client := rig.modern())
    asking = asyncio.create_task(client.call("deploy", LOOSE))
    await held(server)
    server.release.set()
    assert (await slow.end()).text == "released"
    assert (await client.retry(await asking, YES)).text == "yes"


async def test_after_a_second_the_likeliest_call_carries_it_and_names_the_others(rig):
    server = await served(rig, settings=NO_TURNS)
    await hanging(client := rig.modern())
    asking = asyncio.create_task(client.call("deploy", LOOSE))
    await held(server)
    await rig.clock.advance(1)
    assert message_of(await asking) == f'Sure?{AMONG}"hang", "deploy".'
    assert (await client.retry(await asking, YES)).text == "yes"


async def test_a_carrier_keeps_its_result_back_until_the_question_has_its_answer(rig):
    server = await served(rig, settings=NO_TURNS)
    client, go = rig.modern(), asyncio.Event()

    @server.tool
    async def late(turn):
        await go.wait()
        return text(said(await turn.ask(ELICIT, form(), on_get=True)))

    asker = asyncio.create_task(client.call("late"))
    await until(lambda: server.runs["late"])
    carrier = await hanging(client)
    go.set()
    await held(server)
    await rig.clock.advance(1)
    asked = await carrier.end()
    server.release.set()
    await until(lambda: not server.hanging)
    await server.sessions["s1"].ask("ping")
    assert (await client.retry(asked, YES, meta={"progressToken": "p"})).text == "released"
    assert (await asker).text == "yes"


async def test_the_questions_that_a_stuck_call_carries_do_not_put_off_its_time_out(rig):
    server = await served(rig, settings=NO_TURNS | {"sessions.state": "shared", "timeouts.silence": 100})
    client = await rig.legacy()
    stuck = await hanging(client)
    await rig.clock.advance(80)
    await hanging(client)
    asking = asyncio.create_task(server.sessions["s1"].ask(ELICIT, form()))
    await held(server)
    await rig.clock.advance(1)
    question = await stuck.next()
    await rig.clock.advance(50)  # the time that a person takes does not count
    await client.answer(question, YES["answer"])
    assert said(await asking) == "yes"
    await server.sessions["s1"].ask("ping")
    await rig.clock.advance(25)
    assert "timeouts.silence" in (await stuck.end()).error["message"]


async def test_another_call_takes_over_from_a_carrier_that_is_cancelled(rig):
    server = await served(rig, settings=NO_TURNS | {"sessions.state": "shared"})
    client = await rig.legacy()
    carrier, other = await hanging(client, request_id="carrier"), await hanging(client)
    asking = asyncio.create_task(server.sessions["s1"].ask(ELICIT, form()))
    await held(server)
    await rig.clock.advance(1)
    assert (await carrier.next())["params"]["message"] == f'Sure?{AMONG}"hang", "hang".'
    await client.notify(CANCELLED, {"requestId": "carrier"})
    question = await other.next()
    assert question["params"]["message"] == f'Sure?{AMONG}"hang", "hang" (cancelled).'
    await client.answer(question, YES["answer"])
    assert said(await asking) == "yes"


async def test_a_refusal_says_why_to_the_server_and_in_the_log(rig):
    server = await served(rig)
    await rig.modern().call("where")
    with capture_logs() as logs:
        refusal = (await server.sessions["s1"].ask(ELICIT, form()))["error"]["message"]
    assert "no call that can have asked it is running" in refusal
    assert [line["error"] for line in logs if line["event"] == "question_refused"] == [refusal]


async def test_the_late_question_of_a_cancelled_call_does_not_pass_for_that_of_the_next_call(rig):
    server = await served(rig, settings=NO_TURNS)
    (await hanging(client := rig.modern())).hang_up()
    await until(lambda: server.got(CANCELLED))
    asked = await client.call("deploy", LOOSE)
    assert message_of(asked) == f'Sure?{AMONG}"deploy", "hang" (cancelled).'
    assert (await client.retry(asked, YES)).text == "yes"
    await rig.clock.advance(3)
    assert message_of(await client.call("deploy", LOOSE)) == "Sure?"


async def lose_a_call(server, client, how):
    """Ends a call at the gateway in such a way that the server may still be running it."""

    @server.tool
    async def slow(turn):
        if how == "a broken stream":
            await turn.notify(LOG, {"level": "info", "data": "working"})
            turn.drop()
        return web.Response(status=504)

    async def fail_all_but_requests(request, message):
        return None if "id" in message and "method" in message else web.Response(status=502)

    if how == "a cancellation that fails":
        running = await hanging(client)
        server.intercept = fail_all_but_requests
        running.hang_up()
    elif how == "an answer that fails":
        asked = await client.call("deploy")
        server.intercept = fail_all_but_requests
        assert (await client.retry(asked, YES)).error["data"]["reason"] == "outcome_unknown"
    else:
        assert (await client.call("slow")).error["data"]["reason"] == "outcome_unknown"
    await until(lambda: server.got(CANCELLED))


@pytest.mark.parametrize("how", ["a 5xx", "a broken stream", "a cancellation that fails", "an answer that fails"])
async def test_the_late_question_of_a_lost_call_passes_for_no_other_calls(rig, how):
    server = await served(rig, settings=NO_TURNS)
    await lose_a_call(server, client := rig.modern(), how)
    await idle(rig)
    server.intercept = None
    await rig.clock.advance(1000)
    asked = await client.call("deploy", LOOSE)
    assert message_of(asked).endswith("(cancelled).")
    assert (await client.retry(asked, YES)).text == "yes"
    await rig.clock.advance(800)
    assert message_of(await client.call("deploy", LOOSE)) == "Sure?"
    assert list(server.sessions) == ["s1"]


async def test_a_cancelled_call_that_the_python_sdk_has_ended_holds_up_no_question(rig, start_peer):
    server = start_peer("legacy", "stdio")
    await rig.serve(server.command)
    client = rig.modern()
    sleeping = asyncio.create_task(client.call("sleep", {"label": "gone", "seconds": 60}))
    await until(server.runs)
    sleeping.cancel()
    await until(lambda: rig.metric("mcp_gateway_calls_total", outcome="cancelled"))
    assert (await client.retry(await client.call("ask", {"label": "next"}), YES)).text == "next: yes"


async def test_any_running_call_carries_roots_and_hands_them_on_when_it_ends(rig):
    server = await served(rig, settings=NO_TURNS)
    client, roots, finish = rig.modern({"roots": {}}), {"roots": [{"uri": "file:///project"}]}, asyncio.Event()

    @server.tool
    async def brief(turn):
        await finish.wait()
        return text("brief")

    slow = await hanging(client)
    carrier = asyncio.create_task(client.call("brief"))
    await until(lambda: server.runs["brief"])
    asking = asyncio.create_task(server.sessions["s1"].ask("roots/list"))
    assert list((await carrier).result["inputRequests"]) == ["roots_1"]
    finish.set()
    retry = asyncio.create_task(client.retry(await slow.end(), {"roots_1": roots}, meta={"progressToken": "p"}))
    assert (await asking)["result"] == roots
    server.release.set()
    assert (await retry).text == "released"


async def test_calls_that_start_together_all_wait_for_the_servers_roots_which_it_gets_once(rig):
    server = await served(rig)
    client, roots = rig.modern({"roots": {}}), {"roots": [{"uri": "file:///project"}]}
    await client.request("tools/list")
    asking = asyncio.create_task(server.sessions["s1"].ask("roots/list"))
    await until(lambda: server.sessions["s1"].answers)
    await server.sessions["s1"].ask("ping")
    asked = await asyncio.gather(client.call("where"), client.call("where"))
    assert server.runs["where"] == 0
    assert [(await client.retry(each, {"roots_1": roots})).text for each in asked] == ["s1", "s1"]
    assert (await asking)["result"] == roots
    assert [item.message["result"] for item in server.answers()] == [{}, roots]


@pytest.mark.parametrize("levels", [["info"], ["info", "info"], ["info", None], ["debug", "error"]])
async def test_a_log_line_goes_to_one_call_that_asked_for_it(rig, levels):
    server, replies = await served(rig), []
    for level in levels:
        meta = {"progressToken": 1} | ({f"{META}logLevel": level} if level else {})
        replies.append(await rig.modern({}).open("tools/call", {"name": "hang"}, meta=meta))
    await server.sessions["s1"].send({"method": LOG, "params": {"level": "info", "data": "loose"}})
    await server.sessions["s1"].ask("ping")
    server.release.set()
    assert [line["data"] for reply in replies for line in (await reply.end()).notified(LOG)] == ["loose"]


async def asked_beside_hang(rig, tmp_path, era, rule, capabilities=EVERYTHING, settings=None):
    """`deploy` asks loosely while `hang`, which has the rule, is running. Returns the server and deploy's reply."""
    rules = rule_file(tmp_path, json.dumps({"match": {"tool": "hang"}} | rule))
    server = await served(rig, settings=NO_TURNS | {"rules": rules} | (settings or {}))
    await hanging(client := await connect(rig, era, capabilities))
    asking = asyncio.create_task(client.call("deploy", LOOSE | {"message": "Sure?", "target": "staging"}))
    await until(lambda: server.runs["deploy"] and (server.sessions["s1"].answers or server.answers()))
    await server.sessions["s1"].ask("ping")
    await rig.clock.advance(1)
    return server, await asking


@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_a_candidates_rule_declines_whichever_call_carries_the_question(rig, tmp_path, era):
    _, reply = await asked_beside_hang(rig, tmp_path, era, {"decline": "always"})
    assert reply.text == "decline"


@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_a_candidates_rule_sends_it_to_a_review_that_names_them_all_as_the_audit_log_does(rig, era, tmp_path):
    webhook, file = await Webhook().start(rig), tmp_path / "audit.jsonl"
    settings = {"review.access": "webhook", "review.webhook": webhook.url, "audit.file": str(file)}
    await asked_beside_hang(rig, tmp_path, era, {"review": "always"}, settings=settings)
    message = await webhook.message()
    assert message["tool"] == 'one of these calls: "hang", "deploy"'
    page = await Page.open(rig.http, message["review_url"])
    assert 'Tool one of these calls: "hang", "deploy"' in page.text
    assert "staging" not in page.text
    await page.press(field0="yes")
    [line] = await until(lambda: decisions_in(file))
    assert [call["name"] for call in line["question"]["candidates"]["calls"]] == ["hang", "deploy"]


async def test_a_candidates_rule_keeps_it_from_a_review(rig, tmp_path):
    server, reply = await asked_beside_hang(rig, tmp_path, "modern", {"review": "never"}, {}, {"review.access": "link"})
    assert reply.text == "refused"
    assert "did not declare" in server.answers()[-1].message["error"]["message"]


async def test_a_renamed_candidate_has_the_name_that_the_client_knows(rig, tmp_path):
    rules = rule_file(tmp_path, "{match: {tool: deploy}, rename: ship}")
    server = await served(rig, settings=NO_TURNS | {"rules": rules})
    await hanging(client := rig.modern())
    asking = asyncio.create_task(client.call("ship", LOOSE))
    await held(server)
    await rig.clock.advance(1)
    assert message_of(await asking).endswith('"hang", "ship".')


async def test_a_legacy_client_gets_at_once_what_needs_no_review_although_another_tool_does(rig, tmp_path):
    webhook, rules = await Webhook().start(rig), rule_file(tmp_path, "{match: {tool: where}, review: always}")
    server = await served(rig, settings={"review.access": "webhook", "review.webhook": webhook.url, "rules": rules})
    client = await rig.legacy(capabilities={"elicitation": {"form": {}}})
    stream, _ = await client.stream(), [await hanging(client) for _ in range(2)]
    asking = asyncio.create_task(server.sessions["s1"].ask(ELICIT, form()))
    question = await stream.next()
    assert question["params"] == form()
    await client.answer(question, YES["answer"])
    assert said(await asking) == "yes"


async def test_the_second_question_of_a_call_under_review_does_not_escape_through_another_call(rig, tmp_path):
    webhook, rules = await Webhook().start(rig), rule_file(tmp_path, "{match: {tool: deploy}, review: always}")
    settings = {"review.access": "webhook", "review.webhook": webhook.url, "rules": rules}
    server = await served(rig, settings=NO_TURNS | settings)
    await (client := rig.modern()).call("deploy", LOOSE)
    await asyncio.sleep(0.05)  # the gateway waits this out in real time, before it counts the call as waiting
    await hanging(client)
    asking = asyncio.create_task(server.sessions["s1"].ask(ELICIT, form("And this?")))
    await held(server, 2)
    await rig.clock.advance(1)
    assert (await webhook.message(2))["prompt"].startswith(f"And this?{AMONG}")
    asking.cancel()


async def test_a_recording_marks_the_calls_whose_questions_may_be_mixed(rig, tmp_path):
    server = await served(rig, settings=NO_TURNS | {"record.file": str(file := tmp_path / "calls.jsonl")})
    slow = await hanging(client := rig.modern())
    asking = asyncio.create_task(client.call("deploy", LOOSE))
    await held(server)
    await rig.clock.advance(1)
    await client.retry(await asking, YES)
    server.release.set()
    await slow.end()
    await client.call("where")
    await rig.gateway.close()
    calls = [line for line in map(json.loads, file.read_text().splitlines()) if line.get("method") == "tools/call"]
    assert [line.get("incomplete") for line in calls] == ["mixed_questions", "mixed_questions", None]
