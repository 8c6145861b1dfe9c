"""How the HTTP client reads what servers send."""

import gzip
import random
import zlib

import pytest

from gateway.core.exchange.faults import Fault, UnknownOutcome
from gateway.proxy.upstream.transports import http_client
from gateway.proxy.upstream.transports.http_response import HttpError, StreamCut
from tests.support.scripted_clients import until
from tests.system.transports.raw import CHUNKED, CLOSE, OK, fetch, post, sized, turns

BODY = b"hello world"
PIECE_BYTES = 512 * 1024
GZIP = b"Content-Encoding: gzip"
CHUNKS = b'5;a=b;c="d"\r\nhello\r\n006\r\n world\r\n0\r\n'
KEPT_OPEN = [
    sized(BODY),
    sized(BODY, b"Empty:", b"Upgrade: h2", b"Connection: Upgrade", b"Keep-Alive: timeout=15", b"X: \xff"),
    sized(BODY, start=b"HTTP/1.1 200\r\n"),
    sized(BODY, b"Connection: keep-alive", start=b"HTTP/1.0 200 OK\r\n"),
    b"HTTP/1.1 200 OK\nContent-Length: 11\n\n" + BODY,
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\n" + GZIP + b"\r\n\r\n" + sized(BODY),
    CHUNKED + CHUNKS + b"\r\n",
    CHUNKED + CHUNKS + b"Digest: x\r\nEmpty:\r\n\r\n",
    CHUNKED + b"B  \r\n" + BODY + b"\r\n0\r\n\r\n",
    sized(gzip.compress(BODY), GZIP),
    sized(gzip.compress(b"hello") + gzip.compress(b"") + gzip.compress(b" world"), b"Content-Encoding: GZip"),
    sized(zlib.compress(BODY), b"Content-Encoding: deflate"),
    sized(zlib.compress(BODY, wbits=-15), b"Content-Encoding: deflate"),
    sized(BODY, b"Content-Encoding: utf-8"),
]
NOT_KEPT_OPEN = [
    [OK + b"\r\n" + BODY, CLOSE],
    [b"HTTP/1.0 200 OK\r\n\r\n" + BODY, CLOSE],
    [OK + b"Transfer-Encoding: identity\r\n\r\n" + BODY, CLOSE],
    [sized(BODY, start=b"HTTP/1.0 200 OK\r\n")],
    [sized(BODY, b"Connection: close")],
    [sized(BODY, b"Keep-Alive: timeout=1, max=100")],
]
over_both = pytest.mark.parametrize("tls", [False, True], ids=["tcp", "tls"])


def splits(data):
    yield [data[at : at + 1] for at in range(len(data))]
    for at in range(1, len(data)):
        yield [data[:at], data[at:]]


def test_every_split_of_a_reply_reads_the_same(on_loop):
    @on_loop
    async def _(bench):
        server, client = await bench.pair()
        for reply in KEPT_OPEN:
            for parts in splits(reply):
                server.replies.append(parts)
                assert await fetch(client) == BODY, parts
        assert server.accepted < len(KEPT_OPEN)


@over_both
def test_a_connection_that_will_close_is_not_used_again(on_loop, tls):
    @on_loop
    async def _(bench):
        server, client = await bench.pair(*NOT_KEPT_OPEN, tls=tls)
        for number, reply in enumerate(NOT_KEPT_OPEN, 1):
            assert (await fetch(client), server.accepted) == (BODY, number), reply
        assert (await fetch(client), server.accepted) == (b"next", len(NOT_KEPT_OPEN) + 1)
        await until(lambda: len(server.open) == 1)


def test_replies_without_a_body(on_loop):
    @on_loop
    async def _(bench):
        replies = [b"HTTP/1.1 204 No Content\r\n\r\n"], [sized(b"", GZIP)], [sized(b"")]
        _, client = await bench.pair(*replies)
        assert [await fetch(client) for _ in range(4)] == [b"", b"", b"", b"next"]


def test_a_reply_that_is_cut_anywhere_has_an_unknown_outcome(on_loop):
    @on_loop
    async def _(bench):
        server, client = await bench.pair()
        cuts = [reply[:at] for reply in (sized(BODY), CHUNKED + CHUNKS + b"\r\n") for at in range(len(reply))]
        server.replies += [[cut, CLOSE] for cut in cuts]
        for _ in cuts:
            with pytest.raises(UnknownOutcome):
                await fetch(client)
        assert len(server.heads) == len(cuts)


def test_what_follows_a_reply_never_reaches_the_next_request(on_loop):
    @on_loop
    async def _(bench):
        server, client = await bench.pair()
        extra = sized(b"stale", start=b"HTTP/1.1 201 Created\r\nMcp-Session-Id: other\r\n")
        for at in range(1, len(extra) + 1):
            server.replies.append([sized(BODY) + extra[:at]])
            assert await fetch(client) == BODY
            response = await post(client)
            seen = response.status, response.headers.get("mcp-session-id"), await client.read(response)
            assert seen == (200, None, b"next"), extra[:at]
            response.release()


