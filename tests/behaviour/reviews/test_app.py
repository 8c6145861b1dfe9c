"""The App in real Chromium, under a host that is built on the official ext-apps bridge."""

import os

import pytest

from tests.behaviour.auth.issuer import Issuer
from tests.behaviour.reviews.helpers import (
    APPS_AND_NO_FORMS,
    MARKUP,
    VIEW,
    Webhook,
    await_review,
    client_of,
    details,
    elicit,
    hitl,
    reviewed,
)
from tests.support.peers import NODE_PEERS, node_program
from tests.support.processes import run
from tests.support.scripted_server import MODERN

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def host_script():
    return run(
        node_program("rolldown", NODE_PEERS / "apps_host.mjs", "--platform", "browser", "--format", "iife")
    ).stdout


async def open_host(rig, page, host_script, mode):
    await page.goto(f"http://{rig.gateway.admin_address}/healthz")
    await page.set_content("<body></body>")
    await page.add_script_tag(content=host_script)
    return await page.evaluate("([url, mode]) => connect(url, mode)", [rig.gateway.url_of("default"), mode])


async def call_as_model(page, name, **arguments):
    return await page.evaluate("([name, args]) => callAsModel(name, args)", [name, arguments])


@pytest.mark.parametrize("mode", ["legacy", {"pin": MODERN}], ids=["legacy", "modern"])
async def test_a_host_with_apps_and_no_forms_finishes_the_call(rig, page, host_script, start_peer, mode):
    peer, webhook = start_peer("legacy"), await Webhook().start(rig)
    review = {"review.access": "webhook", "review.webhook": webhook.url, "review.app": True}
    await rig.serve(peer.url, review | {"http.allowed_origins": "*"})
    offered = await open_host(rig, page, host_script, mode)
    assert ("await_review" in offered, "answer_review" in offered) == (True, False)

    case_id = hitl(await call_as_model(page, "two_rounds", label="deploy"))["case_id"]
    hitl(await call_as_model(page, "await_review", case_id=case_id))
    app = page.frame_locator("iframe")
    await app.locator(".arguments").get_by_text("deploy").wait_for()
    for field, value in (("first", "one"), ("second", "two")):
        await app.get_by_label(field).fill(value)
        if folder := os.environ.get("REVIEW_SCREENSHOTS"):
            await page.locator("iframe").screenshot(path=f"{folder}/review-app.png")
        await app.get_by_role("button", name="Accept").click()
    await app.get_by_role("heading", name="Accepted.").wait_for()
    assert case_id in await (await page.wait_for_function("messages[0]?.content[0].text")).json_value()

    result = await call_as_model(page, "await_review", case_id=case_id)
    assert result["content"][0]["text"] == "deploy: one, two"
    assert peer.runs() == {"deploy": 1}


async def test_the_app_keeps_a_refused_entry_and_opens_a_servers_page(rig, page, host_script):
    server = await reviewed(rig, settings={"http.allowed_origins": "*"})
    await open_host(rig, page, host_script, "legacy")
    schema = {"type": "object", "properties": {"ticket": {"type": "string", "pattern": "^CHG"}}}

    @server.tool
    async def deploy(turn):
        await turn.ask("elicitation/create", {"message": "Ticket?", "requestedSchema": schema})
        await turn.ask("elicitation/create", {"mode": "url", "message": "Go", "url": "https://example.com/go"})
        await turn.ask("ping")
        await turn.session.stream_ends.wait()

    await call_as_model(page, "await_review", case_id=hitl(await call_as_model(page, "deploy"))["case_id"])
    app = page.frame_locator("iframe")
    await app.get_by_label("ticket").fill("1")
    await app.get_by_role("button", name="Accept").click()
    await app.locator(".field").get_by_text("must match the pattern").wait_for()
    assert (await app.get_by_label("ticket").input_value(), server.answers()) == ("1", [])
    await app.get_by_label("ticket").fill("CHG-1")
    await app.get_by_role("button", name="Accept").click()
    await app.get_by_text("https://example.com/go").wait_for()
    await app.get_by_role("button", name="Accept").click()
    await app.get_by_role("link", name="Continue to the server's page").click()
    await page.wait_for_function("links[0] === 'https://example.com/go'")


