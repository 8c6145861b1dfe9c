"""Only a person's own act approves, and what a person decided is not lost."""

import asyncio
import json
import re

import pytest

from tests.behaviour.policy.helpers import converse, rule_file
from tests.behaviour.reviews.helpers import (
    APPS_AND_NO_FORMS,
    LEGACY,
    Page,
    Webhook,
    answers,
    asking_server,
    await_review,
    client_of,
    decide,
    details,
    fake_browser,
    hitl,
    reviewed,
)
from tests.support.clock import ManualClock
from tests.support.gateways import gateway_command
from tests.support.memory_store import MemoryStore
from tests.support.processes import free_port
from tests.support.scripted_clients import EVERYTHING, accept, until
from tests.support.scripted_server import MODERN, text

FORMS = {"elicitation": {}}
ASK = {"ask": ["form"]}
every_pairing = pytest.mark.parametrize(
    ("era", "revision"), [(a, b) for a in (LEGACY, MODERN) for b in (LEGACY, MODERN)]
)
SIGN_IN = {"review.sign_in": {"issuer": "http://127.0.0.1:9", "client_id": "gateway", "approvers": ["ada"]}}


async def test_a_host_that_shows_meta_to_the_model_gives_it_no_key(rig, tmp_path, monkeypatch):
    browser, opened = fake_browser(tmp_path)
    monkeypatch.setenv("BROWSER", browser)
    await reviewed(rig, access="browser", settings={"timeouts.hold": 7})
    pending = await (client := await client_of(rig, LEGACY, APPS_AND_NO_FORMS)).call("deploy", ASK)
    waiting = asyncio.create_task(await_review(client, hitl(pending)))
    assert "megrk_" in await until(opened.read_text)
    await until(lambda: rig.clock.has_timer(7))
    await rig.clock.advance(7)
    assert b"megrk_" not in pending.raw + (await waiting).raw


@pytest.mark.parametrize("access", ["sign_in", "webhook"])
@pytest.mark.parametrize("declared", [FORMS, APPS_AND_NO_FORMS])
@pytest.mark.parametrize("more", [[], ["{match: {client: '*'}, review: if_unsupported}"]])
async def test_only_approvers_confirm(rig, tmp_path, access, declared, more):
    settings = {"rules": str(rule_file(tmp_path, "{confirm: true}", *more)), "review.app": True}
    settings |= SIGN_IN if access == "sign_in" else {"review.webhook": (await Webhook().start(rig)).url}
    server = await reviewed(rig, access=access, settings=settings)
    client = await client_of(rig, LEGACY, declared)
    reply, questions = await converse(client, "deploy", [], accept(confirm=True))
    assert hitl(reply) and not questions and not server.got("tools/call")
    assert b"megrk_" not in reply.raw + (await client.call("deploy", {"ask": []})).raw


@pytest.mark.parametrize(
    ("rules", "runs"),
    [
        (["{confirm: true, review: if_unsupported}"], 1),
        (["{confirm: true}", "{match: {client: '*'}, review: never}"], 0),
    ],
)
async def test_the_operator_can_leave_a_confirmation_to_the_client_but_not_by_its_name(rig, tmp_path, rules, runs):
    server = await reviewed(rig, access="sign_in", settings=SIGN_IN | {"rules": str(rule_file(tmp_path, *rules))})
    _, questions = await converse(await client_of(rig, LEGACY, FORMS), "deploy", [], accept(confirm=True))
    assert (len(questions), server.runs["deploy"]) == (runs, runs)


@every_pairing
@pytest.mark.parametrize("declared", [FORMS, EVERYTHING])
async def test_a_question_that_is_cancelled_at_once_goes_to_a_review(rig, era, revision, declared):
    await reviewed(rig, revision)
    reply, _ = await converse(client := await client_of(rig, era, declared), "deploy", ["form"], {"action": "cancel"})
    await decide(rig, hitl(reply)["review_url"], field0="yes")
    assert answers(await await_review(client, hitl(reply))) == [accept(answer="yes")]


