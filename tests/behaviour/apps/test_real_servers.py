"""Published servers with Apps, on stdio."""

import asyncio

import pytest
from mcp import Client

from tests.behaviour.apps.hosts import APP_HOST, MIME_TYPE
from tests.support.clients import request, run_client
from tests.support.peers import cao_command, vanillajs_command

pytestmark = pytest.mark.slow


async def test_server_basic_vanillajs_serves_its_tool_and_view_to_a_modern_client(rig):
    gateway = await rig.serve(vanillajs_command(), {"sessions.spare": False})
    async with Client(gateway.url_of("default"), mode="2026-07-28") as client:
        [tool] = (await client.list_tools()).tools
        [view] = (await client.read_resource(tool.meta["ui"]["resourceUri"])).contents
        result = await client.call_tool(tool.name, {})
    assert (tool.name, view.mime_type) == ("get-time", MIME_TYPE)
    assert len(view.text) > 200_000
    assert view.text.rstrip().endswith("</html>")
    assert result.structured_content["time"] == result.content[0].text


async def test_cao_lists_its_app_tools_with_their_whole_meta_to_both_eras(rig, tmp_path):
    command = ["env", "CAO_MCP_APPS_ENABLED=true", f"HOME={tmp_path}", *cao_command()]

    def metas(listed):
        return {tool["name"]: tool["_meta"] for tool in listed["tools"] if "ui" in tool.get("_meta", {})}

    direct = metas((await asyncio.to_thread(run_client, "py1", command, request("tools/list"))).results[0])
    assert any(meta["ui"].get("resourceUri", "").startswith("ui://") and len(meta) > 1 for meta in direct.values())
    await rig.serve(command, {"sessions.spare": False})
    for client in (rig.modern(APP_HOST), await rig.legacy(capabilities=APP_HOST)):
        assert metas((await client.request("tools/list")).result) == direct
