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
from tests.behaviour.conversations.helpers import closed, connected, restart, where, with_targets
from tests.behaviour.reviews.helpers import hitl, reviewed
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


async def test_the_cookie_is_set_on_each_response_until_it_comes_back(rig):
    await served(rig)
    client = rig.modern()
    assert "Set-Cookie" in (await client.call("where")).headers
    assert "Set-Cookie" in (await client.request("tools/list")).headers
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
    callers += [callers[-1], callers[0] | {"Cookie": cookie}]
    assert [await where(rig.modern(headers=headers)) for headers in callers] == ["s1", "s2", "lost", "s3", "s1"]


@pytest.mark.parametrize("value", ["", "x", "1.a.b", "3.replica." + "a" * 22, "1.replica." + "é" * 22])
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


def cookie_of(reply):
    return {"Cookie": reply.headers["Set-Cookie"].partition(";")[0]}


@pytest.mark.parametrize(("settings", "headers"), [({}, {}), ({}, ALICE), (PUBLIC, {})], ids=str)
async def test_a_client_that_skips_discovery_keeps_the_session_of_its_first_call(rig, settings, headers):
    server = await served(rig, settings=settings)
    clients = []
    for _ in range(2):
        first = await rig.modern(headers=headers).call("where")
        clients.append(rig.modern(headers=headers | cookie_of(first)))
        assert await where(clients[-1]) == first.text
    await rig.clock.advance(1000)
    assert [await where(client) for client in clients] == ["s1", "s2"]
    await restart(server)
    assert await where(clients[0]) == "lost"


async def test_it_takes_no_session_from_a_script_with_the_same_key_and_is_told_so(rig):
    await served(rig)
    await (script := rig.modern(headers=ALICE)).request("server/discover")
    first = await rig.modern(headers=ALICE).call("where")
    late = rig.modern(headers=ALICE | cookie_of(first))
    assert [await where(late), await where(late), await where(script)] == ["lost", "s2", "s1"]


async def test_an_anonymous_calls_session_waits_a_minute_for_its_cookie(rig):
    server = await served(rig, settings=PUBLIC)
    first = await rig.modern().call("where")
    await rig.clock.advance(60)
    await closed(server)
    assert await where(rig.modern(headers=cookie_of(first))) == "lost"


async def test_anonymous_calls_push_out_only_each_other(rig):
    server = await served(rig, settings=PUBLIC | {"sessions.max_total": 3})
    await where(client := await connected(rig))
    await where(client)
    for _ in range(5):
        await where(rig.modern())
    assert await where(client) == next(iter(server.sessions))


async def test_with_no_state_anonymous_calls_need_no_handshake_unless_they_have_roots(rig):
    await served(rig, settings=PUBLIC | {"sessions.state": "none"})
    assert [await where(rig.modern({})) for _ in range(3)] == ["s1"] * 3
    assert [await where(rig.modern({"roots": {}})) for _ in range(2)] == ["s2", "s3"]


@pytest.mark.parametrize("name", ["threadId", "vscode.conversationId", "openai/session", "sessionID"])
async def test_a_chat_id_comes_before_the_cookie_and_belongs_to_its_caller(rig, name):
    await served(rig, settings=KEYS)
    her_key, his_key = ({"Authorization": f"Bearer {key}"} for key in KEYS["auth.keys"].values())
    alice, bob = await connected(rig, headers=her_key), rig.modern(headers=his_key)
    calls = [(alice, "a"), (alice, "b"), (bob, "a"), (rig.modern(headers=her_key), "a")]
    assert [(await client.call("where", meta={name: chat})).text for client, chat in calls] == ["s1", "s2", "s3", "s1"]


async def test_a_host_hears_of_a_tool_that_its_chat_unlocked_and_finds_it_in_the_list(rig):
    server = await served(rig)

    @server.tool
    async def unlock(turn):
        turn.session.state["unlocked"] = True
        await turn.session.send({"method": TOOLS_CHANGED})
        return text("done")

    async def list_tools(turn):
        return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in turn.session.state]}

    server.methods["tools/list"] = list_tools
    stream = await listening(host := rig.modern(), toolsListChanged=True)
    assert (await host.call("where", meta={"threadId": "first"})).text == "s1"  # on which it was listening
    await host.call("unlock", meta={"threadId": "second"})
    assert (await stream.next())["method"] == TOOLS_CHANGED
    assert [tool["name"] for tool in (await host.request("tools/list")).result["tools"]] == ["unlocked"]


