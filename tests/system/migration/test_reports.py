"""Each format, with names and messages that are full of markup."""

import json
from xml.etree import ElementTree

import pytest
from playwright.async_api import async_playwright

from gateway.migration.reports.check import report
from tests.support.scripted_server import MODERN, text
from tests.support.tools import require
from tests.system.migration.helpers import LEGACY, asked, check, line, replay, returning, write

NAME = '<img src=x onerror="document.title=1">&amp;`<i>`'
MESSAGE = "</pre><script>document.title=2</script>]]>\x1b[2J\x00\ud800"
SHOWN = "</pre><script>document.title=2</script>]]>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
async def reports(rig, tmp_path):
    server = await rig.server()
    server.capabilities = {"tools": {"listChanged": True}}
    server.tools = {NAME: returning(text(f"first\n{MESSAGE}\nlast")), "status": returning(text("ok"))}
    server.schemas[NAME] = {"type": "object", "properties": {"p": {"type": SHOWN}}}
    client = {"revision": LEGACY, "name": NAME, "capabilities": {"elicitation": {}}}
    path = write(
        tmp_path / "calls.jsonl",
        line(NAME, text("first\nsecond\nlast"), arguments={"note": SHOWN}, questions=[asked(MESSAGE)], client=client),
        line("status", text("ok")),
        line("status", incomplete=SHOWN),
    )
    result = await check(server, recording=path)
    checked = {form: "".join(report(result, form)) for form in ("text", "json", "junit", "html")}
    return {"check": checked, "replay": (await replay(path, server)).reports}


@pytest.mark.parametrize("command", ["check", "replay"])
async def test_text_json_and_junit(reports, command):
    forms = reports[command]
    assert NAME in forms["text"] and "\x1b[2J" not in forms["text"] and forms["text"].encode()
    entries = json.loads(forms["json"])["findings" if command == "check" else "calls"]
    assert NAME in [entry["name"] for entry in entries]
    suite = ElementTree.fromstring(forms["junit"].encode()).find("testsuite")
    assert len(suite.findall("testcase")) == int(suite.get("tests")) == len(entries)
    assert len(suite.findall("*/failure")) == int(suite.get("failures")) > 0
    assert len(suite.findall("*/skipped")) == int(suite.get("skipped"))
    assert any(NAME in case.get("name") and case.find("failure") is not None for case in suite.findall("testcase"))
    assert (
        "Date" in forms["text"]
        and "Date" in forms["html"]
        and json.loads(forms["json"])["date"]
        and suite.get("timestamp")
    )


async def test_html_in_chromium(reports, tmp_path):
    chromium = require("chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        for command, title in (("check", "What breaks for a 2026-07-28 client"), ("replay", "Replay")):
            (file := tmp_path / f"{command}.html").write_text(reports[command]["html"])
            for scheme, width in (("light", 1100), ("dark", 400)):
                page = await browser.new_page(viewport={"width": width, "height": 700}, color_scheme=scheme)
                requests = []
                page.on("request", lambda request, requests=requests: requests.append(request.url))
                await page.goto(file.as_uri())
                await page.screenshot(path=tmp_path / f"{command}-{scheme}.png", full_page=True)
                words = await page.inner_text("main")
                assert NAME in words and SHOWN in words
                assert (await page.title(), requests) == (title, [file.as_uri()])
                assert await page.locator("img, script, i").count() == 0
                assert await page.evaluate("document.documentElement.scrollWidth") <= width
        await browser.close()


async def test_check_does_not_say_that_nothing_breaks_while_a_tool_has_not_been_seen_called(rig):
    server = await rig.server(MODERN)
    server.tools["pay"] = None
    shown = "".join(report(await check(server), "text"))
    assert ("no call of 1 tool was seen" in shown, "Nothing was found" in shown) == (True, False)
