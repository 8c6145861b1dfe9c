"""The console in a real browser."""

import pytest
from playwright.async_api import expect

from tests.behaviour.console.helpers import asking_server, named, url
from tests.support.scripted_clients import accept

pytestmark = pytest.mark.slow

MARKUP = "</pre></bdi><img src=x onerror=alert(1)><script>alert(2)</script>\"'&amp;{{7*7}}"
TOKEN = "a-long-enough-token"


async def approve(rig, tool="deploy", **options):
    client = rig.modern()
    asked = await client.call(tool, **options)
    assert (await client.retry(asked, {"answer": accept(answer="yes")}, meta=options.get("meta"))).text == "yes"


async def test_markup_stays_text_and_nothing_else_is_loaded(rig, browser):
    await asking_server(rig, settings={"console.payloads": True}, tool=MARKUP, message=MARKUP)
    await rig.modern().call("echo", meta=named("half \ud800 and \u202e turned"))
    await rig.modern().call(MARKUP, meta=named(MARKUP, MARKUP))
    await approve(rig, MARKUP, arguments={MARKUP: MARKUP}, meta=named(MARKUP, MARKUP))
    page, requests, complaints = await browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("dialog", lambda dialog: complaints.append(dialog.message))
    await page.goto(url(rig))
    assert (requests, complaints) == ([url(rig), url(rig, "/console/console.css"), url(rig, "/console/console.js")], [])
    assert await page.locator("img, body script, [onerror], [style]").count() == 0
    for place in ("#clients tbody", "#waiting tbody", ".subject", ".lanes", ".steps li"):
        assert MARKUP in await page.locator(place).first.inner_text(), place
    assert "<script>alert(2)</script>" in await page.locator(".from-server pre").first.text_content()
    assert r"half \ud800 and \u202e turned" in await page.locator("#clients").inner_text()
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    # Should escaping ever fail, the policy still stops a script.
    inject = """() => {
        document.body.append(Object.assign(document.createElement("script"), {text: "window.ran = true"}));
        return window.ran ?? false
    }"""
    assert await page.evaluate(inject) is False


async def test_arrows_run_between_the_right_lanes_in_light_and_dark(rig, browser):
    await asking_server(rig)
    await approve(rig)
    backgrounds = set()
    for scheme, width in (("light", 1280), ("dark", 700)):
        page = await browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800})
        await page.goto(url(rig, "/console"))
        backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
        lanes = [await lane.bounding_box() for lane in await page.locator(".lanes > div").all()]
        client, gateway, server = (lane["x"] + lane["width"] / 2 for lane in lanes)
        for side, start, end in (("client", client, gateway), ("server", gateway, server)):
            arrows = await page.locator(f":is(.from-{side}, .to-{side}) .message").all()
            assert len(arrows) == 4
            for box in [await arrow.bounding_box() for arrow in arrows]:
                assert abs(box["x"] - start) < 3 and abs(box["x"] + box["width"] - end) < 3
    assert len(backgrounds) == 2


async def test_nothing_is_off_the_screen_at_any_width(rig, browser):
    tool = "a_tool_with_quite_a_long_name_" * 2
    await asking_server(rig, settings={"console.payloads": True}, tool=tool)
    await rig.modern().call(tool)
    await approve(rig, tool, meta=named("a-client-with-a-long-name" * 2))
    page = await browser.new_page()
    await page.goto(url(rig))
    cut_off = """() => [...document.querySelectorAll("main *")]
        .filter((node) => node.checkVisibility() && node.getBoundingClientRect().right > innerWidth - 15)
        .filter((node) => !node.matches(".spoken")).map((node) => node.outerHTML.slice(0, 80))"""
    for width in (1200, 1061, 861, 700, 661, 400, 320):
        await page.set_viewport_size({"width": width, "height": 800})
        assert await page.evaluate(cut_off) == [], width