def test_trailers_are_not_headers(on_loop):
    @on_loop
    async def _(bench):
        _, client = await bench.pair([CHUNKED + CHUNKS + b"Mcp-Session-Id: late\r\n\r\n"])
        response = await post(client)
        assert (await client.read(response), response.headers.get("mcp-session-id")) == (BODY, None)


def test_framing_that_never_ends_is_cut_off(on_loop):
    @on_loop
    async def _(bench):
        server, client = await bench.pair()
        for start, filling in [
            (OK + b"X: ", b"x"),
            (CHUNKED + CHUNKS + b"X: ", b"x"),
            (CHUNKED + CHUNKS, b"X: " + b"y" * 100 + b"\r\n"),
        ]:
            server.replies.append([start + filling * (2**20 // len(filling))])
            with pytest.raises(UnknownOutcome):
                await fetch(client)


def test_replies_that_cannot_be_read_name_the_cause(on_loop):
    @on_loop
    async def _(bench):
        server, client = await bench.pair()
        for reply, cause in [
            (b"SSH-2.0-OpenSSH\r\n", "not HTTP"),
            (b"HTTP/1.1 101 Switching Protocols\r\n\r\n", "not HTTP"),
            (b"HTTP/1.1 000 None\r\n\r\n", "not HTTP"),
            (sized(BODY, b"Content-Length: 3"), "not HTTP"),
            (sized(BODY, b"Transfer-Encoding: chunked"), "not HTTP"),
            (sized(BODY, GZIP), "not HTTP|stream ended"),
            (sized(BODY, b"Content-Encoding: br"), "not HTTP|stream ended"),
            (sized(BODY, GZIP, GZIP), "not HTTP|stream ended"),
            (sized(b"", b"Location: /done", start=b"HTTP/1.1 303 See Other\r\n"), "303"),
        ]:
            server.replies.append([reply])
            with pytest.raises(UnknownOutcome, match=cause):
                await fetch(client)


@pytest.mark.parametrize(("status", "fault"), [(400, UnknownOutcome), (404, UnknownOutcome), (429, HttpError)])
def test_an_error_whose_body_is_lost_is_a_refusal_only_if_its_status_proves_it(on_loop, monkeypatch, status, fault):
    monkeypatch.setattr(http_client, "_ERROR_BODY_SECONDS", 0.01)

    @on_loop
    async def _(bench):
        cut = sized(BODY, start=b"HTTP/1.1 %d No\r\n" % status)[:-1]
        server, client = await bench.pair([cut, CLOSE], [cut])
        for _ in range(2):
            with pytest.raises(fault, match=str(status)):
                await fetch(client)
        await until(lambda: not server.open)


def test_a_bomb_is_unpacked_in_pieces(on_loop):
    @on_loop
    async def _(bench):
        server = await bench.server()
        server.replies += [[sized(gzip.compress(bytes(8 * PIECE_BYTES)), GZIP)]] * 2
        client = bench.client(server.url, {"limits.max_message_bytes": 2 * PIECE_BYTES})
        with pytest.raises(Fault) as caught:
            await fetch(client)
        assert caught.value.reason == "message_too_large"
        response = await post(client)
        sizes = []
        while piece := await response.read():
            sizes.append(len(piece))
        assert sum(sizes) == 8 * PIECE_BYTES
        assert max(sizes) <= 2 * PIECE_BYTES


@over_both
@pytest.mark.parametrize("ending", [b"", b"not a chunk\r\n"], ids=["cut", "broken"])
@pytest.mark.parametrize("delay", [0, 20], ids=["prompt", "slow"])
def test_what_came_before_a_stream_failed_is_still_read(on_loop, tls, ending, delay):
    """It may be the call's result, or the id from which the stream can be resumed."""

    @on_loop
    async def _(bench):
        _, client = await bench.pair([CHUNKED + b"5\r\nhello\r\n", ending, CLOSE], tls=tls)
        response = await post(client)
        await turns(delay)
        assert await response.read() == b"hello"
        with pytest.raises(StreamCut):
            await response.read()


@over_both
@pytest.mark.parametrize("has_length", [True, False])
def test_a_slow_reader_loses_nothing_when_the_server_closes(on_loop, tls, has_length):
    @on_loop
    async def _(bench):
        server, client = await bench.pair(tls=tls)
        chance = random.Random(1)
        for size in (500_000, 530_000, 600_000, 700_000, 800_000, 1_100_000):
            body = chance.randbytes(size)
            server.replies.append([sized(body, b"Connection: close") if has_length else OK + b"\r\n" + body, CLOSE])
            response = await post(client)
            await turns(200)
            assert await client.read(response) == body
            response.release()


@over_both
def test_a_body_that_nobody_reads_stays_with_the_server(on_loop, tls):
    @on_loop
    async def _(bench):
        _, client = await bench.pair([OK + b"\r\n", *[bytes(2**20)] * 16], tls=tls)
        response = await post(client)
        await turns(1000)
        assert 0 < len(await response.read()) < 4 * 2**20
        response.release()
        with pytest.raises(StreamCut):
            await response.read()
