"""A browser that keeps state, and a page for it to open."""

import pytest
from aiohttp import web

from tests.support.peers import node_program
from tests.support.tools import require


@pytest.fixture
async def page():
    async def serve(request):
        return web.Response(text="<title>Cart</title><h1>Three apples</h1>", content_type="text/html")

    runner = web.ServerRunner(web.Server(serve), shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}/"
    await runner.cleanup()


@pytest.fixture
def playwright(tmp_path):
    browser = ["--executable-path", require("chromium"), "--headless", "--no-sandbox", "--isolated"]
    return node_program("playwright-mcp", *browser, "--output-dir", tmp_path)
