"""The rule action `review`, and reviews beside the other actions."""

import asyncio

import pytest

from gateway.config.watching import POLL_SECONDS
from tests.behaviour.auth.issuer import Issuer
from tests.behaviour.policy.helpers import rule_file
from tests.behaviour.reviews.helpers import (
    APPS_AND_NO_FORMS,
    LEGACY,
    VIEW,
    Page,
    Webhook,
    answers,
    await_review,
    client_of,
    decide,
    hitl,
    reviewed,
)
from tests.support.scripted_clients import EVERYTHING, META, accept, until
from tests.support.scripted_server import MODERN, RpcError, form, text

STATE = "mcp-era-gateway/state"
every_pairing = pytest.mark.parametrize(
    ("era", "revision"), [(era, revision) for era in (LEGACY, MODERN) for revision in (LEGACY, MODERN)]
)


@pytest.fixture
def rules(tmp_path):
    def write(*lines):
        (path := tmp_path / "rules.yaml").write_text("rules:\n" + "".join(f"  - {line}\n" for line in lines))
        return {"rules": str(path)}

    return write


@every_pairing
async def test_always_takes_one_tools_forms_from_a_client_that_has_them(rig, rules, era, revision):
    webhook = await Webhook().start(rig)
    settings = rules("{match: {tool: deploy}, review: always}") | {"review.webhook": webhook.url}
    await reviewed(rig, revision, "webhook", settings)
    client = await client_of(rig, era, EVERYTHING)
    assert (await client.request("tools/list")).result["tools"][-1]["name"] == "await_review"
    case = hitl(await client.call("deploy", {"ask": ["form"]}))
    await decide(rig, (await webhook.message())["review_url"], field0="yes")
    assert answers(await await_review(client, case)) == [accept(answer="yes")]

    native = await client.open("tools/call", {"name": "rollback", "arguments": {"ask": ["form"]}})
    await native.next()
    assert b'"requestedSchema"' in native.raw


async def test_always_gives_the_hosts_user_no_app(rig, rules):
    await reviewed(rig, settings=rules("{review: always}") | {"timeouts.hold": 7})
    case = hitl(await (client := await client_of(rig, MODERN, APPS_AND_NO_FORMS)).call("deploy", {"ask": ["form"]}))
    joined = await client.call("deploy", {"ask": ["form"]})
    assert VIEW not in joined.result.get("_meta", {})
    assert case["review_url"] in joined.text


async def test_never_for_a_tool_fails_as_without_reviews(rig, rules):
    await reviewed(rig, settings=rules("{match: {tool: deploy}, review: never}"))
    client = await client_of(rig)
    assert (await client.call("deploy", {"ask": ["form"]})).error["code"] == -32021
    hitl(await client.call("rollback", {"ask": ["form"]}))


async def test_never_for_a_client_tells_the_server_the_truth(rig, rules):
    server = await reviewed(rig, MODERN, settings=rules("{match: {client: cron}, review: never}"))
    client = await client_of(rig)
    for name, tools, lent in (("cron", 2, {}), ("chat", 3, {"elicitation": {"form": {}, "url": {}}})):
        listed = await client.request("tools/list", meta={f"{META}clientInfo": {"name": name, "version": "1"}})
        assert len(listed.result["tools"]) == tools
        assert server.got("tools/list")[-1].message["params"]["_meta"][f"{META}clientCapabilities"] == lent


@every_pairing
async def test_other_rules_come_first(rig, rules, era, revision):
    lines = (
        "{match: {tool: rollback}, decline: if_unsupported}",
        "{roots: [/srv]}",
        "{match: {tool: deploy}, rename: ship}",
    )
    await reviewed(rig, revision, settings=rules(*lines, "{match: {tool: deploy}, timeouts: {park: 2h}}"))
    client = await client_of(rig, era)
    assert answers(await client.call("rollback", {"ask": ["form"]})) == [{"action": "decline"}]
    case = hitl(await client.call("ship", {"ask": ["form", "roots"]}))
    await rig.clock.advance(1500)
    assert "Tool ship" in (await decide(rig, case["review_url"], field0="yes")).text
    assert answers(await await_review(client, case)) == [accept(answer="yes"), {"roots": [{"uri": "file:///srv"}]}]


async def test_a_call_that_became_a_task_ends_in_the_pending_result(rig, rules):
    server = await reviewed(rig, settings=rules("{promote_after: 0}"))
    starts = asyncio.Event()

    @server.tool
    async def slow(turn):
        await starts.wait()
        return await server.tools["deploy"](turn)

    client = await client_of(rig, MODERN, {"extensions": {"io.modelcontextprotocol/tasks": {}}})
    task = {"taskId": (await client.call("slow", {"ask": ["form"]})).result["taskId"]}
    starts.set()
    while (found := (await client.request("tasks/get", task)).result)["status"] == "working":
        pass
    case = hitl(found["result"])
    await decide(rig, case["review_url"], field0="yes")
    assert answers(await await_review(client, case)) == [accept(answer="yes")]


