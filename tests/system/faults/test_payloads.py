"""Framing, Unicode, size and big numbers, from the client to the server and back."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.scripted_server import text
from tests.support.texts import AWKWARD
from tests.system.faults.pairs import HTTP_UPSTREAMS, across, forever, reason
from tests.system.faults.servers import frame_for

BIG_INTEGERS = [2**53 + 1, 2**80 + 1, -(2**63) - 1]


def response(turn, result):
    message = {"jsonrpc": "2.0", "id": turn.id, "result": {"resultType": "complete", **result}}
    return json.dumps(message, ensure_ascii=False).encode()


async def trickle(turn, data):
    for index in range(len(data)):
        await turn.write(data[index : index + 1])
        for _ in range(4):  # lets the gateway read each byte by itself
            await asyncio.sleep(0)
    await forever()


FRAMINGS = {
    "priming event": lambda data: b"id: 0\ndata:\n\ndata: %b\n\n" % data,
    "CRLF": lambda data: b"event: message\r\ndata: %b\r\n\r\n" % data,
    "CR": lambda data: b"event: message\rdata: %b\r\r" % data,
    "two data lines": lambda data: b"data: %b\r\n\r\n" % data.replace(b", ", b",\r\ndata: ", 1),
    "byte-order mark": lambda data: b"\xef\xbb\xbfdata:%b\n\n" % data,
    "comments and pings": lambda data: b"\n: hi\n\nevent: ping\ndata: {}\n\ndata: ping\n\ndata: %b\n\n" % data,
}


@across(HTTP_UPSTREAMS)
async def test_every_framing_is_read_a_byte_at_a_time(pair):
    @pair.server.tool
    async def framed(turn):
        await trickle(turn, FRAMINGS[turn.arguments["framing"]](response(turn, text("read"))))

    client = await pair.start()
    for framing in FRAMINGS:
        assert (await client.call("framed", {"framing": framing})).text == "read", framing


@across(HTTP_UPSTREAMS)
@pytest.mark.parametrize("label", ["text/event-stream", "text/plain", "application/json; charset=utf-8"])
@pytest.mark.parametrize("lead", [b"", b"\r\n ", b"\xef\xbb\xbf"])
async def test_plain_json_is_read_under_any_label(pair, label, lead):
    @pair.server.tool
    async def mislabelled(turn):
        return web.Response(body=lead + response(turn, text("read")), headers={"Content-Type": label})

    assert (await (await pair.start()).call("mislabelled")).text == "read"


@across()
async def test_awkward_characters_cross_unchanged(pair):
    @pair.server.tool
    async def raw(turn):
        await trickle(turn, frame_for(turn, response(turn, text(AWKWARD))))

    client = await pair.start()
    assert (await client.call("raw")).text == AWKWARD
    for value in (AWKWARD, "\ud83d", "a\ude00\ud83d"):
        assert (await client.call("echo", {"say": value, value: 1})).result["structuredContent"] == {
            "say": value,
            value: 1,
        }
        assert (await (await pair.ask(client, note=value))(value)).text == value


@across()
async def test_big_integers_are_exact(pair):
    client = await pair.start()
    for number in BIG_INTEGERS:
        for padding in ("", "x" * 40_000):  # a large result takes another path
            reply = await client.call("echo", {"n": number, "padding": padding}, request_id=number)
            assert (reply.result["structuredContent"]["n"], reply.messages[-1]["id"]) == (number, number)
        assert (await (await pair.ask(client, n=number))("yes")).text == "yes"


@across(["legacy-http", "legacy-sse", "legacy-stdio"])
async def test_a_question_with_a_big_id_gets_its_answer(pair):
    client = await pair.start()
    await client.call("echo")
    for session in pair.server.sessions.values():
        session.ids = iter(BIG_INTEGERS)
    for _ in BIG_INTEGERS:
        assert (await (await pair.ask(client))("yes")).text == "yes"
    assert [item.message["id"] for item in pair.server.answers()] == BIG_INTEGERS


def add_large_tool(server):
    @server.tool
    async def large(turn):
        if turn.arguments.get("streamed"):
            await turn.notify("notifications/message", {"level": "debug", "data": "starting"})
        return text("y" * turn.arguments["size"], received=len(turn.arguments.get("padding", "")))


@across()
async def test_six_megabytes_cross_both_ways(pair):
    add_large_tool(pair.server)
    client, size = await pair.start(), 6_000_000
    for streamed in (False, True):
        reply = await client.call("large", {"size": size, "padding": "x" * size, "streamed": streamed})
        assert (len(reply.text), reply.result["received"]) == (size, size)


@across()
async def test_a_message_past_the_limit_is_refused_with_the_limit(pair):
    add_large_tool(pair.server)
    client = await pair.start({"limits.max_message_bytes": 100_000, "sessions.state": "none"})
    refused = await client.call("large", {"size": 1, "padding": "x" * 100_001})
    assert (refused.status, "100000" in refused.error["message"], pair.server.runs["large"]) == (413, True, 0)
    for streamed in (False, True):
        dropped = await client.call("large", {"size": 100_001, "streamed": streamed})
        assert (reason(dropped), "100000" in dropped.error["message"]) == ("message_too_large", True)
    assert (await client.call("large", {"size": 1})).text == "y"
    assert pair.server.runs["large"] == 3


@across(["legacy-http"])
async def test_a_question_past_the_limit_on_the_get_stream_ends_its_call(pair):
    @pair.server.tool
    async def ask_much(turn):
        await turn.ask("elicitation/create", {"message": "x" * 100_001}, on_get=True)

    client = await pair.start({"limits.max_message_bytes": 100_000})
    assert reason(await asyncio.wait_for(client.call("ask_much"), 15)) == "message_too_large"
