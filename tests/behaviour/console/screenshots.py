"""Makes the pictures in the docs from a real gateway: `python -m tests.behaviour.console.screenshots FOLDER [dark]`."""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

from playwright.async_api import async_playwright

from tests.behaviour.console.helpers import asking_server, named, url
from tests.support.rig import Rig
from tests.support.scripted_clients import LegacyClient, accept
from tests.support.tools import require


async def legacy_client(rig, name, version, revision):
    client = LegacyClient(rig.http, rig.gateway.url_of("releases"))
    info = {"name": name, "version": version}
    params = {"protocolVersion": revision, "capabilities": client.capabilities, "clientInfo": info}
    client.headers["Mcp-Session-Id"] = (await client.request("initialize", params)).headers["Mcp-Session-Id"]
    return client


async def make_traffic(rig):
    server = await asking_server(rig)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "gateway.yaml"
        config.write_text(json.dumps({"routes": {"releases": {"upstream": {"url": server.url}}}}))
        await rig.serve(config=config)
    server.tools |= {"rollback": server.tools["deploy"], "list_releases": server.tools["echo"]}
    modern, agent = rig.modern(url=rig.gateway.url_of("releases")), named("release-agent", "2.4.0")
    for name, version, revision, calls in (
        ("nightly-report", "0.9", "2025-03-26", 3),
        ("editor", "1.18", "2025-11-25", 9),
    ):
        legacy = await legacy_client(rig, name, version, revision)
        for _ in range(calls):
            await rig.clock.advance(17)
            await legacy.call("list_releases")
            await modern.call("list_releases", meta=agent)
    await modern.call("rollback", meta=agent)
    await rig.clock.advance(95)
    waiting = await legacy.open("tools/call", {"name": "deploy"})
    await waiting.next()
    await rig.clock.advance(20)
    asked = await modern.call("deploy", meta=agent)
    await rig.clock.advance(12.4)
    await modern.retry(asked, {"answer": accept(answer="yes")}, meta=agent)
    await rig.clock.advance(3)


async def main(folder, scheme="light"):
    async with Rig() as rig, async_playwright() as playwright:
        await make_traffic(rig)
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = await playwright.chromium.launch(executable_path=require("chromium"), args=[offline])
        page = await browser.new_page(viewport={"width": 1240, "height": 1330}, color_scheme=scheme)
        await page.goto(url(rig))
        await page.screenshot(path=Path(folder) / "console.png")
        page = await browser.new_page(
            viewport={"width": 960, "height": 900}, color_scheme=scheme, device_scale_factor=2
        )
        await page.goto(url(rig))
        await page.locator(".diagram").first.screenshot(path=Path(folder) / "ladder.png")
        await browser.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