async def test_refreshing_keeps_the_opened_call_the_focus_the_scroll_and_the_filter(rig, browser):
    await asking_server(rig, settings={"console.token": TOKEN})
    client = rig.modern()
    asked = await client.call("deploy")
    for _ in range(20):
        await client.call("echo")
    credentials = {"username": "anyone", "password": TOKEN}
    page = await browser.new_page(viewport={"width": 1200, "height": 700}, http_credentials=credentials)
    await page.clock.install()
    await page.goto(url(rig))
    await page.get_by_role("link", name="Keep refreshing").click()
    await page.get_by_label("Caller").fill("local")
    await page.get_by_role("button", name="Filter").click()
    await page.wait_for_url("**caller=local**")
    await page.get_by_label("Tool").fill("half typed")
    opened = page.locator(".call", has_text="deploy")
    await opened.locator("> summary").click()
    await page.evaluate("scrollBy(0, 200)")
    top = (await opened.bounding_box())["y"]

    await client.retry(asked, {"answer": accept(answer="yes")})
    for _ in range(30):
        await client.call("echo")
    await page.clock.run_for(5000)
    await expect(opened.locator(".state")).to_have_text("ok", timeout=30_000)
    # Beside the 25 newest, there are the one that was opened, and the one that was open from the start.
    await expect(page.locator(".call")).to_have_count(27, timeout=30_000)
    assert await opened.locator(".ladder").is_visible() and await opened.locator("> summary:focus").count() == 1
    assert abs((await opened.bounding_box())["y"] - top) < 2
    assert await page.get_by_label("Tool").input_value() == "half typed"
    assert await page.locator("#waiting tbody tr").count() == 0

    for link in ("Older calls", "Newer calls", "With questions"):
        await page.get_by_role("link", name=link).click()
        await expect(page.get_by_role("link", name="Stop refreshing")).to_be_visible()
        assert "caller=local" in page.url
    await page.wait_for_load_state()
    await rig.gateway.close()
    await page.clock.run_for(5000)
    await expect(page.get_by_role("alert")).to_contain_text("out of date", timeout=30_000)


async def open_page(rig, browser, path):
    page = await browser.new_page(viewport={"width": 1200, "height": 700})
    await page.clock.install()
    await page.goto(url(rig, path))
    return page


async def refresh(rig, page):
    await rig.clock.advance(1)
    before = await page.locator("footer").inner_text()
    await page.clock.run_for(5000)
    await expect(page.locator("footer")).not_to_have_text(before, timeout=30_000)


@pytest.mark.parametrize("place", ["#waiting", "#filter"])
async def test_refreshing_does_not_scroll_away_from_the_waiting_list_or_the_filter(rig, browser, place):
    await asking_server(rig)
    await rig.modern().call("deploy")
    page = await open_page(rig, browser, f"/console?live=1{place}")
    top = (await page.locator(place).bounding_box())["y"]
    assert await page.evaluate("scrollY") > 0
    await expect(page.locator(".call[open]")).to_be_in_viewport()
    for _ in range(20):
        await rig.modern().call("echo")
    await refresh(rig, page)
    assert await page.locator(".call").count() == 21
    assert abs((await page.locator(place).bounding_box())["y"] - top) < 2


async def test_the_button_starts_and_stops_refreshing_and_closes_no_call(rig, browser):
    await asking_server(rig)
    await approve(rig)
    await rig.modern().call("echo")
    page = await open_page(rig, browser, "/console")
    opened = page.locator(".call", has_text="deploy")
    await opened.locator("> summary").click()
    for label, then in (("Keep refreshing", "Stop refreshing"), ("Stop refreshing", "Keep refreshing")):
        await page.get_by_role("link", name=label).click()
        await expect(page.get_by_role("link", name=then)).to_be_visible(timeout=30_000)
        assert await opened.locator(".ladder").is_visible()
        if "live" in page.url:
            await refresh(rig, page)
    await page.evaluate("fetched = 0; fetch = () => fetched++; 0")
    await page.clock.run_for(20_000)
    assert await page.evaluate("fetched") == 0


async def test_a_call_that_is_no_longer_kept_says_so(rig, browser):
    await asking_server(rig, settings={"console.max_calls": 1})
    client = rig.modern()
    asked = await client.call("deploy")
    overview = await open_page(rig, browser, "/console?live=1")
    own_page = await open_page(rig, browser, await overview.locator("#waiting a").get_attribute("href"))
    await client.retry(asked, {"answer": accept(answer="yes")})
    await approve(rig)
    for page in (overview, own_page):
        await refresh(rig, page)
        assert not await page.get_by_role("alert").is_visible()
        assert "no longer kept" in await page.locator("main").inner_text()
    assert "waiting" not in (await overview.locator("#list").inner_text()).lower()


async def test_keyboard_and_password(rig, browser):
    await asking_server(rig, settings={"console.token": TOKEN})
    await approve(rig)
    await rig.modern().call("echo")
    page = await browser.new_page(http_credentials={"username": "anyone", "password": TOKEN})
    await page.goto(url(rig, "/"))
    older = page.locator(".call").nth(1)
    assert not await older.locator(".ladder").is_visible()
    for _ in range(30):
        await page.keyboard.press("Tab")
        if await older.locator("summary:focus").count():
            break
    assert await page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
    await page.keyboard.press("Enter")
    assert await older.locator(".ladder").is_visible()
    assert "Gateway to client: input_required" in " ".join((await older.locator(".steps").aria_snapshot()).split())
