"""The review page in real Chromium. REVIEW_SCREENSHOTS names a folder for the pictures in the docs."""

import asyncio
import os
import re

import pytest

from gateway.cluster.store.base import StoreDown
from tests.behaviour.reviews.helpers import (
    MARKUP,
    Page,
    answers,
    await_review,
    client_of,
    elicit,
    give_up,
    hitl,
    impatient_server,
    reviewed,
)
from tests.support.scripted_clients import META, accept

REGIONS = [{"const": "eu", "title": "Europe"}, {"const": "us", "title": "America"}]
EVERY_KIND = {
    "name": {"type": "string", "minLength": 2},
    "count": {"type": "integer", "maximum": 5},
    "ratio": {"type": "number", "default": 0.5},
    "sure": {"type": "boolean"},
    "region": {"type": "string", "oneOf": REGIONS},
    "size": {"type": "string", "enum": ["s", "l"], "enumNames": ["Small", "Large"], "default": "l"},
    "tags": {"type": "array", "items": {"type": "string", "enum": ["alpha", "beta"]}, "minItems": 1},
    "comment": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    "notes": {"type": "string", "default": "\none\ntwo"},
    "mail": {"type": "string", "format": "email"},
    "site": {"type": "string", "format": "uri"},
    "day": {"type": "string", "format": "date"},
    "moment": {"type": "string", "format": "date-time"},
}


async def test_every_kind_of_field_with_mistakes_in_place_on_a_phone(rig, page):
    server = await reviewed(rig)
    client = await client_of(rig, "2025-03-26")
    case = hitl(await client.call("deploy", {"ask": [elicit("Every kind", EVERY_KIND, ["name", "tags"])]}))
    await page.set_viewport_size({"width": 320, "height": 640})
    await page.goto(case["review_url"])
    assert await page.evaluate("document.documentElement.scrollWidth") == 320

    typed = {
        "count": "6",
        "mail": "ada",
        "site": "https://example.com/a",
        "day": "2026-01-31",
        "moment": "2026-01-31T09:30",
    }
    for label, value in typed.items():
        await page.get_by_label(label).fill(value)
    await page.get_by_label("sure").check()
    await page.get_by_label("region").select_option("Europe")
    await page.get_by_role("button", name="Accept").click()
    await page.get_by_role("alert").wait_for()
    mistakes = await page.locator(".field:has(.problem)").all_inner_texts()
    assert [(text.split()[0], text.strip().split("\n")[-1][:16]) for text in mistakes] == [
        ("name", "This is required"),
        ("count", "The most is 5."),
        ("tags", "Choose at least "),
        ("mail", "Enter an email a"),
    ]

    # From here on, by keyboard alone. The first mistake has the focus, and Enter in a field sends nothing.
    await page.wait_for_function("() => document.activeElement.id === 'field0'")
    await page.keyboard.type("Ada\n")
    await page.keyboard.press("Tab")
    await page.keyboard.type("5")
    await page.get_by_label("beta").press("Space")
    await page.get_by_label("mail").press("End")
    await page.keyboard.type("@example.com\n")
    assert server.answers() == []
    await page.get_by_role("button", name="Decline").press("Shift+Tab")
    await page.keyboard.press("Enter")
    await page.get_by_role("heading", name="Accepted.").wait_for()
    assert answers(await await_review(client, case))[0]["content"] == {
        "name": "Ada",
        "count": 5,
        "ratio": 0.5,
        "sure": True,
        "region": "eu",
        "size": "l",
        "tags": ["beta"],
        "notes": "\none\ntwo",
        "mail": "ada@example.com",
        "site": "https://example.com/a",
        "day": "2026-01-31",
        "moment": "2026-01-31T09:30:00Z",
    }
    await page.reload()
    assert len(server.answers()) == 1


