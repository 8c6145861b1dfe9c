"""A value of the wrong type, in any member that the gateway reads, is never an internal error."""

import copy

import pytest

from tests.behaviour.bridging.helpers import (
    BOTH_ERAS,
    ELICIT,
    LOG,
    PROGRESS,
    SAMPLE,
    UPDATED,
    input_required,
    served,
    token_of,
)
from tests.support.scripted_clients import EVERYTHING, META
from tests.support.scripted_server import MODERN, form, text

ODD = [None, 1, "x", [[]], {"x": {}}]
REQUESTS = {
    "tools/call": {"name": "where", "arguments": {}, "task": {}, "inputResponses": {}, "_meta": {"progressToken": 1}},
    "tools/list": {"cursor": "a"},
    "resources/read": {"uri": "file:///a", "requestState": "a"},
    "resources/subscribe": {"uri": "file:///a"},
    "resources/unsubscribe": {"uri": "file:///a"},
    "logging/setLevel": {"level": "info"},
    "completion/complete": {"ref": {"type": "ref/prompt"}, "argument": {}, "context": {}},
}


def variants(value):
    """The value with each of its parts, in turn, replaced by each odd one."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for part in [*ODD, *variants(value[key])]:
            changed = copy.copy(value)
            changed[key] = part
            yield changed


def assert_no_internal_error(reply, sent):
    assert reply.messages[-1].get("error", {}).get("data", {}).get("reason") != "internal_error", sent


@pytest.mark.parametrize("revision", BOTH_ERAS)
async def test_from_a_legacy_client(rig, revision):
    await served(rig, revision)
    client = await rig.legacy("2025-06-18")
    hello = {"protocolVersion": "2025-06-18", "capabilities": EVERYTHING | {"roots": {}}, "clientInfo": {"name": "a"}}
    for method, params in (REQUESTS | {"initialize": hello}).items():
        for odd in variants(params):
            assert_no_internal_error(await client.request(method, odd), (method, odd))


@pytest.mark.parametrize("revision", BOTH_ERAS)
async def test_from_a_modern_client(rig, revision):
    await served(rig, revision)
    client = rig.modern()
    for method, params in REQUESTS.items():
        for odd in variants({name: value for name, value in params.items() if name != "_meta"}):
            name = odd.get("name", odd.get("uri"))
            reply = await client.request(method, odd, headers={"Mcp-Name": name if isinstance(name, str) else None})
            assert_no_internal_error(reply, (method, odd))
    capabilities = EVERYTHING | {"sampling": {"tools": {}}, "roots": {}, "extensions": {}}
    for odd in variants({f"{META}clientCapabilities": capabilities, f"{META}clientInfo": {"name": "a"}}):
        assert_no_internal_error(await client.call("deploy", meta=odd), odd)


@pytest.mark.parametrize("revision", BOTH_ERAS)
async def test_from_a_server(rig, revision):
    server = await served(rig, revision)
    client = await rig.legacy("2025-06-18") if revision == MODERN else rig.modern()
    script = {
        "notes": {LOG: {"level": "info"}, PROGRESS: {"progress": 1}, UPDATED: {"uri": "a"}},
        "result": text("a", structuredContent={}, isError=False, resultType="complete", _meta={}),
    }

    @server.tool
    async def echo(turn):
        for method, params in turn.arguments["notes"].items():
            await turn.notify(method, {"progressToken": token_of(turn), **params} if type(params) is dict else params)
        return turn.arguments["result"]

    for part, value in script.items():
        for odd in variants(value):
            meta = {"progressToken": 1} | ({} if revision == MODERN else {f"{META}logLevel": "info"})
            assert_no_internal_error(await client.call("echo", script | {part: odd}, meta=meta), odd)


@pytest.mark.parametrize("revision", BOTH_ERAS)
@pytest.mark.parametrize(
    ("method", "params"),
    [(ELICIT, form() | {"mode": "form"}), ("sampling/createMessage", SAMPLE)],
    ids=["form", "sample"],
)
async def test_in_a_question(rig, revision, method, params):
    server = await served(rig, revision, {"timeouts.question_window": 0})
    client = await rig.legacy("2025-06-18") if revision == MODERN else rig.modern()
    answer = {"action": "accept", "content": {"answer": "yes"}}

    @server.tool
    async def ask(turn):
        if revision != MODERN:
            await turn.ask(method, turn.arguments)
        elif "inputResponses" not in turn.params:
            return input_required(q=(method, turn.arguments))
        return text("done")

    for odd in variants(params):
        reply = await client.open("tools/call", {"name": "ask", "arguments": odd})
        while message := await reply.next():
            if message.get("method") == method:
                await client.answer(message, answer)
        if requests := reply.messages[-1].get("result", {}).get("inputRequests"):
            reply = await client.retry(reply, dict.fromkeys(requests, answer))
        assert_no_internal_error(reply, odd)
