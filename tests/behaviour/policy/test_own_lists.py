"""The lists that the gateway reads for itself."""

import asyncio

import pytest
from structlog.testing import capture_logs

from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import pages
from tests.behaviour.cutover.helpers import Deployment, named_server
from tests.support.scripted_clients import until
from tests.support.scripted_server import MODERN

CONFIRM = {"match": {"destructiveHint": True}, "confirm": True}
CACHING = {"ttlMs": 0, "cacheScope": "private"}
LOOK = {"name": "look", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}


async def test_a_rule_sees_the_hints_on_the_page_after_an_empty_cursor(rig, tmp_path):
    server = await named_server(rig, "one", MODERN)

    async def list_tools(turn):
        return CACHING | ({"tools": [LOOK]} if turn.params.get("cursor") == "" else {"tools": [], "nextCursor": ""})

    server.methods["tools/list"] = list_tools
    (await Deployment(rig, tmp_path, upstream=server).start()).set_rules(CONFIRM)
    assert (await rig.modern().call("look")).text == "one"


async def test_a_header_is_mirrored_for_a_tool_on_the_page_after_an_empty_cursor(rig):
    server = await named_server(rig, "one", MODERN)
    schema = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}

    async def list_tools(turn):
        is_second = turn.params.get("cursor") == ""
        return CACHING | ({"tools": [LOOK | {"inputSchema": schema}]} if is_second else {"tools": [], "nextCursor": ""})

    server.methods["tools/list"] = list_tools
    await rig.serve(server)
    await (await rig.legacy()).call("look", {"region": "eu"})
    assert server.got("tools/call")[-1].headers["Mcp-Param-Region"] == "eu"


@pytest.mark.parametrize(
    ("by_cursor", "expected"),
    [
        ({None: ("a", ""), "": ("b", "c"), "c": ("c", None)}, ["a", "b", "c"]),
        ({None: ("a", "b"), "b": ("b", ""), "": ("a", "b")}, ["a", "b"]),
        ({None: ("a", "")}, ["a"]),
        ({None: ("a", "b"), "b": ("b", "b")}, ["a", "b"]),
        ({None: ("a", "b")}, ["a", "Invalid cursor"]),
        ({None: ("a", 7)}, ["a"]),
        (
            {None: ("a", "b"), "b": ("b", "c"), "c": ("c", "d"), "d": ("d", None)},
            ["a", "b", "c", "The list has more than 3 pages."],
        ),
    ],
    ids=["empty", "empty starts again", "empty is refused", "circle", "error", "not a string", "too long"],
)
async def test_each_page_is_read_once(by_cursor, expected):
    async def request(params):
        if params.get("cursor") not in by_cursor:
            return Outcome.error(-32602, "Invalid cursor")
        tool, cursor = by_cursor[params.get("cursor")]
        return Outcome({"tools": [tool], "nextCursor": cursor})

    read = [page.failure_text if page.is_error else page.body["tools"][0] async for page in pages(request, 3)]
    assert read == expected


@pytest.mark.parametrize("first_hangs_up", [False, True])
async def test_parallel_calls_under_a_hint_rule_share_one_list(rig, tmp_path, first_hangs_up):
    server, may_list = await named_server(rig, "one", MODERN), asyncio.Event()

    async def list_tools(turn):
        await may_list.wait()
        return CACHING | {"tools": [LOOK]}

    server.methods["tools/list"] = list_tools
    (await Deployment(rig, tmp_path, upstream=server).start()).set_rules(CONFIRM)
    client, observer = rig.modern(), rig.gateway.routes["default"].observer
    calls = [asyncio.create_task(client.call("look"))]
    await until(lambda: server.got("tools/list"))
    calls += [asyncio.create_task(client.call("look")) for _ in range(49)]
    await until(lambda: observer.in_flight == 50)
    if first_hangs_up:
        calls.pop(0).cancel()
        await until(lambda: observer.in_flight == 49)
    may_list.set()
    assert {reply.text for reply in await asyncio.gather(*calls)} == {"one"}
    assert len(server.got("tools/list")) == (2 if first_hangs_up else 1)


async def test_a_guard_is_not_said_to_match_nothing_before_the_page_after_an_empty_cursor(rig, tmp_path):
    server = await rig.server()

    async def list_tools(turn):
        name, more = ("drop", {}) if "cursor" in turn.params else ("look", {"nextCursor": ""})
        return {"tools": [{"name": name, "inputSchema": {"type": "object"}}], **more}

    server.methods["tools/list"] = list_tools
    await rig.serve(server, {"hidden_tools": ["drop", "typo"]})
    with capture_logs() as logs:
        for params in ({}, {"cursor": ""}):
            await rig.modern().request("tools/list", params)
    assert [line["pattern"] for line in logs if line["event"] == "guard_matches_nothing"] == ["typo"]
