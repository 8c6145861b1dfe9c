"""`confirm`: the gateway asks before it sends a call, and one approval is good for one run."""

import asyncio

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.config.values import ConfigError
from gateway.proxy.stages.policy.confirm_text import DEFAULT_TEMPLATE, fill
from gateway.proxy.stages.policy.loading import load_rules
from tests.behaviour.audit.helpers import decisions_in
from tests.behaviour.console.helpers import ladder
from tests.behaviour.policy.helpers import (
    LEGACY,
    answers_in,
    connect,
    converse,
    every_pairing,
    every_server,
    rule_file,
    serve,
)
from tests.behaviour.reviews.helpers import Page, await_review, hitl
from tests.support.clients import LEGACY_CLIENTS, MODERN_CLIENTS, call, run_client
from tests.support.scripted_clients import META, accept, until
from tests.support.scripted_server import CAPABILITIES, MODERN, RpcError, text
from tests.support.task_clients import BY_KEY, KEYS

pytestmark = pytest.mark.slow

DEPLOY = '{match: {tool: deploy}, confirm: "Deploy {service}?"}'
WITH_TASKS = CAPABILITIES | {"extensions": {f"{META}tasks": {}}}
TEXT = st.text('ab{}\\"\n\r\x0b\x1c\x85\u2028\u2029')
HINTS = {
    "plain": None,
    "destroys": {"destructiveHint": True},
    "adds": {"destructiveHint": False},
    "reads": {"readOnlyHint": True, "destructiveHint": True},
    "writes": {"readOnlyHint": False},
    "garbled": {"readOnlyHint": "true", "destructiveHint": 0},
}


def approval(asked):
    return {key: accept(confirm=True) for key in asked.result["inputRequests"]}


def message_of(asked):
    (request,) = asked.result["inputRequests"].values()
    return request["params"]["message"]


async def annotated(rig, revision, hints):
    """A server that lists one tool on each page, behind the example's rules."""
    server = await serve(rig, "confirm", revision)

    async def done(turn):
        return text("ran")

    async def page(turn):
        name = list(hints)[index := int(turn.params.get("cursor", 0))]
        tool = {"name": name, "inputSchema": {"type": "object"}} | ({"annotations": hints[name]} if hints[name] else {})
        return {"tools": [tool]} | ({"nextCursor": str(index + 1)} if index + 1 < len(hints) else {})

    server.tools, server.methods["tools/list"] = dict.fromkeys([*hints, "unlisted"], done), page
    return server


@every_pairing
@pytest.mark.parametrize("action", ["accept", "decline", "cancel"])
async def test_only_an_accepted_call_reaches_the_server(rig, tmp_path, era, revision, action):
    server = await serve(rig, rule_file(tmp_path, DEPLOY), revision)
    client = await connect(rig, era)
    reply, questions = await converse(client, "deploy", [], accept(confirm=True) | {"action": action})
    assert [question["params"]["message"] for question in questions] == ["Deploy (not given)?"]
    if action == "accept":
        assert reply.text == "deploy" and len(server.got("tools/call")) == 1
    else:
        assert reply.result["isError"] and "was not run" in reply.text and not server.got("tools/call")
    assert (await converse(client, "rollback", []))[1] == []


@every_pairing
async def test_the_servers_own_questions_follow_and_the_next_call_is_confirmed_again(rig, tmp_path, era, revision):
    await serve(rig, rule_file(tmp_path, DEPLOY), revision)
    client = await connect(rig, era)
    for _ in range(2):
        reply, questions = await converse(client, "deploy", ["form"], accept(answer="yes", confirm=True))
        assert [question["params"]["message"] for question in questions] == ["Deploy (not given)?", "Sure?"]
        assert answers_in(reply) == [accept(answer="yes", confirm=True)]


@pytest.mark.parametrize("name", [*LEGACY_CLIENTS, *MODERN_CLIENTS])
async def test_official_clients_show_it(rig, tmp_path, name):
    server = await serve(rig, rule_file(tmp_path, "{confirm: true}"), MODERN if name.startswith("py") else LEGACY)
    step = call("deploy", service="api", n=2)
    seen = await asyncio.to_thread(run_client, name, rig.gateway.url_of("default"), step, answers={"confirm": True})
    assert [asked["message"] for asked in seen.asked("elicitation/create")] == [
        'Run the tool deploy?\n\nservice: "api"\nn: 2'
    ]
    assert seen.texts == ["deploy"] and server.runs["deploy"] == 1


