import pytest
from playwright.async_api import async_playwright

from tests.support.tools import require


@pytest.fixture
async def browser():
    chromium = require("chromium")
    async with async_playwright() as playwright:
        # Chromium's own background requests go nowhere.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = await playwright.chromium.launch(executable_path=chromium, args=[rules])
        yield browser
        await browser.close()
