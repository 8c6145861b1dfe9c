"""What official servers put up with in a client."""

import asyncio
import codecs
import gzip

import pytest
from aiohttp import web

from tests.support.scripted_clients import LegacyClient, accept, until
from tests.support.scripted_server import Turn, text
from tests.system.faults.pairs import across, reason

JSON_ONLY = {"Accept": "application/json"}


async def forgetful_client(rig):
    """It initializes, and then sends neither the session's id nor the version."""
    client = await rig.legacy()
    client.headers.clear()
    await client.notify("notifications/initialized")
    return client


@pytest.mark.parametrize(("era", "options"), [("legacy", ["--stateless"]), ("modern", [])])
async def test_a_server_without_sessions_serves_a_client_that_sends_no_session_id(rig, start_peer, era, options):
    gateway = await rig.serve(start_peer(era, "http", *options).url)
    client, sessions = await forgetful_client(rig), gateway.routes["default"].endpoint.legacy.sessions
    assert (await client.notify("notifications/initialized")).status == 202
    replies = await asyncio.gather(*(client.call("echo", {"text": word}, request_id=1) for word in "abc"))
    assert [reply.text for reply in replies] == ["a", "b", "c"]
    assert (await client.call("echo", {"text": "d"}, headers={"Mcp-Session-Id": ""})).text == "d"
    batch = await (await client.post([{"jsonrpc": "2.0", "id": n, "method": "ping"} for n in (1, 2)])).end()
    assert sorted(response["id"] for response in batch.messages[-1]) == [1, 2]
    assert len(sessions) == 1  # the one that the client opened


@across(["legacy-http", "legacy-sse", "legacy-stdio"], ["legacy"])
async def test_a_server_with_sessions_still_needs_the_id_and_is_asked_only_once(pair):
    await pair.rig.serve(pair.server.target)
    client = LegacyClient(pair.rig.http, pair.rig.gateway.url_of("default"))
    first, handshakes = await client.call("echo"), len(pair.server.got("initialize"))
    for reply in (first, await client.call("echo")):
        assert (reply.status, "Mcp-Session-Id" in reply.error["message"]) == (400, True)
    assert (pair.server.runs["echo"], len(pair.server.got("initialize"))) == (0, handshakes)


@across(["modern-http"], ["legacy"])
async def test_without_a_session_id_a_challenge_keeps_its_status_and_a_question_is_refused(pair):
    await pair.start()
    client = LegacyClient(pair.rig.http, pair.rig.gateway.url_of("default"))
    assert "elicitation" in str((await client.call("approve")).error)

    async def challenge(request, message):
        return web.Response(status=401)

    pair.server.intercept = challenge
    assert (await client.call("echo")).status == 401


async def test_a_question_that_no_answer_could_be_matched_to_is_refused_at_once(rig):
    server = await rig.server()
    answers = asyncio.Queue()

    async def without_sessions(request, message):
        if message.get("method") == "initialize":
            result = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": {"name": "a", "version": "1"}}
            return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": result})
        if message.get("method") == "tools/call":
            turn = Turn(request, message, None)
            await turn.send({"id": 1, "method": "roots/list"})
            await turn.send({"id": turn.id, "result": text(str(await answers.get()))})
            return turn.stream
        if request.method == "POST" and "method" not in message:
            answers.put_nowait(message)
        return web.Response(status=202 if request.method == "POST" else 405)

    server.intercept = without_sessions
    await rig.serve(server)
    assert "sends no Mcp-Session-Id" in (await (await forgetful_client(rig)).call("approve")).text


@across(["legacy-http", "modern-http"])
@pytest.mark.parametrize("accept_header", ["application/json", "application/json, text/event-stream;q=0"])
async def test_a_client_that_accepts_only_json_gets_json_after_progress_and_a_long_wait(pair, accept_header):
    client = await pair.start()
    calling = asyncio.ensure_future(client.call("stall", meta={"progressToken": 1}, headers={"Accept": accept_header}))
    (turn,) = await until(lambda: pair.stalled)
    await pair.rig.clock.advance(17)
    turn.go.set()
    reply = await calling
    assert (reply.headers["Content-Type"], reply.text, len(reply.messages)) == ("application/json", "done", 1)


@across(["legacy-http", "modern-http"], ["legacy"])
async def test_such_a_client_is_asked_on_its_get_stream(pair):
    client = await pair.start()
    stream = await client.stream()
    calling = asyncio.ensure_future(client.call("approve", headers=JSON_ONLY))
    await client.answer(await stream.next(), accept(answer="yes"), JSON_ONLY)
    assert (await calling).text == "yes"


@across(["modern-http"], ["legacy"])
async def test_with_no_get_stream_its_question_is_refused_at_once(pair):
    reply = await (await pair.start()).call("approve", headers=JSON_ONLY)
    assert (reason(reply), pair.server.runs["approve"]) == ("question_refused", 1)
    assert "accepts only JSON" in reply.error["message"]


@across(["modern-http"], ["modern"])
async def test_a_subscription_cannot_be_json(pair):
    client = await pair.start()
    assert (await client.request("subscriptions/listen", {"notifications": {}}, headers=JSON_ONLY)).status == 406


@across(["legacy-http", "modern-http"], ["legacy"])
async def test_a_quiet_call_can_be_resumed_after_a_few_seconds(pair):
    started, go = asyncio.Event(), asyncio.Event()

    @pair.server.tool
    async def quiet(turn):
        started.set()
        await go.wait()
        return await pair.server.tools["echo"](turn)

    client = await pair.start()
    opening = asyncio.ensure_future(client.open("tools/call", {"name": "quiet"}))
    await started.wait()
    await pair.rig.clock.advance(5)
    reply = await asyncio.wait_for(opening, 10)
    event = await reply._response.content.readuntil(b"\n\n")
    reply.hang_up()
    go.set()
    resumed = await client.stream(event.decode().partition("id: ")[2].split()[0])
    assert ((await resumed.end()).text, pair.server.runs["quiet"]) == ("hello", 1)


@across(["legacy-http", "modern-http"], ["legacy"])
@pytest.mark.parametrize("form", [str, float])
async def test_an_answer_may_have_its_id_in_another_form_and_a_null_error(pair, form):
    client = await pair.start()
    reply = await client.open("tools/call", {"name": "approve"})
    answer = {"jsonrpc": "2.0", "id": form((await reply.next())["id"]), "result": accept(answer="yes"), "error": None}
    assert (await client.post(answer)).status == 202
    assert (await reply.end()).text == "yes"


@across(["legacy-http", "modern-http"], ["legacy"])
async def test_a_handshake_may_have_a_number_as_its_revision_and_no_notification_after_it(pair):
    client = await pair.start()
    greeting = await client.request("initialize", {"protocolVersion": 1, "capabilities": {}})
    assert greeting.result["protocolVersion"] == "2025-11-25"
    client.headers = {"Mcp-Session-Id": greeting.headers["Mcp-Session-Id"]}
    assert (await client.call("echo")).text == "hello"


@across(["legacy-http"], ["legacy"])
async def test_a_body_may_have_a_byte_order_mark_null_params_or_compression(pair):
    client = await pair.start()
    body = b'{"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": null}'
    for data, headers in ((codecs.BOM_UTF8 + body, {}), (gzip.compress(body), {"Content-Encoding": "gzip"})):
        assert len((await (await client.post(data, headers)).end()).result["tools"]) == 3