@every_server
async def test_an_approval_is_bound_to_its_caller_tool_and_arguments_and_runs_once(rig, tmp_path, revision):
    server = await serve(rig, rule_file(tmp_path, '{confirm: "Deploy {service}?"}'), revision, BY_KEY)
    ada, bob = (rig.modern(headers={"X-API-Key": key}) for key in KEYS.values())
    asked = await ada.call("deploy", {"service": "api"})
    assert message_of(asked) == "Deploy api?"
    retry = asked.params | {"requestState": asked.result["requestState"], "inputResponses": approval(asked)}
    for client, change, reason in [
        (bob, {}, "wrong_caller"),
        (ada, {"name": "rollback"}, "wrong_request"),
        (ada, {"arguments": {"service": "database"}}, "wrong_request"),
        (ada, {"requestState": "[]"}, "foreign"),
    ]:
        assert (await client.request("tools/call", retry | change)).error["data"]["reason"] == reason
    assert message_of(await ada.request("tools/call", retry | {"requestState": None})) == "Deploy api?"
    assert not server.got("tools/call")

    replies = await asyncio.gather(*(ada.request("tools/call", retry) for _ in range(5)))
    assert [reply.text for reply in replies] == ["deploy"] * 5
    await rig.clock.advance(400)
    assert (await ada.request("tools/call", retry)).error["data"]["reason"] in ("ended", "expired")
    assert len(server.got("tools/call")) == 1


@every_pairing
async def test_expiry_runs_nothing(rig, tmp_path, era, revision):
    server = await serve(rig, rule_file(tmp_path, "{confirm: true, timeouts: {park: 60}}"), revision)
    client = await connect(rig, era)
    reply = await client.open("tools/call", {"name": "deploy"})
    question = await reply.next()
    await rig.clock.advance(61)
    if era == "modern":
        reply = await client.retry(reply, approval(reply))
    else:
        await client.answer(question, accept(confirm=True))
    assert (await reply.end()).error["data"]["reason"] == "expired"
    assert not server.got("tools/call")


@every_server
@pytest.mark.parametrize(
    ("client_revision", "capabilities"),
    [(MODERN, {}), (MODERN, {"elicitation": {"url": {}}}), (LEGACY, {}), ("2025-03-26", {"elicitation": {}})],
)
async def test_with_no_way_to_ask_the_call_is_refused(rig, tmp_path, revision, client_revision, capabilities):
    server = await serve(rig, rule_file(tmp_path, DEPLOY), revision)
    client = rig.modern(capabilities) if client_revision == MODERN else await rig.legacy(client_revision, capabilities)
    error = (await client.call("deploy")).error
    assert error["code"] == -32021 and "was not run" in error["message"] and "--review" in error["message"]
    assert not server.got("tools/call")


@pytest.mark.parametrize("answer", [{}, {"action": "ACCEPT"}, {"action": ["accept"]}, {"content": {}}])
@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_a_malformed_answer_is_no_approval(rig, tmp_path, era, answer):
    server = await serve(rig, rule_file(tmp_path, DEPLOY))
    reply, _ = await converse(await connect(rig, era), "deploy", [], answer)
    assert reply.error and not server.got("tools/call")


@pytest.mark.parametrize("answer", [{"action": "accept"}, accept(), *(accept(confirm=no) for no in (False, "true", 1))])
@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_a_host_that_accepts_by_itself_approves_nothing(rig, tmp_path, era, answer):
    server = await serve(rig, rule_file(tmp_path, "{confirm: true}"))
    reply, (question,) = await converse(await connect(rig, era), "deploy", [], answer)
    form = question["params"]["requestedSchema"]
    assert (form["required"], form["properties"]["confirm"].keys()) == (["confirm"], {"type", "title"})
    assert reply.result["isError"] and "set to true" in reply.text and not server.got("tools/call")


