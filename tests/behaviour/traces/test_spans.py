"""What a collector and the server see of a call."""

import asyncio

import pytest

from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import MODERN, RpcError, form, text

LEGACY = "2025-11-25"
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "1122334455667788"
CONTEXT = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=a", "baggage": "tenant=7;p=1,k=a%20b"}


@pytest.fixture
def traced(rig, collector):
    async def start(revision=LEGACY, **settings):
        server = await rig.server(revision)

        @server.tool
        async def echo(turn):
            return text("done")

        await rig.serve(server, {"tracing": {"endpoint": collector.url, **settings}})
        return server

    return start


def context_seen_by(server):
    """The trace context of the last call, in `_meta` and in headers."""
    request = server.got("tools/call")[-1]
    headers = {name.lower(): value for name, value in request.headers.items()}
    sources = request.message["params"].get("_meta", {}), headers
    return [{name: source[name] for name in CONTEXT if name in source} for source in sources]


@pytest.mark.parametrize("carrier", ["meta", "headers"])
@pytest.mark.parametrize("server_revision", [LEGACY, MODERN])
@pytest.mark.parametrize("client_revision", ["2025-06-18", MODERN])
async def test_context_reaches_meta_and_headers(rig, collector, traced, client_revision, server_revision, carrier):
    server = await traced(server_revision)
    client = rig.modern() if client_revision == MODERN else await rig.legacy(client_revision)
    assert (await client.call("echo", **{carrier: CONTEXT})).text == "done"

    inward, outward = await until(lambda: collector.pair("tools/call echo"))
    assert (inward.trace, inward.parent, outward.trace, outward.parent) == (TRACE, PARENT, TRACE, inward.id)
    assert context_seen_by(server) == 2 * [CONTEXT | {"traceparent": f"00-{TRACE}-{outward.id}-01"}]
    common = {
        "mcp.method.name": "tools/call",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "echo",
        "mcp_gateway.route": "default",
    }
    assert inward.attributes == common | {"mcp.protocol.version": client_revision}
    assert outward.attributes == common | {"mcp.protocol.version": server_revision}
    assert not inward.failed
    assert inward.resource["service.name"] == "mcp-era-gateway"
    assert set(collector.paths) == {"/v1/traces"}


async def test_meta_is_the_parent_and_headers_are_a_link(rig, collector, traced):
    server = await traced()
    other = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "proxy=1"}
    await rig.modern().call("echo", meta={"traceparent": CONTEXT["traceparent"], "own": 1}, headers=other)
    inward, _ = await until(lambda: collector.pair("tools/call echo"))
    assert (inward.parent, inward.links) == (PARENT, ["b" * 16])
    assert [list(context) for context in context_seen_by(server)] == 2 * [["traceparent"]]
    assert server.got("tools/call")[0].message["params"]["_meta"]["own"] == 1


@pytest.mark.slow
async def test_a_call_inherits_nothing_from_the_one_before(rig, traced):
    server = await traced()
    client = await rig.legacy()
    await client.call("echo", headers=CONTEXT)
    await client.call("echo")
    for context in context_seen_by(server):
        assert list(context) == ["traceparent"]
        assert TRACE not in context["traceparent"]


@pytest.mark.parametrize("bad", [7, None, ["a"], "a=1\r\nX-Other: 1", "é", "\ud800", "a=" + "b" * 9000], ids=range(7))
async def test_malformed_context_starts_a_trace_and_reaches_no_header(rig, collector, traced, bad):
    server = await traced()
    assert (await rig.modern().call("echo", meta=dict.fromkeys(CONTEXT, bad))).text == "done"
    inward, outward = await until(lambda: collector.pair("tools/call echo"))
    meta, headers = context_seen_by(server)
    assert inward.parent == ""
    assert list(headers) == ["traceparent"]
    assert outward.id in headers["traceparent"]
    assert meta == headers | {"baggage": bad}


async def test_one_span_covers_all_rounds_and_holds_no_content(rig, collector, traced):
    server = await traced()

    @server.tool
    async def deploy(turn):
        await turn.ask("elicitation/create", form("private-question"))
        raise RpcError(-32000, "private-error", {"detail": "private-data"})

    client = rig.modern(headers={"Authorization": "Bearer private-token"})
    asked = await client.call("deploy", {"target": "private-argument"}, meta={"baggage": "user=private-baggage"})
    assert (await client.retry(asked, {"answer": accept(answer="private-answer")})).error["code"] == -32000
    await client.request("resources/read", {"uri": "db://me:private-password@host/rows?key=private-key"})

    inward, _ = await until(lambda: collector.pair("tools/call deploy"))
    read, _ = await until(lambda: collector.pair("resources/read"))
    assert sum(span.name == "tools/call deploy" for span in collector.spans()) == 2
    assert inward.events == ["question.asked", "question.answered"]
    assert inward.failed
    assert inward.attributes["error.type"] == inward.attributes["rpc.response.status_code"] == "-32000"
    assert read.attributes["mcp.resource.uri"] == "db://host/rows"
    exported = b"".join(collector.bodies)
    assert b"private" not in exported
    assert asked.result["requestState"].encode() not in exported


@pytest.mark.slow
async def test_failures_are_named(rig, collector, traced):
    server = await traced()

    @server.tool
    async def refuses(turn):
        return text("no", isError=True)

    @server.tool
    async def drops(turn):
        turn.drop()

    @server.tool
    async def hangs(turn):
        await turn.notify("notifications/progress", {**turn.params["_meta"], "progress": 1})
        await asyncio.Event().wait()

    client = rig.modern()
    await client.call("refuses")
    reason = (await client.call("drops")).error["data"]["reason"]
    (await client.open("tools/call", {"name": "hangs"}, meta={"progressToken": 1})).hang_up()
    for tool, kind in {"refuses": "tool_error", "drops": reason, "hangs": "cancelled"}.items():
        for span in await until(lambda tool=tool: collector.pair(f"tools/call {tool}")):
            assert (span.failed, span.attributes["error.type"]) == (True, kind)


async def test_odd_names_are_bounded_and_spoil_no_batch(rig, collector, traced):
    await traced()
    client = await rig.legacy()
    await client.call("\ud800" + "x" * 500)
    await client.request("vendor/private")
    assert await until(lambda: collector.pair("tools/call ?" + "x" * 199))
    other, _ = await until(lambda: collector.pair("_OTHER"))
    assert other.attributes["mcp.method.name"] == "vendor/private"


async def test_sampling_follows_the_client(rig, collector, traced):
    server = await traced(sample_ratio=0)
    await rig.modern().call("echo")
    assert int(context_seen_by(server)[0]["traceparent"][-2:], 16) & 1 == 0
    await rig.modern().call("echo", meta=CONTEXT)
    await until(lambda: collector.pair("tools/call echo"))
    assert {span.trace for span in collector.spans()} == {TRACE}
