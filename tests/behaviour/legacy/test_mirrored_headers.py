"""The headers that a modern server needs and a legacy client does not send."""

import pytest
from structlog.testing import capture_logs

from tests.behaviour.bridging.helpers import TOOLS_CHANGED, served
from tests.support.scripted_clients import accept
from tests.support.scripted_server import MODERN, RpcError, text


def mirroring(header):
    return {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": header}}}


def mirrored(server):
    """The `Mcp-Param-*` headers of each call."""
    return [
        {name.lower(): value for name, value in item.headers.items() if name.lower().startswith("mcp-param-")}
        for item in server.got("tools/call")
    ]


@pytest.mark.parametrize(
    ("value", "header"),
    [
        ("eu", "eu"),
        (42, "42"),
        (False, "false"),
        ("é", "=?base64?w6k=?="),
        (" a", "=?base64?IGE=?="),
        ("a\r\nb", "=?base64?YQ0KYg==?="),
        (None, None),
    ],
)
async def test_an_argument_is_mirrored_though_the_client_never_listed_the_tools(rig, value, header):
    server = await served(rig, MODERN)
    server.schemas["where"] = mirroring("Region")
    await (await rig.legacy()).call("where", {"region": value, "other": "x"})
    assert mirrored(server) == [{"mcp-param-region": header} if header else {}]


async def test_the_method_and_the_name_are_mirrored(rig):
    server = await served(rig, MODERN)
    await (await rig.legacy()).request("resources/read", {"uri": "file:///é"})
    headers = server.got("resources/read")[0].headers
    assert (headers["Mcp-Method"], headers["Mcp-Name"]) == ("resources/read", "=?base64?ZmlsZTovLy/DqQ==?=")


async def test_the_schema_is_found_on_a_later_page_and_serves_every_round(rig):
    server = await served(rig, MODERN)

    async def page(turn):
        if "cursor" not in turn.params:
            return {"tools": [], "nextCursor": "2"}
        return {"tools": [{"name": "deploy", "inputSchema": mirroring("Region")}]}

    server.methods["tools/list"] = page
    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "deploy", "arguments": {"region": "eu"}})
    await client.answer(await reply.next(), accept(answer="yes"))
    await reply.end()
    assert mirrored(server) == [{"mcp-param-region": "eu"}] * 2


async def test_the_schema_is_kept_until_the_list_changes(rig):
    server = await served(rig, MODERN)
    server.schemas["where"] = mirroring("Old")
    client = await rig.legacy()
    stream = await client.stream()
    await client.call("where", {"region": "eu"})
    server.schemas["where"] = mirroring("New")
    await client.call("where", {"region": "eu"})
    await server.publish(TOOLS_CHANGED)
    await stream.next()
    await client.call("where", {"region": "eu"})
    assert [list(headers) for headers in mirrored(server)] == [["mcp-param-old"], ["mcp-param-old"], ["mcp-param-new"]]


@pytest.mark.parametrize("new_header", ["Region", "Useless"])
async def test_a_header_mismatch_refreshes_the_schema_and_is_tried_once_more(rig, new_header):
    server = await served(rig, MODERN)

    @server.tool
    async def strict(turn):
        if "Mcp-Param-Region" not in turn.request.headers:
            raise RpcError(-32020, "Header mismatch")
        return text("ran")

    client = await rig.legacy()
    await client.request("tools/list")
    server.schemas["strict"] = mirroring(new_header)
    reply = await client.call("strict", {"region": "eu"})
    assert mirrored(server) == [{}, {f"mcp-param-{new_header.lower()}": "eu"}]
    assert (reply.status, "result" in reply.messages[-1]) == (200, new_header == "Region")


@pytest.mark.parametrize("revision", [MODERN, "2025-11-25"])
async def test_a_tool_with_an_illegal_mark_is_left_out_only_where_the_gateway_makes_the_headers(rig, revision):
    server = await served(rig, revision)
    server.tools = dict.fromkeys(["good", "bad"])
    server.schemas = {"good": mirroring("Region"), "bad": mirroring("My Region")}

    async def listed(client):
        return [tool["name"] for tool in (await client.request("tools/list")).result["tools"]]

    with capture_logs() as lines:
        assert await listed(rig.modern()) == ["good", "bad"]
        assert await listed(await rig.legacy()) == (["good"] if revision == MODERN else ["good", "bad"])
    logged = [(line["name"], line["error"]) for line in lines if line["event"] == "tool_left_out"]
    assert logged == ([("bad", "Its x-mcp-header 'My Region' is not a header name.")] if revision == MODERN else [])