@pytest.mark.parametrize("rule", ["{confirm: true}", '{confirm: "Run {script}?"}'])
@pytest.mark.parametrize("access", [None, "link"])
async def test_a_script_is_shown_whole_or_reviewed_or_refused(rig, tmp_path, rule, access):
    server = await serve(rig, rule_file(tmp_path, rule), LEGACY, {"review.access": access})
    client, short, long = rig.modern({"elicitation": {}}), *("SELECT 1; " * n + "DROP TABLE t" for n in (500, 21_100))
    assert short in message_of(await client.call("deploy", {"script": short}))
    reply = await client.call("deploy", {"script": long})
    if access is None:
        assert reply.result["isError"] and "limits.max_confirm_length" in reply.text
    else:
        assert hitl(reply)["type"] == "confirmation"
    assert not server.got("tools/call")


@pytest.mark.parametrize("era", ["modern", "legacy"])
@pytest.mark.parametrize("when", ["always", "if_unsupported"])
async def test_a_rule_that_declines_declines_it_too(rig, tmp_path, era, when):
    server = await serve(rig, rule_file(tmp_path, DEPLOY, f"{{decline: {when}}}"))
    reply, questions = await converse(await connect(rig, era, {}), "deploy", [])
    assert "declined" in reply.text and not questions and not server.got("tools/call")


@every_server
async def test_there_is_no_way_round_it(rig, tmp_path, revision):
    rules = [DEPLOY, "{match: {tool: deploy}, rename: ship, promote_after: 0}"]
    server = await serve(rig, rule_file(tmp_path, *rules), revision)
    server.capabilities = WITH_TASKS
    modern = rig.modern({"elicitation": {}, "extensions": {f"{META}tasks": {}}})
    assert (await modern.call("deploy")).error["message"] == "Unknown tool: deploy"
    assert message_of(await modern.call("ship", {"service": "api"})) == "Deploy api?"
    for params in (
        {"name": "ship", "arguments": {"service": "test"}, "Arguments": {"service": "live"}},
        {"name": "ship", "arguments": {"service": "test", "Service": "live"}},
        {"name": "ship", "arguments": '{"service": "live"}'},
    ):
        assert (await modern.request("tools/call", params)).error["data"]["reason"] == "invalid_params"

    legacy = await rig.legacy()
    as_task = await legacy.open("tools/call", {"name": "ship", "task": {}})
    await legacy.answer(await as_task.next(), {"action": "decline"})
    assert (await as_task.end()).result["isError"]
    await legacy.notify("tools/call", {"name": "ship"})

    batching = await rig.legacy("2025-03-26")
    message = {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "ship"}}
    reply = await (await batching.post([message | {"id": 1}, message, message | {"id": 2}])).end()
    responses = [item for sent in reply.messages for item in (sent if isinstance(sent, list) else [sent])]
    assert [response["error"]["code"] for response in responses] == [-32021] * 2
    assert (await legacy.call("rollback")).text == "rollback"
    assert [item.message["params"]["name"] for item in server.got("tools/call")] == ["rollback"]


@every_server
@pytest.mark.parametrize("action", ["accept", "decline"])
async def test_a_client_without_forms_gets_a_review(rig, tmp_path, revision, action):
    more = {"review.access": "link", "audit.file": str(tmp_path / "audit")}
    server = await serve(rig, rule_file(tmp_path, DEPLOY), revision, more)
    client = await rig.legacy("2025-03-26", {})
    case = hitl(await client.call("deploy", {"service": "api"}))
    assert case["prompt"] == "Deploy api?" and not server.got("tools/call")
    await (await Page.open(rig.http, case["review_url"])).press(action)
    result = await await_review(client, case)
    assert (result.text == "deploy", server.runs["deploy"]) == (action == "accept", int(action == "accept"))
    assert f"note Answered in the review: {action}" in await ladder(rig)
    await rig.gateway.close()
    [line] = decisions_in(tmp_path / "audit")
    assert (line["action"], line["decided_by"]) == (action, {"kind": "approver", "via": "link"})


async def test_a_confirmed_call_can_still_become_a_task(rig, tmp_path):
    server = await serve(rig, rule_file(tmp_path, DEPLOY), MODERN)
    server.capabilities = WITH_TASKS
    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "deploy", "task": {}})
    await client.answer(await reply.next(), accept(confirm=True))
    task = (await reply.end()).result["task"]
    assert (await client.request("tasks/result", {"taskId": task["taskId"]})).text == "deploy"
    assert server.runs["deploy"] == 1