async def test_text_stays_text_and_the_page_cannot_be_framed(rig, page):
    await reviewed(rig)
    fields = {
        MARKUP: {"type": "string", "description": MARKUP, "default": f'">{MARKUP}'},
        "a": {"type": "string", "title": MARKUP, "enum": [MARKUP]},
        "b": {"type": "string", "default": f"</textarea>\n{MARKUP}"},
    }
    script = ["elicitation/create", {"mode": "url", "message": "Go", "url": "javascript:alert(1)"}]
    arguments = {"ask": [elicit(MARKUP, fields), script], MARKUP: "safe\u202etxt.exe\ud800"}
    info = {f"{META}clientInfo": {"name": MARKUP, "version": "1"}}
    case = hitl(await (await client_of(rig)).call("deploy", arguments, meta=info))
    await page.goto(case["review_url"])
    assert await page.get_by_role("heading", level=1).inner_text() == MARKUP
    assert await page.locator("img, b, main script").count() == 0
    assert r"safe\u202etxt.exe\ud800" in await page.locator(".arguments").inner_text()
    for heading in ("Go", "Accepted."):
        await page.get_by_role("button", name="Accept").click()
        await page.get_by_role("heading", name=heading, exact=True).wait_for()
    assert await page.locator("a[href^=javascript]").count() == 0

    await page.goto("about:blank")
    await page.set_content(f'<iframe src="{case["review_url"]}"></iframe>')
    assert "Accepted" not in await page.frames[1].content()


async def test_light_and_dark(rig, page):
    server = await reviewed(rig, settings={"auth.keys": {"release-bot": "key-of-the-bot-0123456789"}})
    client = await client_of(rig, headers={"X-API-Key": "key-of-the-bot-0123456789"})
    fields = {
        "ticket": {"type": "string", "title": "Change ticket", "description": "For example, CHG-1042", "minLength": 5},
        "region": {"type": "string", "title": "First region", "oneOf": REGIONS, "default": "eu"},
        "notify": {"type": "boolean", "title": "Tell the on-call engineer", "default": True},
    }

    @server.tool
    async def deploy(turn):
        await turn.ask(*elicit("Deploy checkout 4.2.0 to production?", fields, ["ticket"]))

    info = {f"{META}clientInfo": {"name": "openai-agents", "version": "1"}}
    case = hitl(await client.call("deploy", {"service": "checkout", "version": "4.2.0"}, meta=info))
    await page.goto(case["review_url"])
    colours = {}
    for scheme, width in (("light", 720), ("dark", 375)):
        await page.emulate_media(color_scheme=scheme)
        await page.set_viewport_size({"width": width, "height": 700})
        colours[scheme] = await page.locator("main").evaluate("main => getComputedStyle(main).backgroundColor")
        if folder := os.environ.get("REVIEW_SCREENSHOTS"):
            await page.screenshot(path=f"{folder}/review-{scheme}.png", full_page=True, animations="disabled")
        await page.get_by_role("button", name="Accept").click()
        await page.get_by_role("alert").wait_for()
    assert colours == {"light": "rgb(255, 255, 255)", "dark": "rgb(32, 35, 38)"}


@pytest.fixture(params=["scripts", "no scripts"])
async def any_page(request, page):
    return page if request.param == "scripts" else await page.context.browser.new_page(java_script_enabled=False)


async def press(page, name="Accept"):
    await page.get_by_role("button", name=name).click()


async def open_review(rig, page, *asks, **arguments):
    client = await client_of(rig)
    case = hitl(await client.call("deploy", {"ask": list(asks)} | arguments))
    await page.goto(case["review_url"])
    return client, case


