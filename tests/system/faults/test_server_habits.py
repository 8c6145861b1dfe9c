"""What official clients put up with in a server, and errors that name the server's own cause."""

import asyncio
import gzip
import json
import sys

import pytest
from aiohttp import web
from structlog.testing import capture_logs

from tests.support.gateways import gateway_command
from tests.support.processes import run
from tests.support.scripted_clients import until
from tests.support.scripted_server import RpcError, event, text
from tests.system.faults.pairs import HTTP_UPSTREAMS, across, echo_once_told, forever, reason
from tests.system.faults.servers import frame_for


def answer(turn, value, **members):
    return {"jsonrpc": "2.0", "id": turn.id, "result": text(value, resultType="complete")} | members


@across(eras=["modern"])
async def test_a_response_is_matched_in_any_form_of_its_id_and_beside_null_members(pair):
    @pair.server.tool
    async def odd(turn):
        members = {
            "text": {"id": str(turn.id)},
            "fraction": {"id": float(turn.id)},
            "nulls": {"method": None, "error": None},
        }
        await turn.write(frame_for(turn, json.dumps(answer(turn, "found", **members[turn.arguments["as"]])).encode()))
        await forever()

    client = await pair.start()
    assert [(await client.call("odd", {"as": form})).text for form in ("text", "fraction", "nulls")] == ["found"] * 3


@across(HTTP_UPSTREAMS)
async def test_a_json_reply_may_have_its_id_as_text_but_not_another_id(pair):
    @pair.server.tool
    async def odd(turn):
        body = answer(turn, "found", id=str(turn.id + turn.arguments["off"]))
        if "status" in turn.arguments:
            body = {"jsonrpc": "2.0", "id": body["id"], "error": {"code": -32602, "message": "Own", "data": 1}}
        return web.json_response(body, status=turn.arguments.get("status", 200))

    client = await pair.start()
    assert (await client.call("odd", {"off": 0})).text == "found"
    assert (await client.call("odd", {"off": 0, "status": 400})).error == {"code": -32602, "message": "Own", "data": 1}
    assert reason(await client.call("odd", {"off": 1})) == "outcome_unknown"


@across(eras=["legacy"])
async def test_a_notification_may_have_a_null_id(pair):
    @pair.server.tool
    async def report(turn):
        params = {"progressToken": turn.params["_meta"]["progressToken"], "progress": 1}
        await turn.send({"id": None, "method": "notifications/progress", "params": params})
        return text("done")

    reply = await (await pair.start()).call("report", meta={"progressToken": "p"})
    assert reply.notified("notifications/progress") == [{"progressToken": "p", "progress": 1}]


@across(["legacy-http"])
async def test_a_session_that_is_gone_with_410_is_opened_anew(pair):
    server, client = pair.server, await pair.start()
    await client.call("echo")
    forgotten = set(server.sessions)

    async def gone(request, message):
        return web.Response(status=410) if request.headers.get("Mcp-Session-Id") in forgotten else None

    server.intercept = gone
    assert ((await echo_once_told(client)).text, server.runs["echo"]) == ("hello", 2)


@across(["legacy-http"])
async def test_a_changed_session_id_is_followed(pair):
    server = pair.server

    @server.tool
    async def sign_in(turn):
        server.sessions["renewed"] = server.sessions.pop(turn.session.id)
        return web.json_response(answer(turn, "in"), headers={"Mcp-Session-Id": "renewed"})

    client = await pair.start()
    await client.call("sign_in")
    handshakes = len(server.got("initialize"))
    assert (await client.call("echo")).text == "hello"
    assert (server.got("tools/call")[-1].headers["Mcp-Session-Id"], len(server.got("initialize"))) == (
        "renewed",
        handshakes,
    )


@across(["legacy-http"])
async def test_a_request_may_be_accepted_with_202_and_answered_on_the_get_stream(pair):
    accepted = []

    @pair.server.tool
    async def later(turn):
        accepted.append(turn)
        if turn.arguments.get("early"):
            await turn.session.stream.write(event(answer(turn, "early")))
        return web.Response(status=202)

    client = await pair.start()
    assert (await client.call("later", {"early": True})).text == "early"
    calling = asyncio.ensure_future(client.call("later"))
    await until(lambda: len(accepted) == 2)
    await accepted[1].session.stream.write(event(answer(accepted[1], "late")))
    assert (await calling).text == "late"
    calling = asyncio.ensure_future(client.call("later"))
    await until(lambda: len(accepted) == 3)
    accepted[2].session.stream_ends.set()
    assert (reason(await calling), pair.server.runs["later"]) == ("outcome_unknown", 3)


@across(["legacy-sse"])
async def test_a_redirect_of_the_event_stream_is_followed(pair):
    async def add_slash(request, message):
        is_bare = request.method == "GET" and request.path == "/mcp"
        return web.Response(status=301, headers={"Location": "/mcp/"}) if is_bare else None

    pair.server.intercept = add_slash
    assert (await (await pair.start()).call("echo")).text == "hello"


@across(["legacy-sse"], ["modern"])
async def test_an_endpoint_at_another_origin_is_named_as_the_cause(pair):
    async def name_address(request, message):
        if request.method != "GET":
            return None
        endpoint = f"http://127.0.0.1:{pair.server.port}/messages?session=hunter2"
        return web.Response(text=f"event: endpoint\ndata: {endpoint}\n\n", content_type="text/event-stream")

    pair.server.intercept = name_address
    client = await pair.start(target=pair.server.url.replace("127.0.0.1", "localhost"))
    message = (await client.call("echo")).error["message"]
    assert f"names the endpoint 'http://127.0.0.1:{pair.server.port}/messages'" in message


