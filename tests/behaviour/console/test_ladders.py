"""Each ladder shows what really crossed, in the form of each side's era."""

import asyncio

import pytest
from aiohttp import web

from tests.behaviour.console.helpers import LEGACY, asking_server, ladder, page
from tests.behaviour.policy.helpers import rule_file
from tests.support.deployments import KEY
from tests.support.memory_store import MemoryStore
from tests.support.scripted_clients import META, accept, until
from tests.support.scripted_server import MODERN, RpcError, form, text

OPENING = ["from-client tools/call deploy", "to-server tools/call deploy"]
PARKED = [
    "from-server elicitation/create form",
    "to-client input_required elicitation/create + requestState",
    "note Parked: the server's call stays open",
]
RETRY = "tools/call retry with inputResponses: accept"
RESULT = ["from-server result", "to-client result"]


async def rules(rig):
    return [item.all("code")[0].text for item in (await page(rig)).all("rules")[0].all("li")]


async def ladder_ending_in(rig, last):
    async with asyncio.timeout(30):
        while (steps := await ladder(rig))[-1] != last:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return steps


async def test_modern_client_and_legacy_server(rig):
    await asking_server(rig)
    client = rig.modern()
    asked = await client.call("deploy")
    assert await ladder(rig) == [*OPENING, *PARKED, "note Waiting for the client"]
    await client.retry(asked, {"answer": accept(answer="yes")})
    expected = [*OPENING, *PARKED, f"from-client {RETRY}", "to-server response accept", *RESULT]
    assert await ladder_ending_in(rig, RESULT[-1]) == expected
    assert await rules(rig) == ["question-as-input-required", "result-type-added"]


@pytest.mark.parametrize(
    ("revision", "asks", "answers"),
    [(LEGACY, "elicitation/create form", "response accept"), (MODERN, "input_required elicitation/create", RETRY)],
)
async def test_legacy_client(rig, revision, asks, answers):
    await asking_server(rig, revision)
    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "deploy"})
    await client.answer(await reply.next(), accept(answer="yes"))
    await reply.end()
    assert await ladder(rig) == [
        *OPENING,
        f"from-server {asks}",
        "to-client elicitation/create form",
        "from-client response accept",
        f"to-server {answers}",
        *RESULT,
    ]


async def test_two_modern_peers_have_a_call_for_each_round(rig):
    await asking_server(rig, MODERN)
    client = rig.modern()
    await client.retry(await client.call("deploy"), {"answer": accept(answer="yes")})
    asks = "input_required elicitation/create"
    assert await ladder(rig, 1) == [*OPENING, f"from-server {asks}", f"to-client {asks}"]
    assert await ladder(rig) == [*(f"{step} · retry: accept" for step in OPENING), *RESULT]


async def test_questions_that_come_together_share_a_round_and_an_unanswered_one_is_asked_again(rig):
    server = await asking_server(rig, settings={"timeouts.question_window": 1})

    @server.tool
    async def deploy(turn):
        await turn.notify("notifications/unknown")
        await asyncio.gather(*(turn.ask("elicitation/create", form("?", field)) for field in "abc"))
        return text("done")

    client = rig.modern()
    first = await client.call("deploy")
    second = await client.retry(first, {"a": accept(a="1"), "b": {"action": "decline"}})
    assert (list(first.result["inputRequests"]), list(second.result["inputRequests"])) == (["a", "b", "c"], ["c"])
    steps = await ladder(rig)
    assert [step for step in steps if "client " in step and "notifications" not in step][1:] == [
        f"to-client input_required {', '.join(['elicitation/create'] * 3)} + requestState",
        f"from-client {RETRY}, decline",
        PARKED[1],
    ]
    assert [step for step in steps if "response " in step] == [
        "to-server response accept",
        "to-server response decline",
    ]


async def test_a_modern_servers_questions_are_one_result_and_one_retry(rig):
    server = await asking_server(rig, MODERN)

    @server.tool
    async def deploy(turn):
        requests = {key: {"method": "elicitation/create", "params": form()} for key in "ab"}
        return (
            text("done")
            if "inputResponses" in turn.params
            else {"resultType": "input_required", "inputRequests": requests}
        )

    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "deploy"})
    for question in [await reply.next(), await reply.next()]:
        await client.answer(question, accept(answer="yes"))
    await reply.end()
    assert (await ladder(rig))[2:] == [
        "from-server input_required elicitation/create, elicitation/create",
        *["to-client elicitation/create form"] * 2,
        *["from-client response accept"] * 2,
        f"to-server {RETRY}, accept",
        *RESULT,
    ]
    assert server.runs["deploy"] == 2


