"""Servers that are upgraded or rolled back behind a running gateway, and servers of both eras."""

import asyncio

import pytest

from tests.behaviour.bridging.helpers import BOTH_ERAS, LEGACY, TOOLS_CHANGED, YES, listening, refusal, served, stocked
from tests.behaviour.cutover.helpers import call_after_move, was_told_of_loss
from tests.support import scripted_server
from tests.support.deployments import redeploy
from tests.support.scripted_clients import PATIENCE_SECONDS
from tests.support.scripted_server import MODERN


async def learn_the_modern_era(rig, server):
    modern = await stocked(rig, MODERN)

    async def intercept(request, message):
        is_modern = request.headers.get("MCP-Protocol-Version") == MODERN
        return await modern._modern(request, message) if is_modern else None

    server.intercept = intercept


async def era_reached(client):
    return MODERN if (await call_after_move(client, "where")).text == "modern" else LEGACY


@pytest.mark.parametrize("first", BOTH_ERAS)
@pytest.mark.parametrize("client_era", BOTH_ERAS)
async def test_each_call_runs_once_across_upgrades_and_rollbacks(rig, client_era, first):
    server = await served(rig, first)
    client = rig.modern() if client_era == MODERN else await rig.legacy()
    for revision in (first, LEGACY if first == MODERN else MODERN) * 2:
        redeploy(server, revision)
        assert await era_reached(client) == revision
    assert server.runs["where"] == 4


async def test_a_modern_servers_state_is_not_taken_for_a_new_call_after_a_rollback(rig):
    server = await served(rig, MODERN)
    asked = await rig.modern().call("deploy")
    redeploy(server, LEGACY)
    assert refusal(await rig.modern().retry(asked, YES)) == (400, -32602, "foreign")
    assert server.runs["deploy"] == 1


async def test_a_legacy_clients_round_is_not_sent_to_a_server_that_was_rolled_back(rig):
    server = await served(rig, MODERN)
    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "deploy"})
    question = await reply.next()
    redeploy(server, LEGACY)
    await client.answer(question, YES["answer"])
    assert (await reply.end()).error["data"]["reason"] == "outcome_unknown"
    assert server.runs["deploy"] == 1


@pytest.mark.parametrize(("before", "after"), [(LEGACY, MODERN), (MODERN, LEGACY)], ids=["upgrade", "rollback"])
async def test_a_legacy_client_that_only_listens_goes_on_hearing_changes(rig, before, after):
    server = await served(rig, before)
    stream = await (await rig.legacy()).stream()
    redeploy(server, after)
    assert (await stream.next())["method"] == TOOLS_CHANGED
    assert server.listens or server.sessions


async def test_a_modern_listen_is_not_left_deaf_by_an_upgrade(rig):
    """It may move to the new server, or end so that the client listens again."""
    server = await served(rig)
    reply = await listening(rig.modern(), toolsListChanged=True)
    redeploy(server, MODERN)
    message = await reply.next()
    assert server.listens if "method" in message else message["id"] == 101


async def test_a_server_of_both_eras_is_spoken_to_in_the_clients(rig):
    await learn_the_modern_era(rig, await served(rig))
    assert [await era_reached(rig.modern()), await era_reached(await rig.legacy())] == [MODERN, LEGACY]


@pytest.mark.parametrize(("pin", "era"), [("legacy", LEGACY), ("modern", MODERN)])
async def test_a_pinned_era_is_used_for_every_client(rig, pin, era):
    await learn_the_modern_era(rig, await served(rig, settings={"upstream.era": pin}))
    assert [await era_reached(rig.modern()), await era_reached(await rig.legacy())] == [era, era]


@pytest.mark.parametrize(("pin", "revision"), [("legacy", MODERN), ("modern", LEGACY)])
async def test_a_wrong_pin_is_an_error_and_not_a_guess(rig, pin, revision):
    server = await served(rig, revision, {"upstream.era": pin})
    reply = await rig.modern().call("where")
    assert reply.status == 502
    assert f"pinned to {pin} (--upstream-era" in reply.error["message"]
    assert server.runs["where"] == 0


@pytest.mark.parametrize("sign", ["lost session", "new version", "refused connection"])
async def test_a_server_that_is_replaced_at_its_address_is_noticed_by_the_next_call(rig, monkeypatch, sign):
    server = await served(rig)
    client, newcomer = rig.modern(), rig.modern(headers={"Authorization": "Bearer new"})
    assert await era_reached(client) == LEGACY
    if sign == "refused connection":
        await server.close()
        assert (await newcomer.call("where")).error["data"]["reason"] == "upstream_unreachable"
        await server.start(server.port)
    await learn_the_modern_era(rig, server)
    if sign == "lost session":
        redeploy(server, LEGACY)
    elif sign == "new version":
        monkeypatch.setitem(scripted_server._INFO, "version", "2")
    if sign == "lost session":
        assert was_told_of_loss(await client.call("where"))
    reply = await (client if sign == "lost session" else newcomer).call("where")
    assert (reply.text, server.runs["where"]) == ("modern", 1)


async def test_an_unchanged_legacy_server_is_not_probed_for_each_new_session(rig):
    server = await served(rig)
    for number in range(3):
        await rig.modern(headers={"Authorization": f"Bearer {number}"}).call("where")
    assert (len(server.got("initialize")), len(server.got("server/discover"))) == (3, 1)


async def test_a_server_that_adds_the_modern_era_is_noticed_and_parked_calls_still_finish(rig):
    server = await served(rig)
    client = rig.modern()
    asked = await client.call("deploy")
    await learn_the_modern_era(rig, server)
    await rig.clock.advance(61)
    async with asyncio.timeout(PATIENCE_SECONDS):
        while await era_reached(client) != MODERN:
            pass
    assert (await client.retry(asked, YES)).text == "yes"
    assert server.runs["deploy"] == 1