@across(HTTP_UPSTREAMS, ["modern"])
@pytest.mark.parametrize(
    ("status", "kind", "body", "said"),
    [
        (403, "application/json", '{"error": {"code": -32000, "message": "Invalid Host: a"}}', "(Invalid Host: a)"),
        (421, "text/plain", "Invalid Host\r\nheader\x1b", "(Invalid Host header)"),
        (403, "text/html", "<html><title>Blocked by policy</title><script>", "(Blocked by policy)"),
        (
            401,
            "application/json",
            '{"error": "x", "error_description": "hunter2 has expired"}',
            "([redacted] has expired)",
        ),
        (422, "application/json", '{"detail": "No tenant"}', "(No tenant)"),
        (500, "text/plain", "Traceback: hunter2", "HTTP 500."),
    ],
)
async def test_a_refusal_gives_the_servers_reason_and_no_credential(pair, status, kind, body, said):
    async def refuse(request, message):
        return web.Response(status=status, text=body, content_type=kind)

    pair.server.intercept = refuse
    await pair.start()
    assert said in (await (await pair.client("hunter2")).call("echo")).error["message"]


@across(HTTP_UPSTREAMS, ["modern"])
async def test_the_reason_for_refusing_the_gateways_own_credentials_is_only_logged(pair):
    async def refuse(request, message):
        return web.Response(status=403, text="Invalid Host, key hunter2")

    pair.server.intercept = refuse
    with capture_logs() as lines:
        reply = await (await pair.start({"upstream.headers": {"X-Key": "hunter2"}})).call("echo")
    assert "Invalid Host" not in reply.error["message"]
    assert {line["error"] for line in lines if line["event"] == "server_refusal"} == {"Invalid Host, key [redacted]"}


def test_a_childs_last_words_are_logged_beside_its_failure(start_gateway):
    child = "import sys; sys.exit('Error: address in use')"
    gateway = start_gateway("--log-level", "warning", "--", sys.executable, "-c", child)
    done = run(gateway_command("call", "echo", "--upstream", gateway.url), check=False)
    assert "exited with status 1" in done.stderr
    assert {line["text"] for line in gateway.logged("server_exited")} == {"Error: address in use"}


@across()
async def test_a_progress_token_may_come_back_as_text(pair):
    @pair.server.tool
    async def report(turn):
        token = str(turn.params["_meta"]["progressToken"])
        await turn.notify("notifications/progress", {"progressToken": token, "progress": 1})
        return text("done")

    reply = await (await pair.start()).call("report", meta={"progressToken": 7})
    assert reply.notified("notifications/progress") == [{"progressToken": 7, "progress": 1}]


@across(["modern-http", "modern-stdio"], ["legacy"])
@pytest.mark.parametrize(
    ("second_round", "seen"),
    [([1, 2, 3], [(4, 9), (5, 9), (6, 9)]), ([0, 0.5], [(3.5, 9)]), ([4, 5], [(4, 6), (5, 6)])],
)
async def test_progress_only_rises_over_the_rounds(pair, second_round, seen):
    @pair.server.tool
    async def count(turn):
        is_second = "requestState" in turn.params
        for step in second_round if is_second else [1, 2, 3]:
            token = turn.params["_meta"]["progressToken"]
            await turn.notify("notifications/progress", {"progressToken": token, "progress": step, "total": 6})
        return text("done") if is_second else {"resultType": "input_required", "requestState": "again"}

    reply = await (await pair.start()).call("count", meta={"progressToken": "p"})
    steps = [(item["progress"], item["total"]) for item in reply.notified("notifications/progress")]
    assert steps == [(1, 6), (2, 6), (3, 6), *seen]


@across(["legacy-http", "legacy-stdio", "modern-http"], ["modern"])
async def test_an_errors_code_may_be_text_or_a_fraction(pair):
    @pair.server.tool
    async def fail(turn):
        raise RpcError(turn.arguments["code"], "Own")

    client = await pair.start()
    for code, meant in (("-32602", -32602), (-32602.0, -32602), ("404", 404)):
        assert (await client.call("fail", {"code": code})).raw.count(b'"code":%d,"message":"Own"' % meant) == 1
    assert reason(await client.call("fail", {"code": "ENOENT"})) == "malformed_response"


@across(["legacy-http"])
async def test_a_notification_may_get_a_body_and_a_reply_may_be_compressed(pair):
    async def acknowledge(request, message):
        return (
            web.json_response({"jsonrpc": "2.0", "id": None, "result": {}}) if message and "id" not in message else None
        )

    @pair.server.tool
    async def packed(turn):
        headers = {"Content-Type": "Application/JSON; charset=UTF-8", "Content-Encoding": "gzip"}
        return web.Response(body=gzip.compress(json.dumps(answer(turn, "found")).encode()), headers=headers)

    pair.server.intercept = acknowledge
    assert (await (await pair.start()).call("packed")).text == "found"


@across(["legacy-http"], ["modern"])
async def test_a_wrong_path_is_named_as_the_likely_cause(pair):
    async def nothing_here(request, message):
        return web.Response(status=404)

    pair.server.intercept = nothing_here
    assert "Check the path of its URL" in (await (await pair.start()).call("echo")).error["message"]
