"""How the HTTP client opens, shares and ends its connections."""

import asyncio
import random
import socket

import pytest

from gateway.exchange.faults import NotDelivered, UnknownOutcome
from gateway.upstream.transports import http_pool
from gateway.upstream.transports.http_client import HttpError
from gateway.upstream.transports.http_connection import StreamCut
from tests.support.scripted_clients import until
from tests.transports.raw import CHUNKED, CLOSE, OK, fetch, post, sized, turns

over_both = pytest.mark.parametrize("tls", [False, True], ids=["tcp", "tls"])
# More than the kernel's buffers take.
LARGE = bytes(32 * 2**20)


async def stall(reader, writer):
    await asyncio.Event().wait()


async def half_close(reader, writer):
    writer.write_eof()


@over_both
def test_a_request_cancelled_at_any_moment_leaves_nothing_for_the_next(on_loop, monkeypatch, tls):
    monkeypatch.setattr(http_pool, "_IDLE_SECONDS", 0.05)

    @on_loop
    async def _(bench):
        server, client = await bench.pair(tls=tls)

        async def echo(reader, writer):
            [head] = [head for head, task in owners.items() if task is writer]
            del owners[head]
            for part in (CHUNKED, b"4\r\n%s\r\n" % head, b"0\r\n\r\n"):
                if not writer.is_closing():
                    writer.write(part)
                await turns(2)

        async def note(reader, writer):
            owners[server.heads[-1].partition(b"x-id: ")[2][:4]] = writer

        owners, chance = {}, random.Random(7)
        server.reads_bodies = False
        server.replies += [[note, echo]] * 300

        async def one(number):
            task = asyncio.ensure_future(fetch(client, {"x-id": f"{number:04}"}, b""))
            if number % 3:
                await turns(chance.randrange(25))
                task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() or task.result() == b"%04d" % number

        for start in range(0, 300, 5):
            await asyncio.gather(*map(one, range(start, start + 5)))
        assert len(set(server.heads)) == len(server.heads)
        await until(lambda: not server.open)


@over_both
def test_a_connection_that_the_server_dropped_while_idle_is_not_used(on_loop, tls):
    @on_loop
    async def _(bench):
        server, client = await bench.pair([sized(b"first"), CLOSE], tls=tls)
        assert await fetch(client) == b"first"
        await until(lambda: not server.open)
        await turns(20)
        assert await fetch(client) == b"next"


def test_a_request_that_is_dropped_on_a_used_connection_is_not_sent_again(on_loop):
    @on_loop
    async def _(bench):
        server, client = await bench.pair([sized(b"first")], [CLOSE])
        await fetch(client)
        with pytest.raises(UnknownOutcome):
            await fetch(client)
        assert len(server.heads) == 2


def test_a_server_that_stops_before_it_has_read_the_request(on_loop):
    @on_loop
    async def _(bench):
        refusal = sized(b"{}", start=b"HTTP/1.1 413 Too Large\r\n")
        server, client = await bench.pair([refusal, stall], [OK + b"\r\nearly", half_close, stall], [half_close, stall])
        server.reads_bodies = False
        with pytest.raises(HttpError, match="413"):
            await fetch(client, body=LARGE)
        assert await fetch(client, body=LARGE) == b"early"
        with pytest.raises(UnknownOutcome):
            await fetch(client, body=LARGE)
        assert server.accepted == 3


def test_a_stream_that_outlives_its_response_is_hung_up_on(on_loop):
    @on_loop
    async def _(bench):
        server, client = await bench.pair([CHUNKED + b"1\r\nx\r\n"])
        (await post(client)).release_at_end(0.01)
        await until(lambda: not server.open)


@over_both
def test_closing_cuts_a_body_and_does_not_end_it(on_loop, tls):
    @on_loop
    async def _(bench):
        _, client = await bench.pair([OK + b"\r\nhalf"], tls=tls)
        response = await post(client)
        await client.close()
        with pytest.raises(StreamCut):
            await client.read(response)
        response.release()


def test_nothing_is_sent_on_a_connection_that_opens_after_closing(on_loop):
    @on_loop
    async def _(bench):
        server, client = await bench.pair()
        task = asyncio.ensure_future(fetch(client))
        await turns(1)
        await client.close()
        with pytest.raises(NotDelivered, match="shutting down"):
            await task
        await until(lambda: server.accepted and not server.open)
        assert not server.heads


def test_a_certificate_that_is_not_trusted_delivers_nothing(on_loop):
    @on_loop
    async def _(bench):
        server = await bench.server(tls=True)
        bench.trust = None
        with pytest.raises(NotDelivered, match="certificate was refused"):
            await fetch(bench.client(server.url))
        assert not server.heads


def test_each_address_of_a_name_is_tried(on_loop, monkeypatch):
    @on_loop
    async def _(bench):
        server = await bench.server()
        connect_to, tried = http_pool.ConnectionPool._connect_to, []

        async def refusing_the_first(pool, address):
            tried.append(address)
            if address != "127.0.0.1":
                raise ConnectionRefusedError
            return await connect_to(pool, address)

        async def two_addresses(host, port, **options):
            return [(0, socket.SOCK_STREAM, 0, "", (address, port)) for address in ("::1", "127.0.0.1")]

        monkeypatch.setattr(http_pool.ConnectionPool, "_connect_to", refusing_the_first)
        monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", two_addresses)
        client = bench.client(f"http://localhost:{server.port}/mcp")
        server.replies += [[sized(b"first", b"Connection: close")]]
        assert [await fetch(client), await fetch(client)] == [b"first", b"next"]
        assert tried == ["::1", "127.0.0.1", "127.0.0.1"]
        assert server.header("host") == [f"localhost:{server.port}"]


@over_both
def test_ipv6_loopback(on_loop, tls):
    @on_loop
    async def _(bench):
        try:
            server, client = await bench.pair(tls=tls, host="::1")
        except OSError:
            pytest.skip("Turn on IPv6 for the loopback interface")
        assert await fetch(client) == b"next"
        assert server.header("host") == [f"[::1]:{server.port}"]
        assert await client.is_reachable()