async def test_a_confirmation_that_a_host_accepts_by_itself_goes_to_a_review(rig, tmp_path):
    server = await reviewed(rig, settings={"rules": str(rule_file(tmp_path, "{confirm: true}"))})
    reply, _ = await converse(client := await client_of(rig, LEGACY, FORMS), "deploy", [], accept())
    assert not server.got("tools/call")
    await decide(rig, hitl(reply)["review_url"])
    assert (await await_review(client, hitl(reply))).text == "deploy"


async def test_a_confirmation_that_leaves_its_review_keeps_its_field(rig, tmp_path, start_replicas):
    server, store = await asking_server(rig, MODERN), MemoryStore(ManualClock())

    async def start(review):
        (folder := tmp_path / review).mkdir()
        rules = rule_file(folder, f"{{match: {{tool: deploy}}, confirm: true, review: {review}}}")
        return (await start_replicas(server, 1, {"review.access": "link", "rules": str(rules)}, store))[0]

    first, second = await start("always"), await start("never")
    case = hitl(await (client := await client_of(rig, MODERN, FORMS, url=first.url)).call("deploy", {"ask": []}))
    await first.close()
    client.url = second.url
    asked = await await_review(client, case)
    await client.retry(asked, dict.fromkeys(asked.result["inputRequests"], accept()))
    assert not server.got("tools/call")


@pytest.mark.parametrize(("action", "seconds"), [("decline", 0), ("cancel", 1.5)])
async def test_a_decline_and_a_persons_cancel_are_final(rig, action, seconds):
    await reviewed(rig)
    asked = await (client := await client_of(rig, MODERN, FORMS)).call("deploy", ASK)
    await rig.clock.advance(seconds)
    assert answers(await client.retry(asked, {"answer": {"action": action}})) == [{"action": action}]


@every_pairing
async def test_review_all_asks_no_client(rig, era, revision):
    await reviewed(rig, revision, settings={"review.all": True})
    assert hitl(await (await client_of(rig, era, FORMS)).call("deploy", ASK))["prompt"] == "Sure?"


async def test_no_two_polls_are_the_same_call_and_progress_says_where_to_answer(rig):
    await reviewed(rig, settings={"timeouts.hold_with_progress": 95})
    reply, polls = await (client := await client_of(rig, LEGACY)).call("deploy", ASK), []
    for seconds, meta in ((50, {}), (50, {}), (95, {"progressToken": "p"})):
        polls.append(int(re.search(r"poll (\d+)", reply.text)[1]))
        arguments = {"case_id": hitl(reply)["case_id"], "poll": polls[-1]}
        waiting = asyncio.create_task(client.call("await_review", arguments, meta=meta))
        await until(lambda seconds=seconds: rig.clock.has_timer(seconds))
        await rig.clock.advance(seconds)
        reply = await waiting
    assert polls == [1, 2, 3]
    assert hitl(reply)["review_url"] in reply.notified("notifications/progress")[0]["message"]
    await decide(rig, hitl(reply)["review_url"], field0="yes")
    assert answers(await await_review(client, hitl(reply))) == [accept(answer="yes")]


async def test_await_review_keeps_to_its_hold_while_the_server_is_unreachable(rig):
    server = await reviewed(rig, MODERN, settings={"timeouts.hold": 4})
    case = hitl(await (client := await client_of(rig, headers={"Authorization": "Bearer one"})).call("deploy", ASK))
    is_back, is_asked = asyncio.Event(), asyncio.Event()

    async def hang(request, message):
        is_asked.set()
        await is_back.wait()

    server.intercept = hang
    waiting = asyncio.create_task(await_review(client, case))
    await is_asked.wait()
    await rig.clock.advance(4)
    assert details(await waiting)["reason"] == "upstream_unreachable"
    is_back.set()


