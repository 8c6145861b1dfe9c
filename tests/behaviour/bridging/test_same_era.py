"""Between two peers of one era, traffic keeps its nature."""

import asyncio

from tests.behaviour.bridging.helpers import CANCELLED, ELICIT, LOG, TOOLS_CHANGED, YES, hanging, listening, served
from tests.support.scripted_clients import META, until
from tests.support.scripted_server import MODERN, form


async def test_modern_rounds_stay_stateless_so_any_gateway_takes_the_retry(rig):
    server = await served(rig, MODERN)
    asked = await rig.modern().call("deploy")
    assert (rig.metric("mcp_gateway_parked_calls"), rig.metric("mcp_gateway_calls_in_flight")) == (0, 0)
    await rig.serve(server)
    assert (await rig.modern().retry(asked, YES)).text == "yes"
    assert server.got("tools/call")[1].message["params"]["requestState"] == "own"


async def test_a_modern_servers_cache_fields_and_a_clients_parameter_headers_cross_unchanged(rig):
    server = await served(rig, MODERN)
    listed = {"resultType": "complete", "tools": [], "ttlMs": 5000, "cacheScope": "public", "_meta": {"a/b": 1}}

    async def tools(turn):
        return listed

    server.methods["tools/list"] = tools
    assert (await rig.modern().request("tools/list")).result == listed
    await rig.modern().call("where", headers={"Mcp-Param-Region": "=?base64?w6k=?="})
    assert server.got("tools/call")[0].headers["Mcp-Param-Region"] == "=?base64?w6k=?="


async def test_a_modern_hang_up_closes_the_servers_stream(rig):
    server = await served(rig, MODERN)
    (await hanging(rig.modern())).hang_up()
    await until(lambda: not server.hanging)
    assert server.got(CANCELLED) == []


async def test_a_modern_listen_is_tagged_with_the_clients_own_id(rig):
    server = await served(rig, MODERN)
    reply = await listening(rig.modern(), toolsListChanged=True)
    await server.publish(TOOLS_CHANGED)
    assert (await reply.next())["params"] == {"_meta": {f"{META}subscriptionId": 101}}


async def test_each_legacy_client_has_one_session_of_its_own_for_all_its_calls(rig):
    server = await served(rig)
    first, second = await rig.legacy(capabilities={"roots": {"listChanged": True}}), await rig.legacy()
    await hanging(first)
    assert [(await client.call("where")).text for client in (first, second)] == ["s1", "s2"]
    assert server.sessions["s1"].handshake["capabilities"] == {"roots": {"listChanged": True}}
    await first.notify("notifications/roots/list_changed")
    assert [item.headers["Mcp-Session-Id"] for item in server.got("notifications/roots/list_changed")] == ["s1"]


async def test_what_a_legacy_server_says_outside_a_call_reaches_only_its_own_client(rig):
    server = await served(rig)
    client, other = await rig.legacy(), await rig.legacy()
    stream, other_stream = await client.stream(), await other.stream()
    asking = asyncio.create_task(server.sessions["s1"].ask(ELICIT, form()))
    await client.answer(await stream.next(), YES["answer"])
    assert (await asking)["result"] == YES["answer"]
    await server.sessions["s2"].send({"method": LOG, "params": {"level": "info", "data": "for the other"}})
    assert (await other_stream.next())["params"]["data"] == "for the other"


async def test_a_legacy_cancellation_names_the_id_that_the_server_knows_and_keeps_the_session(rig):
    server = await served(rig)
    client = await rig.legacy()
    await hanging(client, request_id="mine")
    await client.notify(CANCELLED, {"requestId": "mine"})
    (cancellation,) = await until(lambda: server.got(CANCELLED))
    assert cancellation.message["params"]["requestId"] == server.got("tools/call")[0].message["id"]
    assert (await client.call("where")).text == "s1"


async def test_a_session_that_the_server_lost_is_rebuilt_with_its_level_and_subscriptions(rig):
    server = await served(rig)
    client = await rig.legacy()
    await client.request("logging/setLevel", {"level": "debug"})
    await client.request("resources/subscribe", {"uri": "file:///a"})
    server.sessions.clear()
    assert (await client.call("where")).text == "s2"
    assert server.sessions["s2"].subscriptions == {"file:///a"}
    assert [item.headers["Mcp-Session-Id"] for item in server.got("logging/setLevel")] == ["s1", "s2"]
