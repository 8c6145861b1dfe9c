"""Which calls are one conversation. The tool `where` names the server's session."""

import asyncio

import pytest
from aiohttp import web

from tests.behaviour.bridging.helpers import (
    ALICE,
    BOB,
    CANCELLED,
    TOOLS_CHANGED,
    YES,
    drop_sessions,
    hanging,
    listening,
    served,
)
from tests.behaviour.conversations.helpers import connected, where
from tests.support.scripted_clients import until
from tests.support.scripted_server import MODERN, form, text

PUBLIC = {"public_url": "https://mcp.example"}
KEYS = {"auth.mode": "keys", "auth.keys": {"alice": "alice-key-0123456789", "bob": "bob-key-0123456789ab"}}


async def test_a_conversations_calls_run_together_on_one_session(rig):
    server = await served(rig)
    client = rig.modern({})
    running = [await hanging(client) for _ in range(3)]
    parked = await rig.modern({}).call("where")
    assert (parked.text, list(server.sessions), len(server.hanging)) == ("s1", ["s1"], 3)
    server.release.set()
    assert [(await reply.end()).text for reply in running] == ["released"] * 3


async def test_a_cancelled_call_an_expired_question_and_a_5xx_leave_the_session(rig):
    server = await served(rig, settings={"sessions.turn_wait": 0})
    client = rig.modern()
    (await hanging(client)).hang_up()
    await until(lambda: server.got(CANCELLED))
    await client.call("deploy")
    await rig.clock.advance(600)
    await until(lambda: len(server.got(CANCELLED)) == 2)

    async def fail(request, message):
        server.intercept = None
        return web.Response(status=500)

    server.intercept = fail
    assert (await client.call("where")).error["data"]["reason"] == "outcome_unknown"
    assert await where(client) == "s1"


@pytest.mark.parametrize(("settings", "headers"), [({}, None), ({}, ALICE), (PUBLIC, None)], ids=str)
async def test_a_cookie_tells_two_connections_of_one_caller_apart(rig, settings, headers):
    await served(rig, settings=settings)
    first, second = await connected(rig, headers=headers), await connected(rig, headers=headers)
    one, other = await where(first), await where(second)
    assert one != other
    assert [await where(first), await where(second)] == [one, other]


async def test_connections_that_only_look_share_a_session_which_the_first_to_act_takes(rig):
    server = await served(rig)
    clients = [await connected(rig) for _ in range(3)]
    for client in clients:
        await client.request("tools/list")
    assert list(server.sessions) == ["s1"]
    assert [await where(clients[1]), await where(clients[0])] == ["s1", "s2"]


async def test_the_cookie_is_set_on_a_first_discovery_alone(rig):
    await served(rig)
    client = rig.modern()
    assert "Set-Cookie" not in (await client.call("where")).headers
    assert "Set-Cookie" not in (await client.request("tools/list")).headers
    cookie = (await client.request("server/discover")).headers["Set-Cookie"]
    assert cookie.split("; ")[1:] == ["HttpOnly", "SameSite=Strict"]
    again = await client.request("server/discover", headers={"Cookie": f"a=b; {cookie.partition(';')[0]}"})
    assert "Set-Cookie" not in again.headers
    over_tls = await client.request("server/discover", headers={"X-Forwarded-Proto": "https"})
    assert over_tls.headers["Set-Cookie"].endswith("; Secure")


@pytest.mark.parametrize(
    ("revision", "settings"),
    [(MODERN, {}), ("2025-11-25", {"sessions.state": "none"}), ("2025-11-25", {"sessions.max_total": 1})],
)
async def test_no_cookie_is_set_where_it_would_be_of_no_use(rig, revision, settings):
    await served(rig, revision, settings)
    assert "Set-Cookie" not in (await rig.modern().request("server/discover")).headers


async def test_a_cookie_outlives_the_refresh_of_an_unverified_token_and_no_other_change(rig):
    server = await served(rig, settings={"auth.forward_headers": ["Authorization", "X-Tenant", "Cookie"]})
    client = await connected(rig, headers=ALICE | {"X-Tenant": "a"})
    assert await where(client) == "s1"
    client.headers["Authorization"] = "Bearer refreshed"
    assert await where(client) == "s1"
    sent = server.got("tools/call")[1].headers
    assert (sent["Authorization"], sent.get("Cookie")) == ("Bearer refreshed", None)
    assert await where(rig.modern(headers=client.headers | {"X-Tenant": "b"})) == "s2"
    assert await where(rig.modern(headers=client.headers | {"Authorization": None})) == "s3"


async def test_a_cookie_never_crosses_between_verified_callers(rig):
    await served(rig, settings=KEYS)
    alice = await connected(rig, headers={"Authorization": "Bearer alice-key-0123456789"})
    bob = rig.modern(headers=alice.headers | {"Authorization": "Bearer bob-key-0123456789ab"})
    assert [await where(alice), await where(bob), await where(alice)] == ["s1", "s2", "s1"]


async def test_a_named_header_comes_before_the_cookie_and_belongs_to_its_caller(rig):
    await served(rig, settings={"sessions.conversation_header": "X-Thread"})
    cookie = (await connected(rig, headers=ALICE)).headers["Cookie"]
    callers = [ALICE | {"X-Thread": "1"}, ALICE | {"X-Thread": "2"}, BOB | {"X-Thread": "1"}]
    callers.append(callers[0] | {"Cookie": cookie})
    assert [await where(rig.modern(headers=headers)) for headers in callers] == ["s1", "s2", "s3", "s1"]


@pytest.mark.parametrize("value", ["", "x", "1.a.b", "2.replica." + "a" * 22, "1.replica." + "é" * 22])
async def test_a_malformed_cookie_counts_as_none(rig, value):
    await served(rig)
    assert await where(rig.modern()) == "s1"
    assert await where(rig.modern(headers={"Cookie": f"mcp-era-gateway-conversation={value}"})) == "s1"


async def test_a_conversation_hears_the_changes_of_its_own_session_alone(rig):
    server = await served(rig)
    first, second = await connected(rig), await connected(rig)
    streams = [await listening(client, toolsListChanged=True) for client in (first, second)]
    assert [await where(first), await where(second)] == ["s1", "s2"]
    for session in ("s2", "s1"):
        await server.sessions[session].send({"method": TOOLS_CHANGED, "params": {"from": session}})
    assert [(await stream.next())["params"]["from"] for stream in streams] == ["s1", "s2"]


async def test_two_calls_that_a_server_without_sessions_asks_under_one_id_both_get_their_question(rig):
    server = await served(rig)
    drop_sessions(server)
    answered = asyncio.Event()

    @server.tool
    async def ask(turn):
        await turn.send({"id": 0, "method": "elicitation/create", "params": form(turn.arguments["label"])})
        await answered.wait()
        return text("done")

    client = rig.modern()
    asked = [await client.call("ask", {"label": label}) for label in "ab"]
    assert [reply.result["inputRequests"]["answer"]["params"]["message"] for reply in asked] == ["a", "b"]
    answered.set()
    assert (await client.retry(asked[0], YES)).text == "done"
