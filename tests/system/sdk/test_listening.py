"""The official modern client's listen stream hears a server of either era through the gateway."""

import asyncio

import pytest
from mcp import Client
from mcp.shared.subscriptions import PromptsListChanged, ResourcesListChanged, ResourceUpdated, ToolsListChanged

from tests.support.processes import PATIENCE_SECONDS

NOTE = "peer://note"


async def hear_changes(url):
    async with (
        asyncio.timeout(PATIENCE_SECONDS),
        Client(url, mode="2026-07-28") as client,
        client.listen(
            tools_list_changed=True,
            prompts_list_changed=True,
            resources_list_changed=True,
            resource_subscriptions=[NOTE],
        ) as events,
    ):
        assert "later" not in [tool.name for tool in (await client.list_tools()).tools]
        await client.call_tool("change_lists", {"name": "later"})
        heard = {type(await anext(events)) for _ in range(3)}
        assert heard == {ToolsListChanged, PromptsListChanged, ResourcesListChanged}
        assert "later" in [tool.name for tool in (await client.list_tools()).tools]

        await client.call_tool("update_note", {"text": "second note"})
        assert await anext(events) == ResourceUpdated(uri=NOTE)
        assert (await client.read_resource(NOTE)).contents[0].text == "second note"


async def test_with_no_gateway(start_peer):
    await hear_changes(start_peer("modern").url)


@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_list_changes_and_resource_updates_are_heard(era, start_peer, start_gateway):
    await hear_changes(start_gateway(*start_peer(era).target).url)
