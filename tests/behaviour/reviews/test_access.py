"""Who can answer under `browser`, `webhook` and `link`, and that the model is not among them."""

import asyncio
import base64
import hmac
import json
import os
import re
from pathlib import Path

import jsonschema
import pytest
import referencing
from click.testing import CliRunner

from gateway.cli.validate import validate
from gateway.config.load import load_settings
from gateway.config.values import ConfigError
from tests.behaviour.reviews.helpers import (
    APPS_AND_NO_FORMS,
    Page,
    Webhook,
    answers,
    await_review,
    client_of,
    decide,
    details,
    fake_browser,
    hitl,
    reviewed,
    try_all_that_the_model_saw,
)
from tests.support.scripted_clients import META, accept, until
from tests.support.scripted_server import MODERN, form
from tests.support.tools import ROOT

KEY = b"0123456789abcdef01234567"


@pytest.fixture
def opened(tmp_path, monkeypatch):
    program, opened = fake_browser(tmp_path)
    monkeypatch.setenv("BROWSER", program)
    return opened


@pytest.mark.parametrize(
    "capabilities", [{}, APPS_AND_NO_FORMS, {"elicitation": {"url": {}}}], ids=["none", "app", "url"]
)
@pytest.mark.parametrize("access", ["browser", "webhook"])
async def test_nothing_that_the_model_sees_lets_it_answer(rig, opened, access, capabilities):
    webhook = await Webhook().start(rig)
    server = await reviewed(rig, access=access, settings={"review.webhook": webhook.url, "timeouts.hold": 7})
    client = await client_of(rig, MODERN, capabilities)
    case = await try_all_that_the_model_saw(rig, client)
    assert server.answers() == []

    link = (await until(opened.read_text)).strip() if access == "browser" else (await webhook.message())["review_url"]
    await decide(rig, link, field0="yes")
    assert answers(await await_review(client, case)) == [accept(answer="yes")]


async def test_under_link_the_model_can_answer(rig):
    """It also shows that the attempts of the test above would succeed if they could."""
    server = await reviewed(rig, settings={"timeouts.hold": 7})
    await try_all_that_the_model_saw(rig, await client_of(rig))
    assert [item.message["result"]["action"] for item in server.answers()] == ["accept"]


async def test_a_second_round_opens_no_second_tab(rig, opened):
    await reviewed(rig, access="browser")
    case = hitl(await (client := await client_of(rig)).call("deploy", {"ask": ["form", "form"]}))
    await (await decide(rig, (await until(opened.read_text)).strip(), field0="a")).press(field0="b")
    assert len(answers(await await_review(client, case))) == 2
    await client.call("rollback", {"ask": ["form"]})
    links = await until(lambda: len(lines := opened.read_text().split()) > 1 and lines)
    assert [case["case_id"] in link for link in links] == [True, False]