async def test_expiry_is_not_drawn_as_the_clients_answer(rig):
    server = await asking_server(rig, settings={"timeouts.park": 60})
    await rig.modern().call("deploy")
    await rig.clock.advance(61)
    await until(lambda: server.got("notifications/cancelled"))
    assert server.answers()[0].message["result"] == {"action": "cancel"}
    assert await ladder_ending_in(rig, "to-server notifications/cancelled") == [
        *OPENING,
        *PARKED,
        "note Ended by the gateway: expired",
        "to-server response cancel, from the gateway",
        "to-server notifications/cancelled",
    ]


async def test_a_refused_retry_does_not_reach_the_server(rig):
    server = await asking_server(rig)
    client = rig.modern()
    asked = await client.call("deploy")
    assert (await client.retry(asked, {"answer": {"action": "maybe"}})).error
    assert not server.answers()
    assert (await ladder(rig, 1))[5:] == [
        "from-client tools/call retry with inputResponses: answered",
        "to-client error the answer was not delivered: "
        "The answer to elicitation/create was refused: 'action' must be 'accept', 'decline' or 'cancel'",
        "note Waiting for the client",
    ]


async def test_an_answer_that_the_server_did_not_take_has_its_reason(rig):
    server = await asking_server(rig)
    client = rig.modern()
    asked = await client.call("deploy")

    async def refuse_answers(request, message):
        return web.Response(status=401) if "result" in (message or {}) else None

    server.intercept = refuse_answers
    assert (await client.retry(asked, {"answer": accept(answer="yes")})).status == 401
    assert "not delivered: The server refused the request with HTTP 401" in (await ladder(rig))[-2]


@pytest.mark.parametrize("has_store", [False, True])
@pytest.mark.parametrize("reason", ["tampered", "expired", "malformed_answer"])
async def test_a_refused_retry_is_listed_as_failed(rig, reason, has_store):
    server = await asking_server(rig, settings={"timeouts.park": 10})
    if has_store:
        await rig.serve(server, {"timeouts.park": 10, "state_keys": KEY}, store=MemoryStore())
    client = rig.modern()
    asked = await client.call("deploy")
    if reason == "tampered":
        asked.result["requestState"] = asked.result["requestState"][:-8] + "A" * 8
    await rig.clock.advance(11 if reason == "expired" else 0)
    assert (await client.retry(asked, {"answer": {"action": ["private"]}})).error["data"]["reason"] == reason
    failed = (await page(rig, "/console?show=failed")).all("call")[0]
    assert (failed.all("subject")[0].text, failed.all("outcome")[0].text) == (
        "tools/call deploy",
        reason.replace("_", " "),
    )
    assert "· retry" in failed.text and failed.all("fault") and "private" not in failed.text


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
@pytest.mark.parametrize("more", ["", ", confirm: true"])
async def test_each_side_of_a_renamed_tool_has_its_own_name(rig, tmp_path, revision, more):
    rules = rule_file(tmp_path, f"{{match: {{tool: echo}}, rename: repeat{more}}}")
    await asking_server(rig, revision, {"rules": rules})
    client = rig.modern()
    reply = await client.call("repeat")
    if more:
        reply = await client.retry(reply, dict.fromkeys(reply.result["inputRequests"], accept(confirm=True)))
    steps = await ladder(rig)
    assert (reply.text, steps[0]) == ("echo", "from-client tools/call repeat")
    assert [step for step in steps if step.startswith("to-server")] == ["to-server tools/call echo"]


async def test_a_round_that_waits_for_its_client_is_kept_however_many_follow(rig):
    await asking_server(rig, MODERN, {"console.max_calls": 1})
    for _ in range(3):
        await rig.modern().call("deploy")
    for link in (await page(rig)).all("waiting")[0].all("a"):
        assert (await page(rig, link.attributes["href"])).all("state")[0].text == "waiting"


async def test_url_required_is_drawn_as_an_error_and_a_second_request(rig):
    server = await asking_server(rig)

    @server.tool
    async def deploy(turn):
        if server.runs["deploy"] > 1:
            return text("done")
        wanted = {"mode": "url", "url": "https://example.com/in", "elicitationId": "1", "message": "Sign in"}
        raise RpcError(-32042, "Sign in", {"elicitations": [wanted]})

    client = rig.modern()
    asked = await client.call("deploy")
    retry = asyncio.create_task(
        client.retry(asked, {key: {"action": "accept"} for key in asked.result["inputRequests"]})
    )
    async with asyncio.timeout(30):
        while not retry.done():
            await rig.clock.advance(2)
            await asyncio.sleep(0.02)
    assert await ladder_ending_in(rig, "to-client result") == [
        *OPENING,
        "from-server error -32042 URL elicitation required",
        PARKED[1],
        "note Parked",
        f"from-client {RETRY}",
        "to-server tools/call sent again",
        *RESULT,
    ]


