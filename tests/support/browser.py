"""Real Chromium."""

import pytest
from playwright.async_api import async_playwright

from tests.support.processes import PATIENCE_SECONDS
from tests.support.tools import require


@pytest.fixture
async def page():
    """A page in real Chromium, which can reach loopback only."""
    chromium = require("chromium")
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=[only_loopback, "--no-proxy-server"])
        page = await browser.new_page(viewport={"width": 1280, "height": 760})
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        yield page
        await browser.close()