async def test_the_scopes_of_the_tool_are_needed_for_its_result(rig, rules):
    async with Issuer(rig.clock) as issuer:
        await reviewed(rig, settings=rules("{match: {tool: deploy}, scopes: ops}") | issuer.settings())
        wide, narrow = [await client_of(rig, headers=issuer.headers(scope=scope)) for scope in ("ops", "read")]
        case = hitl(await wide.call("deploy", {"ask": ["form"]}))
        assert case["review_url"].startswith("https://mcp.example.com/reviews/")
        assert (await await_review(narrow, case)).status == 403
        assert (await narrow.call("deploy", {"ask": ["form"]})).status == 403


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
@pytest.mark.parametrize("state", ["auto", "kept", "none", "shared"])
async def test_a_client_with_a_session_for_each_call_finishes_a_confirmed_call(rig, rules, revision, state):
    settings = rules("{match: {destructiveHint: true}, confirm: true}") | {"sessions.state": state}
    server = await reviewed(rig, revision, settings=settings)
    case = hitl(await (first := await client_of(rig, LEGACY)).call("deploy", {"ask": ["form"]}))
    await first.delete()
    await (await decide(rig, case["review_url"])).press(field0="yes")
    reply = await await_review(last := await client_of(rig, LEGACY), case)
    assert (answers(reply), reply.result.get("_meta", {}).get(STATE)) == ([accept(answer="yes")], None)
    assert len([call for call in server.got("tools/call") if "requestState" not in call.message["params"]]) == 1
    await last.delete()
    await until(lambda: len(server.sessions) == (revision == LEGACY and state == "shared"))


@pytest.mark.parametrize("state", ["auto", "kept"])
async def test_a_confirmed_call_is_told_of_the_state_that_ended_with_its_session(rig, rules, state):
    server = await reviewed(rig, settings=rules("{match: {tool: deploy}, confirm: true}") | {"sessions.state": state})
    await (first := await client_of(rig, LEGACY)).call("rollback")
    case = hitl(await first.call("deploy"))
    await first.delete()
    await decide(rig, case["review_url"])
    reply = await await_review(await client_of(rig, LEGACY), case)
    if state == "auto":
        assert (reply.result["_meta"][STATE], server.runs["deploy"]) == ("lost", 0)
    else:
        assert (reply.error["data"]["reason"], server.runs["deploy"]) == ("state_lost", 0)


@pytest.mark.parametrize("access", ["webhook", None])
async def test_always_keeps_a_servers_url_error_from_a_legacy_client_with_url_mode(rig, rules, access):
    settings = rules("{review: always}") | {"review.webhook": (await Webhook().start(rig)).url}
    server = await reviewed(rig, access=access, settings=settings)

    @server.tool
    async def pay(turn):
        asked = {"mode": "url", "message": "Pay", "url": "https://example.com/pay", "elicitationId": "e1"}
        raise RpcError(-32042, "Visit", {"elicitations": [asked]})

    reply = await (await client_of(rig, LEGACY, EVERYTHING)).call("pay")
    if access is None:  # the rule does nothing without reviews
        assert reply.error["code"] == -32042
    else:
        assert b"example.com" not in reply.raw
        assert hitl(reply)["prompt"] == "Pay"


async def test_a_confirmation_shows_each_argument_once_and_none_can_pass_for_another(rig, rules):
    await reviewed(rig, settings=rules("{confirm: true}"))
    arguments = {"a": False, "b": "false", "path": "/ ", "note": "hi\nforce: no"}
    case = hitl(await (client := await client_of(rig, MODERN, APPS_AND_NO_FORMS)).call("deploy", arguments))
    view = (await await_review(client, case)).result["_meta"][VIEW]
    assert ("Run the tool deploy?</h1>" in view["html"], view["html"].count("path")) == (True, 1)
    assert "<dd><code>hi\nforce: no</code></dd>" in view["html"]
    page = await Page.open(rig.http, case["review_url"])
    assert (page.text.count("path"), 'a false b "false" path "/ "' in page.text) == (1, True)


async def test_the_approver_is_told_when_the_accepted_call_fails(rig, rules):
    await reviewed(rig, settings=rules("{confirm: true}"))
    case = hitl(await (client := await client_of(rig)).call("no_such_tool"))
    await decide(rig, case["review_url"])
    await await_review(client, case)
    assert "but the call then failed" in (await Page.open(rig.http, case["review_url"])).text


async def test_always_reviews_the_loose_questions_of_two_calls_in_one_session(rig, rules):
    settings = rules("{review: always}") | {"review.webhook": (webhook := await Webhook().start(rig)).url}
    server = await reviewed(rig, access="webhook", settings=settings)

    @server.tool
    async def loose(turn):
        await until(lambda: turn.session.stream is not None)
        await turn.ask("elicitation/create", form(turn.arguments["what"]), on_get=True)
        return text("done")

    client = await client_of(rig, LEGACY, EVERYTHING)
    for what in ("first", "second"):
        assert hitl(await client.call("loose", {"what": what}))["prompt"] == what
    assert (await webhook.message(2))["prompt"] == "second"


async def test_clients_hear_that_a_reload_has_given_them_await_review(rig, tmp_path):
    await reviewed(rig, MODERN, settings={"rules": str(rule_file(tmp_path, "{review: never}"))})
    client = await client_of(rig, MODERN, {"elicitation": {"form": {}, "url": {}}})
    listen = await client.open("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
    await listen.next()
    assert "await_review" not in str((await client.request("tools/list")).result)
    rule_file(tmp_path, "{match: {tool: deploy}, review: always}")
    await rig.clock.advance(2 * POLL_SECONDS)
    assert (await listen.next())["method"] == "notifications/tools/list_changed"
    assert (await client.request("tools/list")).result["tools"][-1]["name"] == "await_review"