async def test_a_call_that_became_a_task_asks_through_the_task(rig, tmp_path):
    (tmp_path / "rules.yaml").write_text("version: 1\nrules:\n  - {match: {tool: deploy}, promote_after: 1h}\n")
    await asking_server(rig, settings={"rules": str(tmp_path / "rules.yaml")})
    client = rig.modern({"elicitation": {"form": {}}, "extensions": {f"{META}tasks": {}}})
    assert (await client.call("deploy")).result["resultType"] == "task"
    assert (await ladder(rig))[2:] == [
        "to-client task the call goes on in the gateway",
        "from-server elicitation/create form",
        "to-client task status: input_required elicitation/create",
        "note Waiting for the client",
    ]


@pytest.mark.parametrize("action", ["accept", "decline"])
async def test_a_confirmation_comes_before_the_server_hears_anything(rig, tmp_path, action):
    (tmp_path / "rules.yaml").write_text("rules:\n  - {id: careful, confirm: true}\n")
    await asking_server(rig, settings={"rules": str(tmp_path / "rules.yaml")})
    client = rig.modern()
    asked = await client.call("echo")
    await client.retry(asked, {"confirm": {"action": action, "content": {"confirm": True}}})
    assert await ladder(rig) == [
        "from-client tools/call echo",
        "note A rule asks for confirmation",
        PARKED[1],
        "note Parked",
        f"from-client tools/call retry with inputResponses: {action}",
        *(["to-server tools/call echo", *RESULT] if action == "accept" else ["to-client result isError"]),
    ]
    assert "careful" in await rules(rig) and "question-as-input-required" not in await rules(rig)
    assert ("confirmation was declined" in (await page(rig)).text) is (action == "decline")


async def test_what_the_gateway_answers_itself_has_no_arrow_to_the_server(rig, tmp_path):
    (tmp_path / "rules.yaml").write_text("version: 1\nrules:\n  - {id: no-echo, match: {tool: echo}, hide: true}\n")
    server = await asking_server(rig, MODERN, {"rules": str(tmp_path / "rules.yaml")})
    client = await rig.legacy()
    assert (await ladder(rig))[:2] == ["from-client initialize", "to-server server/discover"]
    await client.request("ping")
    assert await ladder(rig) == [
        "from-client ping",
        "note Served by the gateway, which holds the session",
        "to-client result",
    ]
    await client.call("echo")
    assert await ladder(rig) == [
        "from-client tools/call echo",
        "note Answered by the gateway",
        "to-client error -32602",
    ]
    assert "no-echo" in (await rules(rig))[0]
    assert not server.got("ping") + server.got("tools/call")


async def test_notifications_are_counted_and_reach_only_a_client_that_asked(rig):
    server = await asking_server(rig)

    @server.tool
    async def deploy(turn):
        for step in range(3):
            await turn.notify(
                "notifications/progress", {"progressToken": turn.params["_meta"]["progressToken"], "progress": step}
            )
            await turn.notify("notifications/message", {"level": "info", "data": "working"})
        return text("no", isError=True)

    reply = await rig.modern().call("deploy", meta={"progressToken": 7})
    assert len(reply.messages) == 4
    assert (await ladder(rig))[2:] == [
        "from-server notifications/progress 3 times",
        "to-client notifications/progress 3 times",
        "from-server notifications/message 3 times",
        "from-server result isError",
        "to-client result isError",
    ]


async def test_a_very_long_conversation_is_cut(rig):
    server = await asking_server(rig)

    @server.tool
    async def deploy(turn):
        for _ in range(55):
            await turn.ask("elicitation/create", form())
        return text("done")

    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "deploy"})
    while "method" in (message := await reply.next()):
        await client.answer(message, accept(answer="yes"))
    assert (await ladder(rig))[-3:] == ["note 10 more events are not shown", *RESULT]


async def test_a_legacy_client_cancels_while_it_is_asked(rig):
    server = await asking_server(rig)
    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "deploy"}, request_id=7)
    await reply.next()
    await client.notify("notifications/cancelled", {"requestId": 7})
    await until(lambda: server.got("notifications/cancelled") and server.answers())
    assert (await reply.end()).notified("notifications/cancelled")
    assert (await ladder_ending_in(rig, "to-client notifications/cancelled elicitation/create"))[4:-1] == [
        "from-client notifications/cancelled",
        "to-server response cancel, from the gateway",
        "to-server notifications/cancelled",
    ]


async def test_a_legacy_clients_error_never_reaches_a_modern_server_or_the_page(rig):
    server = await asking_server(rig, MODERN, {"console.payloads": True})
    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "deploy"})
    error = {"code": -1, "message": "my-own-reason"}
    await client.post({"jsonrpc": "2.0", "id": (await reply.next())["id"], "error": error})
    assert (await reply.end()).error and server.runs["deploy"] == 1
    assert (await ladder(rig))[4:] == ["from-client response error", "to-client error question_refused"]
    assert "my-own-reason" not in (await page(rig)).text
