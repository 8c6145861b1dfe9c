"""The size and depth of one message."""

import gzip
import json
import subprocess
import tracemalloc
import zlib

import pytest
from aiohttp import web

from tests.behaviour.auth.parts import CHILD, open_old_stream, tool_server
from tests.support.gateways import gateway_command
from tests.support.scripted_clients import Reply
from tests.support.scripted_server import MODERN

pytestmark = pytest.mark.slow

SMALL = {"limits.max_message_bytes": 10_000}
PACKERS = pytest.mark.parametrize(("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])


def ping(size):
    return b'{"jsonrpc":"2.0","id":1,"method":"ping"}'.ljust(size)


def nested(levels, before='"id":7,', after=""):
    """The message itself and its params are two of the levels."""
    inner = "[" * (levels - 2) + "]" * (levels - 2)
    return f'{{"jsonrpc":"2.0",{before}"method":"ping","params":{{"id":9,"a":{inner}}}{after}}}'.encode()


@pytest.mark.parametrize("chunked", [False, True])
async def test_the_size_limit_is_exact(rig, chunked):
    gateway = await rig.serve(await rig.server(), SMALL)
    for size, status in ((10_000, 200), (10_001, 413)):
        options = {"data": ping(size), "chunked": chunked or None, "headers": {"Content-Type": "application/json"}}
        reply = await Reply(await rig.http.post(gateway.url_of("default"), **options)).end()
        assert reply.status == status
    assert "max_message_bytes" in reply.error["message"].replace("-", "_")


@PACKERS
async def test_size_counts_after_decompression(rig, encoding, pack):
    await rig.serve(await rig.server(), SMALL)
    client = rig.modern(headers={"Content-Encoding": encoding})
    assert [(await client.post(pack(ping(size)))).status for size in (10_000, 10_001)] == [200, 413]
    assert (await client.post(b"this is not compressed")).status == 400


@PACKERS
async def test_a_small_body_that_unpacks_to_a_huge_one_is_never_held(rig, encoding, pack):
    await rig.serve(await rig.server(), {"limits.max_message_bytes": "1MiB"})
    body = pack(ping(64 * 2**20))
    tracemalloc.start()
    try:
        reply = await (await rig.modern().post(body, {"Content-Encoding": encoding})).end()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert reply.status == 413
    assert peak < 16 * 2**20


async def test_a_servers_reply_counts_after_decompression(rig):
    await rig.serve(server := await tool_server(rig, MODERN), SMALL)

    @server.tool
    async def huge(turn):
        body = json.dumps({"jsonrpc": "2.0", "id": turn.id, "result": {"a": "x" * 10**6}}).encode()
        headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
        return web.Response(body=gzip.compress(body), headers=headers)

    assert (await rig.modern().call("huge")).error["data"]["reason"] == "message_too_large"
    assert (await rig.modern().call("hello")).text == "hello"


@pytest.mark.parametrize("levels", [201, 200_000])
@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [('"id":7,', "", 7), ("", ' , "id" : "a\\"}b", "x": null ', 'a"}b'), ("", "", None)],
    ids=["id first", "id last", "notification"],
)
async def test_too_deep_a_message_is_refused_under_its_id(rig, levels, before, after, expected):
    await rig.serve(await rig.server())
    assert (await rig.modern().post(nested(200))).status == 200
    reply = await (await rig.modern().post(nested(levels, before, after))).end()
    assert (reply.status, reply.messages[0].get("id")) == (400, expected)
    assert "limits.max_nesting" in reply.error["message"]


async def test_the_id_of_a_deep_answer_is_not_taken_for_a_requests(rig):
    await rig.serve(await rig.server())
    reply = await (await rig.modern().post(b'{"jsonrpc":"2.0","id":1,"result":%s}' % nested(300))).end()
    assert reply.error["data"]["reason"] == "too_deep"
    assert "id" not in reply.messages[0]


async def test_an_old_sse_client_gets_the_refusal_in_its_stream(rig):
    await rig.serve(await rig.server())
    stream, url = await open_old_stream(rig)
    assert (await rig.modern(url=url).post(nested(300))).status == 400
    assert (await Reply(stream).next())["id"] == 7
    stream.close()


def test_a_stdio_client_gets_the_refusal_and_goes_on():
    lines = nested(200_000) + b"\n" + ping(0) + b"\n"
    done = subprocess.run(gateway_command("stdio", "--", *CHILD), input=lines, capture_output=True, timeout=120)
    refusal, pong = map(json.loads, done.stdout.splitlines())
    assert (refusal["id"], refusal["error"]["data"]["reason"], pong["result"]) == (7, "too_deep", {})
