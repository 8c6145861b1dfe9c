"""JSON-RPC batches, which only 2025-03-26 has."""

import pytest

from tests.behaviour.bridging.helpers import BOTH_ERAS, CANCELLED, served
from tests.support.scripted_server import MODERN, text

NOTIFICATION = {"jsonrpc": "2.0", "method": "notifications/roots/list_changed"}


def request(request_id, method, **params):
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}


async def send(client, *messages):
    return await (await client.post(list(messages))).end()


@pytest.mark.parametrize("revision", BOTH_ERAS)
async def test_each_member_goes_alone_and_fails_alone(rig, revision):
    server = await served(rig, revision)
    client = await rig.legacy("2025-03-26")
    members = [request("a", "tools/call", name="where"), NOTIFICATION, 5, request(2, "ping"), request(3, "initialize")]
    (responses,) = (await send(client, *members)).messages
    assert [(each.get("id"), each.get("result", each.get("error", {}).get("code"))) for each in responses] == [
        ("a", text("modern" if revision == MODERN else "s1")),
        (None, -32600),
        (2, {}),
        (3, -32600),
    ]
    assert all(isinstance(item.message, dict) for item in server.received)


async def test_a_batch_with_no_request_gets_only_a_status(rig):
    await served(rig, MODERN)
    reply = await send(await rig.legacy("2025-03-26"), NOTIFICATION, NOTIFICATION)
    assert (reply.status, reply.messages) == (202, [])


async def test_a_cancelled_member_leaves_the_others_their_responses(rig):
    await served(rig, MODERN)
    client = await rig.legacy("2025-03-26")
    reply = await client.post([request(1, "tools/call", name="hang", _meta={"progressToken": 1}), request(2, "ping")])
    await reply.next()
    await client.notify(CANCELLED, {"requestId": 1})
    assert await reply.next() == [{"jsonrpc": "2.0", "id": 2, "result": {}}]


@pytest.mark.parametrize(("revision", "size"), [("2025-03-26", 0), ("2025-03-26", 101), ("2025-06-18", 1)])
async def test_a_batch_that_is_empty_too_long_or_of_another_revision_is_refused_whole(rig, revision, size):
    server = await served(rig, MODERN)
    reply = await send(await rig.legacy(revision), *(request(n, "tools/call", name="where") for n in range(size)))
    assert (reply.status, reply.error["code"], server.runs["where"]) == (400, -32600, 0)