@pytest.mark.parametrize("size", [211_000, 3_000_000])
async def test_arguments_are_shown_whole(rig, size):
    await reviewed(rig)
    script = "SELECT 1;\n" * (size // 10) + "DROP TABLE users;"
    deep = {"a": {"b": {"c": {"d": {"e": {"f": {"g": {"h": "the deepest"}}}}}}}}
    arguments = {"ask": ["form"], "script": script, "deep": deep, "wide": [*"x" * 2000, "the last"]}
    page = await Page.open(rig.http, hitl(await (await client_of(rig)).call("deploy", arguments))["review_url"])
    assert [part in page.html for part in (script, "the deepest", "the last")] == [True] * 3


async def test_a_long_script_ends_just_above_the_buttons_and_nothing_is_reordered(rig, page):
    await reviewed(rig)
    script = "SELECT 1;\n" * 21_100 + "DROP TABLE users;"
    change = {"files": [{"text": "one\ntwo"}]}
    await open_review(rig, page, elicit("Why? " * 100, {}), code='pay("אבג", 100, "דהו")', change=change, script=script)
    assert (await page.locator(".arguments").inner_text()).endswith(script)
    assert await page.locator(".arguments").evaluate("box => box.scrollHeight === box.clientHeight")
    assert await page.get_by_role("heading", level=1).inner_text() == "Read this question"
    assert (await page.locator(".rest").inner_text()).count("Why?") == 100

    async def left_of(text):
        return (await page.locator(".arguments").get_by_text(text, exact=True).last.bounding_box())["x"]

    assert await left_of("אבג") < await left_of("דהו")
    assert await left_of("change") < await left_of("files") < await left_of("text")
    assert await page.get_by_text("one two").inner_text() == "one\ntwo"


async def test_what_cannot_be_read_is_a_mistake_at_its_field(rig, any_page):
    server = await reviewed(rig)
    fields = {
        "amount": {"type": "number"},
        "day": {"type": "string", "format": "date"},
        "moment": {"type": "string", "format": "date-time"},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}},
    }
    await open_review(rig, any_page, elicit("Refund?", fields, ["tags"]))
    typed = {"amount": "50-", "day": "2026-02-30", "moment": "2026-02-30 09:30"}
    for label, value in typed.items():
        await any_page.get_by_label(label).press_sequentially(value)
    await press(any_page)
    await any_page.get_by_role("alert").wait_for()
    assert [text[:14] for text in await any_page.locator(".field .problem").all_inner_texts()] == [
        "Enter a number",
        "Enter a date, ",
        "Enter a date a",
        "Choose at leas",
    ]
    assert {label: await any_page.get_by_label(label).input_value() for label in typed} == typed
    assert server.answers() == []


async def test_a_second_tap_does_not_answer_the_next_question_and_a_reload_tells_the_truth(rig, any_page):
    server = await reviewed(rig)
    client, case = await open_review(rig, any_page, elicit("First?", {}), elicit("Second?", {}))
    await press(any_page)
    await any_page.get_by_role("heading", name="Second?").wait_for()
    # Time stands still for the veil, so that a slow machine taps as soon as a finger would.
    await (await any_page.context.new_cdp_session(any_page)).send("Animation.setPlaybackRate", {"playbackRate": 0})
    await any_page.reload()
    await any_page.get_by_role("button", name="Accept").click(force=True)  # as a finger, which does not wait
    assert len(server.answers()) == 1

    await (await any_page.context.new_cdp_session(any_page)).send("Animation.setPlaybackRate", {"playbackRate": 1})
    await press(any_page, "Decline")
    await any_page.get_by_role("heading", name="Declined.").wait_for()
    await any_page.reload()
    assert await any_page.get_by_role("alert").count() == 0
    assert [answer["action"] for answer in answers(await await_review(client, case))] == ["accept", "decline"]


async def test_the_same_answer_twice_is_one_answer_and_another_is_refused(rig):
    server = await reviewed(rig)
    link = hitl(await (await client_of(rig)).call("deploy", {"ask": ["form"]}))["review_url"]
    page = await Page.open(rig.http, link)
    given = page.hidden | {"action": "accept", "field0": "yes"}
    taps = [Page.open(rig.http, link, "POST", data=given, allow_redirects=False) for _ in range(3)]
    assert [reply.status for reply in (*await asyncio.gather(*taps[:2]), await taps[2])] == [303] * 3
    assert "Your answer was not used" in (await page.press(field0="no")).text
    assert [item.message["result"] for item in server.answers()] == [accept(answer="yes")]


async def test_the_page_follows_the_call_and_keeps_what_is_typed(rig, page):
    server, asks_again = await reviewed(rig), asyncio.Event()

    @server.tool
    async def deploy(turn):
        await turn.ask(*elicit("First?", {"why": {"type": "string"}}))
        await asks_again.wait()
        await turn.ask(*elicit("Second?", {}))

    await open_review(rig, page)
    await page.get_by_text("Decline tells the server no.").wait_for()
    await page.get_by_label("why").fill("because")
    await rig.clock.advance(300)
    await page.get_by_text("5 minutes").wait_for()
    assert await page.get_by_label("why").input_value() == "because"
    await page.get_by_role("button", name="Accept").click()
    await page.get_by_text("the call goes on").wait_for()
    asks_again.set()
    await page.get_by_role("heading", name="Second?").wait_for()
    await rig.clock.advance(600)
    await page.get_by_role("heading", name="This request has expired.").wait_for()


