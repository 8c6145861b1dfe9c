"""Stateful published servers and the official clients, with default settings wherever the client allows."""

import asyncio
import json
import re
from collections import Counter

import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client

from tests.support.clients import call, run_client
from tests.support.gateways import gateway_command
from tests.support.scripted_clients import accept

pytestmark = pytest.mark.slow

PAGE, BLANK = "the page", "about:blank"
OPEN_TO_ANYONE = ["--public-url", "https://mcp.example", "--allow-unauthenticated"]
KEY = {"Authorization": "Bearer one-key"}


def shown(text):
    return PAGE if "Three apples" in text else re.search(r"Page URL: (\S+)", text)[1]


async def snapshot(client):
    return shown((await client.call_tool("browser_snapshot", {})).content[0].text)


async def browse(connect, page):
    """Two snapshots at once and one more, one after a call that timed out, and one on a second connection."""
    async with connect() as client:
        await client.call_tool("browser_navigate", {"url": page})
        seen = [*await asyncio.gather(snapshot(client), snapshot(client)), await snapshot(client)]
        with pytest.raises(mcp.MCPError, match=r"(?i)timed out"):
            await client.call_tool("browser_wait_for", {"time": 2}, read_timeout_seconds=0.3)
        seen.append(await snapshot(client))
        async with connect() as second:
            seen.append(await snapshot(second))
        return [*seen, await snapshot(client)]


EXPECTED = [PAGE, PAGE, PAGE, PAGE, BLANK, PAGE]


async def test_the_browser_directly(playwright, page):
    parameters = mcp.StdioServerParameters(command=playwright[0], args=playwright[1:])
    assert await browse(lambda: mcp.Client(parameters), page) == EXPECTED


@pytest.mark.parametrize("flags", [[], OPEN_TO_ANYONE], ids=["one key", "no credentials"])
async def test_the_browser_through_the_gateway_from_the_python_client(start_gateway, playwright, page, flags):
    gateway = start_gateway(*flags, "--", *playwright)

    def connect():
        if flags:
            return mcp.Client(gateway.url)
        return mcp.Client(streamable_http_client(gateway.url, http_client=httpx2.AsyncClient(headers=KEY, timeout=60)))

    assert await browse(connect, page) == EXPECTED
    assert gateway.metric("mcp_gateway_calls_total", client_era="legacy") == 0


@pytest.mark.parametrize("flags", [[], OPEN_TO_ANYONE], ids=["one key", "no credentials"])
async def test_the_browser_with_handles_from_the_typescript_client(start_gateway, playwright, page, flags):
    gateway = start_gateway(*flags, "--session-state", "handles", "--", *playwright)

    def connection(*steps):
        return asyncio.to_thread(run_client, "ts2", gateway.url, *steps, capabilities=(), headers={} if flags else KEY)

    opened = await connection(call("open_session"), call("open_session"))
    first, second = (result["structuredContent"] for result in opened.results)
    await connection(call("browser_navigate", url=page, **first))
    seen = await connection(call("browser_snapshot", **second), call("browser_snapshot", **first))
    assert list(map(shown, seen.texts)) == [BLANK, PAGE]


async def test_parallel_calls_of_a_client_without_forms_overlap_on_one_process(rig, start_peer):
    server = start_peer("legacy", "stdio")
    await rig.serve(server.command)
    client = rig.modern({})
    replies = await asyncio.gather(*(client.call("sleep", {"label": str(n), "seconds": 2}) for n in range(5)))
    assert [reply.text for reply in replies] == [f"{n}: slept" for n in range(5)]
    stages = [json.loads(line)["stage"] for line in server.run_log.read_text().splitlines()]
    assert stages == ["started"] * 5 + ["finished"] * 5
    assert rig.metric("mcp_gateway_upstream_sessions") == 1


async def test_thirty_two_round_elicitations_on_one_process_each_get_their_own_questions(start_gateway, start_peer):
    server = start_peer("legacy", "stdio")
    gateway = start_gateway(*server.target)
    labels, asked = [f"call-{number}" for number in range(30)], Counter()

    async def approve(client, label):
        answers, state = None, None
        for field in ("first", "second", None):
            result = await client.session.call_tool(
                "two_rounds", {"label": label}, input_responses=answers, request_state=state, allow_input_required=True
            )
            if field is not None:
                asked[label] += label in result.input_requests[field].params.message.split()
                answers, state = {field: accept(**{field: f"{field} of {label}"})}, result.request_state
        return result.content[0].text

    async def never_called(context, params):
        raise AssertionError(params)

    async with mcp.Client(gateway.url, elicitation_callback=never_called) as client:
        # The gateway learns which tool asks, and makes only that one take turns.
        await approve(client, "first")
        del asked["first"]
        quiet = [client.call_tool("sleep", {"label": f"quiet-{n}", "seconds": 0.05}) for n in range(10)]
        mixed = [approve(client, label) for label in labels]
        for place, other in enumerate(quiet):
            mixed.insert(place * 4, other)
        results = await asyncio.gather(*mixed)
    assert [text for text in results if isinstance(text, str)] == [f"{n}: first of {n}, second of {n}" for n in labels]
    assert asked == dict.fromkeys(labels, 2)
    assert set(server.runs().values()) == {1}
    assert gateway.metric("mcp_gateway_upstream_sessions") == 1


@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_prefer_legacy_makes_the_python_client_choose_the_handshake(start_gateway, start_peer, transport):
    target, env = start_peer("legacy").target, {"MCP_GATEWAY_SESSIONS__PREFER_LEGACY": "true"}
    if transport == "http":
        address = start_gateway(*target, env=env).url
    else:
        program, *args = gateway_command("stdio", *target)
        address = mcp.StdioServerParameters(command=program, args=args, env=env)
    async with mcp.Client(address) as client:
        counts = [(await client.call_tool("count", {})).content[0].text for _ in range(2)]
        assert (client.protocol_version, counts) == ("2025-11-25", ["1", "2"])


@pytest.mark.parametrize(("setting", "revision", "count"), [("false", "2026-07-28", "2"), ("true", "2025-11-25", "1")])
def test_prefer_legacy_gives_each_typescript_connection_a_session(start_gateway, start_peer, setting, revision, count):
    gateway = start_gateway(*start_peer("legacy").target, env={"MCP_GATEWAY_SESSIONS__PREFER_LEGACY": setting})
    seen = [run_client("ts2", gateway.url, call("count"), negotiates=True) for _ in range(2)]
    assert [(each.revision, *each.texts) for each in seen] == [(revision, "1"), (revision, count)]
