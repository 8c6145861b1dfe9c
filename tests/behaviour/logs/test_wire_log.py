"""`log.wire` shows each message on both sides, and none of their secrets."""

import json

import pytest
from aiohttp import web

from gateway.core.wire import codec
from tests.behaviour.bridging.helpers import (
    BOTH_ERAS,
    CANCELLED,
    ELICIT,
    LEGACY,
    PROGRESS,
    SAMPLE,
    SAMPLED,
    hanging,
    input_required,
    served,
    stdio_server,
)
from tests.behaviour.reviews.helpers import APPS_AND_NO_FORMS, VIEW, await_review, client_of, decide, hitl
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import MODERN, form, text

ON = {"log.wire": True}
SECRET = 'open "sésame"'


def wire(logged, direction=None):
    return [line for line in logged if line["event"] == "wire" and direction in (None, line["direction"])]


def shown(logged):
    return codec.dumps_text(wire(logged))


async def echoing(rig, revision, settings=None):
    """Its tool `unlock` asks for a value, and repeats it in a sentence, in JSON text and in structured content."""
    server = await served(rig, revision, ON | (settings or {}))

    @server.tool
    async def unlock(turn):
        if turn.session is not None:
            content = (await turn.ask(ELICIT, form("Phrase?")))["result"]["content"]
        elif "inputResponses" in turn.params:
            content = turn.params["inputResponses"]["answer"]["content"]
        else:
            return input_required("the-servers-state", answer=(ELICIT, form("Phrase?")))
        state = turn.params.get("requestState")
        return text(f"Got {content['answer']} as {json.dumps(content)} in {state}", structuredContent=content)

    return server


@pytest.mark.parametrize("server_era", BOTH_ERAS)
@pytest.mark.parametrize("client_era", BOTH_ERAS)
async def test_an_approval_shows_on_both_sides_without_its_answer_or_state(rig, logged, client_era, server_era):
    await echoing(rig, server_era)
    answer = accept(answer=SECRET, pin=73915)
    if client_era == MODERN:
        client = rig.modern()
        asked = await client.call("unlock", {"door": "north"})
        reply, state = await client.retry(asked, {"answer": answer}), asked.result["requestState"]
    else:
        client = await rig.legacy()
        reply, state = await client.open("tools/call", {"name": "unlock", "arguments": {"door": "north"}}), "meg1"
        await client.answer(await reply.next(), answer)
        await reply.end()
    assert SECRET in reply.text
    for direction, said in [("from_client", "north"), ("to_server", "north"), ("from_server", "Phrase?")]:
        assert said in str(wire(logged, direction))
    assert "Phrase?" in str(wire(logged, "to_client"))
    assert "Got [hidden] as" in wire(logged, "to_client")[-1]["message"]["result"]["content"][0]["text"]
    assert [word for word in ("same", "73915", state[-20:], "the-servers-state") if word in shown(logged)] == []


async def test_a_reply_has_its_requests_number_and_a_servers_line_the_calls_id(rig, logged):
    await served(rig, MODERN, ON)
    for _ in range(2):
        await rig.modern().call("where")
    numbers = [line["request"] for line in wire(logged) if "request" in line]
    assert numbers == [1, 1, 2, 2]
    ids = [line["call_id"] for line in logged if line["event"] == "call"]
    assert [line["call_id"] for line in wire(logged, "to_server") if line["message"]["method"] == "tools/call"] == ids


async def test_a_sampled_answer_and_a_clients_error_are_hidden(rig, logged):
    server = await served(rig, LEGACY, ON)

    @server.tool
    async def think(turn):
        return text(json.dumps([await turn.ask("sampling/createMessage", SAMPLE) for _ in range(2)]))

    client = await rig.legacy(capabilities={"sampling": {}})
    reply = await client.open("tools/call", {"name": "think"})
    await client.answer(await reply.next(), SAMPLED)
    refusal = {"code": -1, "message": "Not on a Friday"}
    await client.post({"jsonrpc": "2.0", "id": (await reply.next())["id"], "error": refusal})
    await reply.end()
    assert "Hello" in reply.text
    assert "Friday" in reply.text
    assert [word for word in ("Hello", "Friday") if word in shown(logged)] == []
    assert wire(logged, "to_client")[-1]["message"]["result"]["content"][0]["type"] == "text"