async def test_trouble_at_the_gateway_is_shown_beside_what_was_typed(rig, page, monkeypatch):
    server = await reviewed(rig)
    await open_review(rig, page, "form")
    await page.get_by_label("answer").fill("typed")

    async def fail(case_id):
        raise StoreDown

    with monkeypatch.context() as patch:
        patch.setattr(rig.gateway.reviews.cases, "look", fail)
        await page.get_by_role("button", name="Accept").click()
        await page.get_by_role("status").get_by_text("cannot be reached").wait_for()
    await page.get_by_role("button", name="Accept").click()
    await page.get_by_role("heading", name="Accepted.").wait_for()
    assert [item.message["result"] for item in server.answers()] == [accept(answer="typed")]


async def test_the_page_shows_how_the_call_ended(rig, page):
    server, may_end = await reviewed(rig), asyncio.Event()

    @server.tool
    async def deploy(turn):
        await turn.ask(*elicit("Sure?", {}))
        await may_end.wait()
        return {"content": [], "isError": True}

    await open_review(rig, page)
    await page.get_by_role("button", name="Accept").click()
    await page.get_by_text("the call goes on").wait_for()
    may_end.set()
    await page.get_by_text("the call then failed").wait_for()


async def test_the_page_says_what_becomes_of_a_late_answer_and_keeps_what_is_typed(rig, page):
    await rig.serve(server := await impatient_server(rig), {"review.access": "link"})
    await open_review(rig, page)
    await page.get_by_label("answer").fill("because")
    await give_up(rig, server)
    await page.get_by_text("The server has stopped waiting.").wait_for()
    assert await page.get_by_label("answer").input_value() == "because"
    await press(page)
    await page.get_by_text("The answer is kept, and the agent is told to send the call again.").wait_for()


async def test_the_page_says_when_a_stdio_gateways_agent_has_gone(rig, page):
    await reviewed(rig)
    _, case = await open_review(rig, page, "form")
    rig.gateway.reviews.cases.serves_one_agent = True
    of_an_earlier_run = await Page.open(rig.http, case["review_url"].replace("review_", "review_earlier"))
    assert of_an_earlier_run.text == "The agent has gone. Nothing more will run."
    await rig.gateway.close()
    await page.get_by_text(re.compile("nothing more will run", re.IGNORECASE)).wait_for()


async def test_a_second_question_that_lapsed_is_not_shown_as_accepted(rig):
    server = await reviewed(rig)

    @server.tool
    async def deploy(turn):
        await turn.ask(*elicit("First?", {}))
        await turn.send({"id": "q", "method": "elicitation/create", "params": elicit("Second?", {})[1]})
        await turn.notify("notifications/cancelled", {"requestId": "q"})
        return {"content": []}

    case = hitl(await (client := await client_of(rig)).call("deploy"))
    await (await Page.open(rig.http, case["review_url"])).press()
    await rig.clock.advance(600)
    await await_review(client, case)
    shown = (await Page.open(rig.http, case["review_url"])).text
    assert ("Accepted" in shown, "nobody answered" in shown.lower()) == (False, True)


@pytest.mark.parametrize("path", ["/reviews", "/reviews/", "/reviews/revie", "/reviews/a/b", "/reviews/signed-in"])
async def test_any_path_under_reviews_is_a_page_that_shows_no_review(rig, path):
    await reviewed(rig)
    case = hitl(await (await client_of(rig)).call("deploy", {"ask": ["form"]}))
    page = await Page.open(rig.http, f"http://{rig.gateway.address}{path}")
    assert (page.headers["Content-Type"], case["case_id"] in page.html) == ("text/html; charset=utf-8", False)


async def test_a_route_named_reviews_keeps_its_endpoint(rig):
    server = await reviewed(rig, settings={"prefix": "/reviews"})
    client = await client_of(rig, url=f"http://{rig.gateway.address}/reviews/mcp")
    await (await Page.open(rig.http, hitl(await client.call("deploy", {"ask": ["form"]}))["review_url"])).press(
        "cancel"
    )
    assert len(server.answers()) == 1
