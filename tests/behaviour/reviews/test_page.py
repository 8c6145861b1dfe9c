"""The review page in real Chromium. REVIEW_SCREENSHOTS names a folder for the pictures in the docs."""

import os

from tests.behaviour.reviews.helpers import answers, await_review, client_of, hitl, reviewed
from tests.support.scripted_clients import META

MARKUP = '<img src="missing" onerror="document.body.remove()"><b>bold</b>'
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


def elicit(message, properties, required=()):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return ["elicitation/create", {"message": message, "requestedSchema": schema}]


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
    assert await page.locator("img, b, script").count() == 0
    assert r"safe\u202etxt.exe\ud800" in await page.locator(".arguments").inner_text()
    for _ in range(2):
        async with page.expect_navigation():
            await page.get_by_role("button", name="Accept").click()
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
            await page.screenshot(path=f"{folder}/review-{scheme}.png", full_page=True)
        async with page.expect_navigation():
            await page.get_by_role("button", name="Accept").click()
    assert colours == {"light": "rgb(255, 255, 255)", "dark": "rgb(32, 35, 38)"}
