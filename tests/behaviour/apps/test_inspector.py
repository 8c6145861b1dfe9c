"""MCP Inspector, in the modern era and in real Chromium, answers a legacy server's form.

Set APP_SCREENSHOT to a file's name to save the picture that the docs show.
"""

import json
import os
import secrets
from pathlib import Path

import pytest

from tests.behaviour.apps.hosts import UI
from tests.behaviour.policy.helpers import EXAMPLES
from tests.support.peers import inspector_command, peer_program
from tests.support.processes import free_port

pytestmark = pytest.mark.slow


@pytest.fixture
def open_inspector(page, start_gateway, start_process, tmp_path):
    async def open_at_the_tool(**server_settings):
        server = [peer_program("mcp1"), Path(__file__).with_name("deploy_server.py")]
        gateway = start_gateway("--rules", EXAMPLES / "app.yaml", "--", *server)
        entry = {"type": "streamable-http", "url": gateway.url, "protocolEra": "modern", **server_settings}
        (config := tmp_path / "servers.json").write_text(json.dumps({"mcpServers": {"gateway": entry}}))
        port, token = free_port(), secrets.token_hex(16)
        environment = {
            "HOME": str(tmp_path),
            "HOST": "127.0.0.1",
            "CLIENT_PORT": str(port),
            "MCP_SANDBOX_PORT": str(free_port()),
            "MCP_APP_ORIGIN_PORT": str(free_port()),
            "MCP_AUTO_OPEN_ENABLED": "false",
            "MCP_INSPECTOR_API_TOKEN": token,
            "MCP_INSPECTOR_SECRET_STORE": "memory",
        }
        start_process(inspector_command("--web", "--config", config), port=port, env=environment)
        await page.goto(f"http://127.0.0.1:{port}/?MCP_INSPECTOR_API_TOKEN={token}")
        # With no graphics card, a blurred backdrop makes every frame slow.
        await page.add_style_tag(content="* { backdrop-filter: none !important; animation: none !important }")
        await page.get_by_role("switch").first.dispatch_event("click")
        await page.locator('[data-testid="connection-status"][data-status="connected"]').wait_for()
        await page.get_by_role("banner").get_by_text("Tools", exact=True).click()
        await page.get_by_test_id("tools-screen").get_by_text("deploy", exact=True).click()
        return gateway

    return open_at_the_tool


async def see_result(page, text):
    await page.get_by_test_id("tools-screen").get_by_text(text).wait_for()


async def test_accept_decline_and_cancel_in_the_app_reach_the_tool(page, open_inspector):
    gateway = await open_inspector()
    app = page.get_by_test_id("app-elicitation").frame_locator("iframe").frame_locator("iframe")
    for button, outcome in [("Accept", "accept CHG-1042 x3"), ("Decline", "decline"), ("Cancel", "cancel")]:
        await page.get_by_role("button", name="Execute Tool").click()
        await app.get_by_role("heading", name="Deploy checkout 4.2.0 to production?").wait_for()
        await app.get_by_label("Change ticket").fill("CHG-1042")
        if button == "Accept" and (picture := os.environ.get("APP_SCREENSHOT")):
            await app.get_by_role("button", name=button).hover()  # waits until the App has been drawn
            await page.screenshot(path=picture, animations="disabled")
        await app.get_by_role("button", name=button).click()
        await see_result(page, f"The tool got {outcome}")
        await page.get_by_role("button", name="Close results").click()
    assert 'revision="2026-07-28"' in gateway.metrics()


async def test_without_the_capability_the_native_form_shows(page, open_inspector):
    await open_inspector(advertisedExtensions={UI: False})
    await page.get_by_role("button", name="Execute Tool").click()
    form = page.get_by_role("dialog")
    await form.get_by_label("Change ticket").first.fill("CHG-7")
    assert await page.get_by_test_id("app-elicitation").count() == 0
    await form.get_by_role("button", name="Submit").click()
    await see_result(page, "The tool got accept CHG-7 x3")