async def test_credentials_session_ids_and_cookies_are_hidden_where_a_server_repeats_them(rig, logged):
    server = await served(rig, LEGACY, ON | {"upstream.headers": {"X-Tenant": "own-header-1"}})
    rig.gateway.shared.secrets.seen.note_shared_token(server.url, "obtained-token-2")

    async def intercept(request, message):
        if message and message.get("method") == "initialize":
            response = await server._legacy(request, message)
            server.sessions["upstream-session-3"] = server.sessions[response.headers["Mcp-Session-Id"]]
            response.headers.update({"Mcp-Session-Id": "upstream-session-3", "Set-Cookie": "lb=sticky-4; Path=/"})
            return response
        if message and message.get("method") == "tools/call":
            said = " ".join([*request.headers.values(), "obtained-token-2", message["params"]["arguments"]["mine"]])
            return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": text(said)})
        return None

    server.intercept = intercept
    client = await rig.legacy(headers={"Authorization": "Token callers-5"})
    reply = await client.call("where", {"mine": client.headers["Mcp-Session-Id"], "password": "given-6"})
    secrets = [
        "own-header-1",
        "obtained-token-2",
        "upstream-session-3",
        "sticky-4",
        "callers-5",
        client.headers["Mcp-Session-Id"],
    ]
    assert [secret for secret in secrets if secret not in reply.text] == []
    assert [secret for secret in [*secrets, "given-6"] if secret in shown(logged)] == []
    assert "application/json" in shown(logged)


async def test_a_handle_is_hidden(rig, logged):
    await served(rig, LEGACY, ON | {"sessions.state": "handles"})
    client = rig.modern()
    handle = (await client.call("open_session")).result["structuredContent"]["session_id"]
    assert not (await client.call("where", {"session_id": handle})).result.get("isError")
    assert "s1_[hidden]" in shown(logged)
    assert handle[3:25] not in shown(logged)


async def test_a_reviews_link_and_its_answer_are_hidden(rig, logged):
    await echoing(rig, LEGACY, {"review.access": "link"})
    client = await client_of(rig)
    case = hitl(await client.call("unlock"))
    await decide(rig, case["review_url"], field0="swordfish")
    assert "swordfish" in (await await_review(client, case)).text
    secrets = ["swordfish", case["case_id"], case["review_url"].partition("megrk_")[2]]
    assert "human_input_required" in shown(logged)
    assert [secret for secret in secrets if secret in shown(logged)] == []


async def test_an_apps_key_and_its_answer_are_hidden(rig, logged):
    await echoing(rig, LEGACY, {"review.access": "link"})
    client = await client_of(rig, capabilities=APPS_AND_NO_FORMS)
    case = hitl(await client.call("unlock"))
    view = (await await_review(client, case)).result["_meta"][VIEW]
    given = {"case_id": case["case_id"], "key": view["key"], "number": view["number"]} | accept(answer="yo")
    await client.call("answer_review", given)
    assert wire(logged, "from_client")[-1]["message"]["params"]["arguments"] == {
        "action": "accept",
        "content": "[hidden]",
    }
    assert "Got yo" in (await await_review(client, case)).text
    assert view["key"].removeprefix("megrk_") not in shown(logged)


@pytest.mark.parametrize(
    "payload", ["x" * 2_000_000, ["item"] * 200_000, {"a": "x" * 99_000}], ids=["string", "list", "object"]
)
async def test_a_large_message_crosses_whole_and_makes_short_lines(rig, logged, payload):
    server = await served(rig, MODERN, ON)

    @server.tool
    async def echo(turn):
        return text("done", structuredContent=turn.arguments)

    assert (await rig.modern().call("echo", {"it": payload})).result["structuredContent"] == {"it": payload}
    assert len(wire(logged)) >= 4
    assert max(len(codec.dumps(line)) for line in wire(logged)) < 16_000


async def test_a_childs_messages_name_its_process(rig, logged):
    await rig.serve(stdio_server("legacy"), ON)
    await rig.modern().request("tools/list")
    (sent,) = [line for line in wire(logged, "to_server") if line["message"].get("method") == "tools/list"]
    last = wire(logged, "from_server")[-1]
    assert (last["pid"], last["message"]["id"]) == (sent["pid"], sent["message"]["id"])
    assert "tools" in last["message"]["result"]


async def test_a_hang_up_still_cancels_the_call(rig, logged):
    server = await served(rig, LEGACY, ON)
    (await hanging(rig.modern())).hang_up()
    await until(lambda: server.got(CANCELLED))
    assert wire(logged, "to_client")[-1]["message"]["method"] == PROGRESS


async def test_it_is_off_by_default(rig, logged):
    await served(rig)
    await rig.modern().call("where")
    assert [line["event"] for line in logged if line["event"] in ("wire", "call")] == ["call"]