async def test_nobody_is_asked_for_a_caller_that_the_server_turns_away(rig, tmp_path):
    server = await serve(rig, rule_file(tmp_path, DEPLOY))

    async def refuse(request, message):
        return web.Response(status=401, headers={"WWW-Authenticate": "Bearer"})

    server.intercept = refuse
    assert (await rig.modern(headers={"Authorization": "Bearer wrong"}).call("deploy")).status == 401


@every_server
@pytest.mark.parametrize("client_revision", [MODERN, LEGACY, "2024-11-05"])
async def test_destructive_tools_by_the_specifications_defaults_with_no_list_seen(rig, revision, client_revision):
    server = await annotated(rig, revision, HINTS)
    client = rig.modern({}) if client_revision == MODERN else await rig.legacy(client_revision, {})
    for name in [*HINTS, "unlisted"]:
        await client.call(name)
    assert set(server.runs) == {"adds", "reads"}


@pytest.mark.parametrize("news", ["time", "list", "notification"])
async def test_a_tool_that_becomes_destructive_is_noticed(rig, news):
    hints = {"tool": {"readOnlyHint": True}}
    server = await annotated(rig, LEGACY, hints)
    client = await rig.legacy(capabilities={})
    stream = await client.stream()
    assert [(await client.call("tool")).text for _ in range(2)] == ["ran"] * 2
    assert len(server.got("tools/list")) == 1
    hints["tool"] = None
    if news == "time":
        await rig.clock.advance(10)
    elif news == "list":
        await client.request("tools/list")
    else:
        await until(lambda: any(session.stream for session in server.sessions.values()))
        await server.publish("notifications/tools/list_changed")
        await stream.next()
    assert (await client.call("tool")).error["code"] == -32021


async def test_a_list_that_fails_leaves_every_tool_destructive(rig):
    server = await annotated(rig, LEGACY, HINTS)

    async def broken(turn):
        raise RpcError(-32603, "No list today")

    server.methods["tools/list"] = broken
    assert message_of(await rig.modern().call("reads")) == "Run the tool reads?\n\nIt is given no arguments."


async def test_the_example_lets_a_later_rule_exempt_a_tool(rig):
    await serve(rig, "confirm")
    assert (await rig.modern({}).call("search")).text == "search"


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ('{confirm: "Deploy {service?"}', "stands alone"),
        ('{confirm: "Deploy {}?"}', "an argument's name"),
        ('{confirm: "Deploy {service!r}?"}', "an argument's name"),
        ('{confirm: "Run {$name}?"}', r"\$tool"),
        ('{confirm: " "}', "true, false or a question"),
        ("{confirm: [a]}", "true, false or a question"),
        ("{match: {prompt: a}, confirm: true}", "acts on a tool"),
        ("{match: {client: a}, confirm: true}", "any name"),
        ("{match: {destructiveHint: true}, hide: true}", "destructiveHint"),
        ("{match: {prompt: a, destructiveHint: true}, decline: true}", "both a tool and a prompt"),
    ],
)
def test_mistakes_are_named(tmp_path, rule, cause):
    with pytest.raises(ConfigError, match=rf"rules\.yaml:2: .*{cause}"):
        load_rules(rule_file(tmp_path, rule))


@pytest.mark.parametrize(
    ("word", "asks"), [("yes", True), ("on", True), ('"true"', True), ("no", False), ("off", False)]
)
def test_switch_words_are_not_taken_for_a_question(tmp_path, word, asks):
    assert load_rules(rule_file(tmp_path, f"{{confirm: {word}}}"))[0].values["confirm"] is asks


def test_the_question_shows_values_whole():
    arguments = {"a": {"b": [1, None]}, "text": "x\n\u202e{a}", "long": "y" * 2500}
    assert fill("{{{$tool}}} {a.b} {a.b.c} {text}", "t", arguments) == r"{t} [1,null] (not given) x\n\u202e{a}"
    assert fill("{a}", "t", {"a": "é\xad\U000e0041\u3164"}) == r"é\u00ad\udb40\udc41\u3164"
    assert fill("{long}", "t", arguments) == "y" * 2500
    assert fill("{$arguments}", "t", dict.fromkeys(map(str, range(103)))).endswith("102: null")


@given(TEXT, st.dictionaries(TEXT, TEXT | st.lists(TEXT), min_size=1, max_size=5))
@settings(max_examples=50)
def test_no_argument_can_add_a_line(tool, arguments):
    assert len(fill(DEFAULT_TEMPLATE, tool, arguments).splitlines()) == 2 + len(arguments)