async def test_the_local_person_has_a_conversation_for_each_client_name(rig):
    await served(rig)
    metas = [{"io.modelcontextprotocol/clientInfo": {"name": name, "version": "1"}} for name in "aba"]
    for meta in metas:
        await rig.modern().request("server/discover", meta=meta)
    assert [(await rig.modern().call("where", meta=meta)).text for meta in metas] == ["s1", "s2", "s1"]


async def test_a_second_connection_counts_until_its_cookie_comes_back_or_both_have_been_idle(rig):
    await rig.serve(server := await with_targets(rig))
    await (script := rig.modern(headers=ALICE)).request("server/discover")
    await script.call("use", {"target": "sandbox"})
    other = await connected(rig, headers=ALICE)
    blocks = [block["text"] for block in (await script.call("read")).result["content"]]
    assert (blocks[0], "ran on a new session" in blocks[1]) == ("default", True)
    await other.request("tools/list")
    assert (await script.call("write")).text == "sandbox"
    await rig.modern(headers=ALICE).request("server/discover")
    for _ in range(3):
        await rig.clock.advance(1700)
        assert (await script.call("write")).result["isError"]
    await rig.clock.advance(1800)
    await script.request("server/discover")
    assert (await script.call("write")).result["content"] == text("default")["content"]
    assert server.written == ["sandbox", "default"]


@pytest.mark.parametrize("meta", [{}, {"threadId": "one"}], ids=["a script", "a chat"])
async def test_a_resource_is_read_where_the_last_tool_ran_unless_that_may_be_another_clients(rig, meta):
    server = await served(rig)

    async def read(turn):
        return {"contents": [{"uri": turn.params["uri"], "text": turn.session.id}]}

    async def read_on(client):
        return (await client.request("resources/read", {"uri": "note://a"})).result["contents"][0]["text"]

    server.methods["resources/read"] = read
    await (first := rig.modern(headers=ALICE)).request("server/discover")
    assert (await first.call("where", meta=meta)).text == await read_on(first) == "s1"
    await (second := rig.modern(headers=ALICE)).request("server/discover")
    assert await read_on(second) != "s1"


async def test_the_same_call_in_two_chats_gets_two_reviews(rig):
    await reviewed(rig)
    chats = [{"threadId": name} for name in "aba"]
    replies = [await rig.modern({}).call("deploy", {"ask": ["form"]}, meta=chat) for chat in chats]
    first, second, again = (hitl(reply)["review_url"] for reply in replies)
    assert first == again != second


async def test_a_client_that_listens_before_it_has_a_cookie_stays_on_the_session_that_it_hears(rig):
    await served(rig)
    await listening(client := rig.modern(), toolsListChanged=True)
    for reply in (await client.request("tools/list"), await client.call("where")):
        assert "Set-Cookie" not in reply.headers
    assert reply.text == "s1"


@pytest.mark.parametrize(
    ("headers", "meta"), [({"X-Thread": "1"}, {}), ({}, {"threadId": "1"})], ids=["header", "chat"]
)
@pytest.mark.parametrize("first_tool", ["use", "read"])
async def test_a_new_unverified_token_is_told_that_its_state_is_gone(rig, headers, meta, first_tool):
    await rig.serve(server := await with_targets(rig), {"sessions.conversation_header": "X-Thread"})
    before, after = (rig.modern(headers=token | headers) for token in (ALICE, BOB))
    await before.request("tools/list")
    await before.call(first_tool, {"target": "sandbox"}, meta=meta)
    first, second = [await after.call("write", meta=meta) for _ in range(2)]
    assert ("token has changed" in first.text, second.text) == (first_tool == "use", "default")
    assert len(server.written) == (1 if first_tool == "use" else 2)


async def test_a_script_that_skips_discovery_is_noticed_by_its_name(rig):
    await rig.serve(server := await with_targets(rig))
    nightly, deploy = ({"io.modelcontextprotocol/clientInfo": {"name": name, "version": "1"}} for name in "nd")
    script = rig.modern(headers=ALICE)
    await script.call("use", {"target": "sandbox"}, meta=nightly)
    refused = await script.call("use", {"target": "production"}, meta=deploy)
    assert "Several clients" in refused.text
    assert (await script.call("write", meta=nightly)).result["isError"]
    await rig.modern(headers=ALICE | cookie_of(refused)).call("use", {"target": "production"}, meta=deploy)
    await script.call("write", meta=nightly)
    assert server.written == ["sandbox"]