@pytest.mark.parametrize("era", [LEGACY, MODERN])
async def test_after_a_forwarded_token_is_refreshed_the_agent_gets_the_result_or_the_reason(rig, era):
    server = await reviewed(rig)
    case = hitl(
        await (client := await client_of(rig, era, headers={"Authorization": "Bearer one"})).call("deploy", ASK)
    )
    client.headers["Authorization"] = "Bearer two"
    if era == LEGACY:  # its session shows that it is the same caller
        assert hitl(await client.call("deploy", ASK))["case_id"] == case["case_id"]
    await decide(rig, case["review_url"], field0="yes")
    reply = await await_review(client, case)
    if era == LEGACY:
        assert answers(reply) == [accept(answer="yes")]
    else:
        assert (details(reply)["reason"], "do not send the call again" in reply.text) == ("wrong_caller", True)
    assert server.runs["deploy"] == 1


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
async def test_the_result_outlives_its_replica(rig, start_replicas, revision):
    server = await asking_server(rig, revision)
    first, second = await start_replicas(server, 2, {"review.access": "link", "sessions.state": "none"})
    case = hitl(await (client := await client_of(rig, url=first.url)).call("deploy", ASK))
    await decide(rig, case["review_url"], field0="yes")
    await until(lambda: not first.reviews.cases.open_count)
    await first.close()
    client.url = second.url
    assert (
        answers(await client.call("deploy", ASK)) == answers(await await_review(client, case)) == [accept(answer="yes")]
    )
    assert hitl(await client.call("deploy", ASK))["case_id"] != case["case_id"]


async def test_the_result_gives_way_to_no_other(rig):
    server = await reviewed(rig, settings={"limits.max_kept_bytes": 10_000})

    @server.tool
    async def large(turn):
        await server.tools["deploy"](turn)
        return text("x" * 6000)

    client = await client_of(rig)
    cases = [hitl(await client.call("large", ASK | {"n": number})) for number in range(3)]
    for case in cases:
        await (await Page.open(rig.http, case["review_url"])).press(field0="yes")
    await until(lambda: not rig.gateway.reviews.cases.open_count)
    assert "limits.max_kept_bytes" in (await client.call("deploy", ASK)).text
    assert [len((await await_review(client, case)).text) for case in cases] == [6000] * 3


@every_pairing
@pytest.mark.parametrize("has_numbers", [False, True])
async def test_a_pydantic_form_is_repaired_and_its_answer_mapped_back(rig, era, revision, has_numbers):
    await rig.serve(server := await asking_server(rig, revision))
    values, shown = ([1, 2], ["1", "2"]) if has_numbers else (["a", "b"], ["a", "b"])
    field = {"anyOf": [{"$ref": "#/$defs/Tier"}, {"type": "null"}], "default": None}
    tier = {"enum": values, "type": "integer" if has_numbers else "string"}
    schema = {"title": "Approval", "$defs": {"Tier": tier}, "type": "object", "properties": {"tier": field}}
    ask = [["elicitation/create", {"message": "Which?", "requestedSchema": schema}]]
    reply, (question,) = await converse(await client_of(rig, era, FORMS), "deploy", ask, accept(tier=shown[1]))
    repaired = {"type": "object", "properties": {"tier": {"type": "string", "enum": shown}}}
    assert (question["params"]["requestedSchema"], answers(reply)) == (repaired, [accept(tier=values[1])])
    assert len(server.got("tools/call")) == (2 if revision == MODERN else 1)


@pytest.mark.slow
async def test_a_review_that_a_headless_run_leaves_behind_says_that_the_agent_has_gone(rig, tmp_path):
    server, config = await asking_server(rig), tmp_path / "gateway.yaml"
    config.write_text(f"upstream: {server.url}\nreview: {{access: link, listen: '127.0.0.1:{free_port()}'}}\n")
    hello = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "headless", "version": "1"}}

    async def run(visit=None):
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(*gateway_command("stdio", "--config", config), **pipes)
        try:
            for method, params in (("initialize", hello), ("tools/call", {"name": "deploy", "arguments": ASK})):
                request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
                process.stdin.write(json.dumps(request).encode() + b"\n")
                reply = json.loads(await process.stdout.readline())
            return await Page.open(rig.http, visit) if visit else hitl(reply["result"])["review_url"]
        finally:
            process.stdin.close()
            await process.wait()

    assert "The agent has gone." in (await run(visit=await run())).text
    assert [item.message["result"] for item in server.answers()] == [{"action": "cancel"}] * 2