async def test_the_caller_is_told_when_no_browser_opens(rig, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "TERM"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("BROWSER", "false")
    await reviewed(rig, access="browser")
    case = hitl(await (client := await client_of(rig)).call("deploy", {"ask": ["form"]}))
    told = await await_review(client, case)
    assert (details(told)["reason"], "no browser could be opened" in told.text) == ("review_undelivered", True)


async def test_the_webhook_is_signed_and_its_text_stays_text(rig):
    webhook = await Webhook().start(rig)
    secret = "whsec_" + base64.b64encode(KEY).decode()
    await reviewed(rig, access="webhook", settings={"review.webhook": webhook.url, "review.webhook_secret": secret})
    asked = ["elicitation/create", form("<!channel> `see`\n<https://example.com|this>")]
    named = {f"{META}clientInfo": {"name": "ada", "version": "1"}}
    await (await client_of(rig)).call("deploy", {"ask": [asked], "password": "hunter2"}, meta=named)
    message, (headers, body) = await webhook.message(), webhook.requests[0]
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    assert headers["webhook-signature"] == "v1," + base64.b64encode(hmac.digest(KEY, signed, "sha256")).decode()
    quoted = "`&lt;!channel&gt; 'see' &lt;https://example.com|this&gt;`"
    who = "An unverified client, `ada`,"
    assert message["text"] == f"{who} needs an answer to run `deploy`: {quoted}\n{message['review_url']}"
    assert b"hunter2" not in body


@pytest.mark.parametrize("recovers", [True, False])
async def test_a_webhook_that_is_down_is_tried_again(rig, recovers):
    (webhook := await Webhook().start(rig)).status = 503
    server = await reviewed(
        rig, access="webhook", settings={"review.webhook": webhook.url, "review.webhook_timeout": 1.5}
    )
    case = hitl(await (client := await client_of(rig)).call("deploy", {"ask": ["form"]}))
    for pause in (0.5, 1):
        await until(lambda pause=pause: rig.clock.has_timer(pause))
        webhook.status = 200 if recovers and pause == 1 else 503
        await rig.clock.advance(pause)
    message = await webhook.message(3)
    assert len({headers["webhook-id"] for headers, _ in webhook.requests}) == 1
    if recovers:
        await decide(rig, message["review_url"], field0="yes")
        assert answers(await await_review(client, case)) == [accept(answer="yes")]
    else:
        told = await await_review(client, case)
        assert (details(told)["reason"], "HTTP 503" in told.text) == ("review_undelivered", True)
        assert "secret-path" not in told.text
        assert [item.message["result"] for item in await until(server.answers)] == [{"action": "cancel"}]


async def test_only_a_post_from_the_page_itself_decides(rig):
    server = await reviewed(rig)
    link = hitl(await (await client_of(rig)).call("deploy", {"ask": ["form"]}))["review_url"]
    page = await Page.open(rig.http, f"{link}&action=accept&number=1&field0=yes")
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
    assert (page.headers["Cache-Control"], page.headers["Referrer-Policy"]) == ("no-store", "same-origin")
    for headers in ({"Origin": "https://example.com"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert (await page.press(headers=headers)).status == 403
    assert (await page.press("approve")).status == 400
    assert (await page.press(at=link[:-1])).status == 403
    assert (await page.press(at=link + "é")).status == 403
    assert (await page.press(field0="x" * 9 * 2**20)).status == 413
    assert (await Page.open(rig.http, link, "POST", data=b"\xff\x00=%zz")).status == 400
    assert (await Page.open(rig.http, link, "DELETE")).status == 405
    assert server.answers() == []


def check_against_the_protocol(name, value):
    """The protocol's schemas are in no package. HITL_SCHEMA_DIR names a folder that holds them."""
    if folder := os.environ.get("HITL_SCHEMA_DIR"):
        schemas = {path.name: json.loads(path.read_text()) for path in Path(folder).glob("*.schema.json")}
        registry = [referencing.Resource.from_contents(s) for s in schemas.values()] @ referencing.Registry()
        jsonschema.validate(value, schemas[f"{name}.schema.json"], registry=registry)


async def test_the_hitl_object_and_its_poll_url(rig):
    await reviewed(rig)
    client, moment = await client_of(rig), r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ"
    first, second = [
        hitl(await client.call(tool, {"ask": [["elicitation/create", form("x" * 900)]]}))
        for tool in ("deploy", "rollback")
    ]
    check_against_the_protocol("hitl-object", first)
    page = r"http://127\.0\.0\.1:\d+/reviews/" + first["case_id"]
    shapes = {
        "spec_version": r"0\.8",
        "case_id": "review_[a-zA-Z0-9_-]+",
        "review_url": page + r"\?key=[\w-]+",
        "poll_url": page + "/status",
        "type": "input",
        "prompt": "x{499}…",
        "default_action": "abort",
        "created_at": moment,
        "expires_at": moment,
    }
    assert [name for name in first | shapes if not re.fullmatch(shapes[name], first[name])] == []

    async def poll(case):
        document = json.loads((await Page.open(rig.http, case["poll_url"])).html)
        check_against_the_protocol("poll-response", document)
        assert "private" not in json.dumps(document)
        return document["status"], document.get("result")

    assert await poll(first) == ("pending", None)
    await decide(rig, first["review_url"], field0="private")
    await rig.clock.advance(600)
    assert await asyncio.gather(poll(first), poll(second)) == [("completed", {"action": "submit"}), ("expired", None)]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"review.access": "webhook"}, "needs review.webhook"),
        ({"review.access": "sign_in"}, "needs review.sign_in.issuer"),
        ({"review.access": "everyone"}, "sign_in"),
        ({"review.access": "link", "public_url": "http://mcp.example.com"}, "https://"),
        (
            {"review.access": "sign_in", "review.sign_in": {"issuer": "http://id.example.com", "client_id": "a"}},
            "https://",
        ),
        (
            {"review.access": "sign_in", "review.sign_in": {"issuer": "https://id.example.com", "client_id": "a"}},
            "nobody",
        ),
    ],
)
async def test_settings_that_cannot_work_stop_the_start(rig, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        await rig.serve(await rig.server(), settings)


@pytest.mark.parametrize(("access", "cause"), [("link", "need --public-url"), ("browser", "listen on loopback")])
def test_validate_names_an_address_that_people_cannot_open(tmp_path, access, cause):
    (path := tmp_path / "gateway.yaml").write_text(
        f"upstream: http://127.0.0.1:9/mcp\nlisten: 0.0.0.0:80\nreview: {access}"
    )
    done = CliRunner().invoke(validate, ["--config", str(path)])
    assert (done.exit_code, cause in done.output) == (1, True)


def test_the_manuals_examples_load(tmp_path):
    examples = re.findall(r"```yaml\n(upstream.*?)```", (ROOT / "docs" / "approvals.md").read_text(), re.DOTALL)
    for example, access in zip(examples, ["webhook", "sign_in"], strict=True):
        (path := tmp_path / "gateway.yaml").write_text(example)
        variables = {"MCP_GATEWAY_REVIEW__WEBHOOK_SECRET": "0123456789abcdef"}
        review = load_settings({}, variables, path).review
        assert (review.access, review.webhook_secret) == (access, "0123456789abcdef")
