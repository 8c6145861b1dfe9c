"""Results that the gateway makes by itself, and subscriptions that a server cannot honour."""

import pytest

from tests.system.faults.pairs import LEGACY_UPSTREAMS, across

WANTED = {"toolsListChanged": True, "promptsListChanged": True, "resourceSubscriptions": ["file:///a"]}


@across(eras=["modern"])
@pytest.mark.parametrize("method", ["server/discover", "tools/list"])
async def test_a_cacheable_result_has_its_modern_members(pair, method):
    result = (await (await pair.start()).request(method)).result
    assert (result["resultType"], result["ttlMs"], result["cacheScope"]) == ("complete", 0, "private")


@across(eras=["legacy"])
async def test_a_legacy_client_gets_none_of_them(pair):
    client = await pair.start()
    for reply in (client.greeting, await client.request("ping"), await client.request("tools/list")):
        assert not {"resultType", "ttlMs", "cacheScope"} & set(reply.result)


@across(LEGACY_UPSTREAMS, ["modern"])
async def test_a_listen_for_nothing_that_the_server_sends_is_acknowledged_and_ends(pair):
    pair.server.capabilities = {"tools": {}}
    reply = await (await pair.start()).request("subscriptions/listen", {"notifications": WANTED})
    assert [params["notifications"] for params in reply.notified("notifications/subscriptions/acknowledged")] == [{}]
    assert reply.result["resultType"] == "complete"


@across(LEGACY_UPSTREAMS, ["modern"])
async def test_a_listen_is_acknowledged_with_the_part_that_is_honoured(pair):
    pair.server.capabilities = {"tools": {"listChanged": True}, "prompts": {}}
    reply = await (await pair.start()).open("subscriptions/listen", {"notifications": WANTED})
    assert (await reply.next())["params"]["notifications"] == {"toolsListChanged": True}
    await pair.server.publish("notifications/prompts/list_changed")
    await pair.server.publish("notifications/tools/list_changed")
    assert (await reply.next())["method"] == "notifications/tools/list_changed"