async def test_the_app_shows_and_checks_a_form_as_the_page_does(rig, page, host_script):
    server = await reviewed(rig, settings={"http.allowed_origins": "*"})
    await open_host(rig, page, host_script, "legacy")
    first = elicit(
        MARKUP,
        {
            "notes": {"type": "string", "default": "one\r\ntwo\n"},
            "hosts": {"type": "array", "items": {"type": "string"}},
            "size": {"$ref": "#/$defs/Size"},
            "amount": {"type": "number"},
            "moment": {"type": "string", "format": "date-time"},
            "limits": {"type": "object", "default": {"most": 7}},
        },
    )
    first[1]["requestedSchema"]["$defs"] = {"Size": {"type": "string", "enum": ["small", "large"]}}
    second = elicit("Second?", {"nested": {"type": "object"}}, ["nested"])
    script = "SELECT 1;\n" * 21_100 + "DROP TABLE users;"
    case_id = hitl(await call_as_model(page, "deploy", ask=[first, second], script=script))["case_id"]
    await call_as_model(page, "await_review", case_id=case_id)
    app = page.frame_locator("iframe")
    await app.get_by_text('The server will use {"most":7}').wait_for()
    assert (await app.locator(".arguments").inner_text()).endswith(script)
    assert await app.locator("img, b").count() == 0
    for label, value in {"hosts": "a\nb", "amount": "50-", "moment": "2026-01-31T09:30"}.items():
        await app.get_by_label(label).fill(value)
    await app.get_by_label("size").select_option("large")
    await app.get_by_role("button", name="Accept").click()
    await app.locator(".field", has_text="amount").get_by_text("Enter a number.").wait_for()
    await app.get_by_label("amount").fill("50")
    await app.get_by_role("button", name="Accept").dblclick()

    await app.get_by_role("heading", name="Second?").wait_for()
    await app.get_by_role("button", name="Accept").click()
    await app.get_by_text("can only be declined or cancelled").wait_for()
    content = {"notes": "one\r\ntwo\n", "hosts": ["a", "b"], "size": "large", "amount": 50}
    assert [item.message["result"]["content"] for item in server.answers()] == [
        content | {"moment": "2026-01-31T09:30:00Z"}
    ]


async def test_the_app_gets_no_key_of_the_page_and_no_html_from_the_server(rig):
    server = await reviewed(rig)

    @server.tool
    async def deploy(turn):
        await turn.ask(*elicit("Sure?", {}))
        return {"content": [], "_meta": {VIEW: {"html": MARKUP}}}

    case = hitl(await (client := await client_of(rig, MODERN, APPS_AND_NO_FORMS)).call("deploy"))
    view = (await await_review(client, case)).result["_meta"][VIEW]
    assert "megrk_" not in view["html"]
    given = {"case_id": case["case_id"], "key": view["key"], "entries": "number=1&action=accept"}
    assert (await client.call("answer_review", given)).result["isError"] is False
    assert (await await_review(client, case)).result["_meta"][VIEW] == {}


async def test_the_key_answers_only_its_own_case(rig):
    server = await reviewed(rig)
    client = await client_of(rig, MODERN, APPS_AND_NO_FORMS)
    first, second = [hitl(await client.call(tool, {"ask": ["form"]})) for tool in ("deploy", "rollback")]
    given = {"key": (await await_review(client, first)).result["_meta"][VIEW]["key"], "number": 1, "action": "accept"}
    assert (
        details(await client.call("answer_review", given | {"case_id": second["case_id"]}))["reason"]
        == "review_forbidden"
    )
    stale = await client.call("answer_review", given | {"case_id": first["case_id"], "number": 2})
    assert "no longer open" in stale.text
    assert server.answers() == []


async def test_the_key_reaches_no_client_without_apps_which_may_show_it_to_its_model(rig):
    settings = {"review.webhook": (await Webhook().start(rig)).url, "review.app": True}
    await reviewed(rig, access="webhook", settings=settings)
    case = hitl(await (await client_of(rig, MODERN, APPS_AND_NO_FORMS)).call("deploy", {"ask": ["form"]}))
    assert b"megrk_" not in (await await_review(await client_of(rig), case)).raw


@pytest.mark.parametrize("allow_caller", [True, False])
async def test_the_app_is_off_where_the_caller_may_not_answer(rig, allow_caller):
    async with Issuer(rig.clock) as issuer:
        sign_in = {"issuer": issuer.url, "client_id": "gateway", "approvers": "ada", "allow_caller": allow_caller}
        tokens = {"auth.mode": "jwt", "auth.jwt.issuer": issuer.url, "auth.jwt.audience": "mcp"}
        await reviewed(rig, access="sign_in", settings=tokens | {"review.sign_in": sign_in, "review.app": True})
        client = await client_of(rig, MODERN, APPS_AND_NO_FORMS, issuer.headers("ada", aud="mcp"))
        listed = await client.request("tools/list")
    assert (b"ui://" in listed.raw, b"answer_review" in listed.raw) == (allow_caller, allow_caller)


async def test_the_app_can_be_turned_off(rig):
    await reviewed(rig, settings={"review.app": False})
    listed = await (await client_of(rig, MODERN, APPS_AND_NO_FORMS)).request("tools/list")
    assert (b"ui://" in listed.raw, b"answer_review" in listed.raw) == (False, False)
