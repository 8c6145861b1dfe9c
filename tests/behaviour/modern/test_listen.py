"""`subscriptions/listen` in front of a legacy server."""

import pytest

from tests.behaviour.bridging.helpers import (
    ALICE,
    BOB,
    LOG,
    TOOLS_CHANGED,
    UPDATED,
    hanging,
    listening,
    next_line,
    refusal,
    served,
)
from tests.support.scripted_clients import META, until

PROMPTS_CHANGED = "notifications/prompts/list_changed"


async def test_only_what_the_server_offers_is_acknowledged(rig):
    server = await served(rig)
    server.capabilities = {"tools": {"listChanged": True}, "prompts": {}, "resources": {}}
    wanted = {"toolsListChanged": True, "promptsListChanged": True, "resourceSubscriptions": ["file:///a"]}
    reply = await rig.modern().open("subscriptions/listen", {"notifications": wanted}, request_id="mine")
    assert (await reply.next())["params"] == {
        "notifications": {"toolsListChanged": True},
        "_meta": {f"{META}subscriptionId": "mine"},
    }


async def test_a_stream_carries_only_what_it_asked_for(rig):
    server = await served(rig)
    reply = await listening(rig.modern(), toolsListChanged=True, resourceSubscriptions=["file:///a"])
    await server.publish(PROMPTS_CHANGED)
    await server.publish(LOG, {"level": "emergency", "data": "x"})
    await server.publish(UPDATED, {"uri": "file:///ab"})
    await server.publish(UPDATED, {"uri": "file:///a"})
    await server.publish(TOOLS_CHANGED)
    tag = {"_meta": {f"{META}subscriptionId": 101}}
    assert await reply.next() == {"jsonrpc": "2.0", "method": UPDATED, "params": {"uri": "file:///a"} | tag}
    assert await reply.next() == {"jsonrpc": "2.0", "method": TOOLS_CHANGED, "params": tag}


async def test_a_subscription_lasts_as_long_as_its_last_stream(rig):
    server = await served(rig)
    first = await listening(rig.modern(), resourceSubscriptions=["file:///a", "file:///b"])
    second = await listening(rig.modern(), resourceSubscriptions=["file:///a"])
    first.hang_up()
    await until(lambda: server.sessions["s1"].subscriptions == {"file:///a"})
    second.hang_up()
    await until(lambda: not server.sessions["s1"].subscriptions)


async def test_a_change_reaches_only_the_caller_whose_session_heard_it(rig):
    server = await served(rig)
    alice = await listening(rig.modern(headers=ALICE), toolsListChanged=True, promptsListChanged=True)
    bob = await listening(rig.modern(headers=BOB), toolsListChanged=True, promptsListChanged=True)
    await server.sessions["s1"].send({"method": TOOLS_CHANGED})
    assert (await alice.next())["method"] == TOOLS_CHANGED
    await server.sessions["s2"].send({"method": PROMPTS_CHANGED})
    assert (await bob.next())["method"] == PROMPTS_CHANGED


async def test_a_change_on_another_session_of_the_caller_reaches_the_stream(rig):
    server = await served(rig, settings={"sessions.state": "none"})
    reply = await listening(rig.modern(), toolsListChanged=True)
    await hanging(rig.modern())
    await hanging(rig.modern())
    await server.sessions["s2"].send({"method": TOOLS_CHANGED})
    assert (await reply.next())["method"] == TOOLS_CHANGED


async def test_a_stream_outlives_its_session_and_reports_what_it_may_have_missed(rig):
    server = await served(rig)
    reply = await listening(rig.modern(), resourceSubscriptions=["file:///a"])
    server.sessions.pop("s1").stream_ends.set()
    assert (await reply.next())["params"]["uri"] == "file:///a"
    assert server.sessions["s2"].subscriptions == {"file:///a"}


async def test_a_quiet_stream_gets_keep_alives_and_outlasts_every_time_limit(rig):
    server = await served(rig)
    reply = await listening(rig.modern(), toolsListChanged=True)
    for _ in range(2):
        await until(lambda: rig.clock.has_timer(15))
        await rig.clock.advance(15)
        assert (await next_line(reply)).startswith(b":")
    await rig.clock.advance(7200)
    await server.publish(TOOLS_CHANGED)
    assert (await reply.next())["method"] == TOOLS_CHANGED
    assert list(server.sessions) == ["s1"]


async def test_shutdown_ends_a_stream_with_a_result(rig):
    await served(rig)
    reply = await listening(rig.modern(), toolsListChanged=True)
    await rig.gateway.close()
    result = (await reply.end()).result
    assert (result["resultType"], result["_meta"][f"{META}subscriptionId"]) == ("complete", 101)


@pytest.mark.parametrize("wanted", [None, [], {"resourceSubscriptions": "file:///a"}, {"resourceSubscriptions": [1]}])
async def test_a_malformed_filter_is_refused(rig, wanted):
    await served(rig)
    reply = await rig.modern().request("subscriptions/listen", {"notifications": wanted})
    assert refusal(reply) == (400, -32602, "invalid_params")
