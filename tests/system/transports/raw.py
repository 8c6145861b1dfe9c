"""The gateway's HTTP client, and loopback servers that send it exactly the bytes a test gives."""

import asyncio
import contextlib
import re
import socket
import ssl

import aiohttp

from gateway.auth.secret_sources import OwnHeaders, SeenSecrets
from gateway.config.load import load_settings
from gateway.core.clock import Clock
from gateway.core.exchange.call import LOCAL_CALLER
from gateway.proxy.upstream.transports.http_client import HttpClient
from tests.behaviour.auth.certificates import Authority

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
CLOSE = object()


def sized(body, *headers, start=OK):
    return start + b"".join(line + b"\r\n" for line in headers) + b"Content-Length: %d\r\n\r\n" % len(body) + body


async def turns(number=3):
    for _ in range(number):
        await asyncio.sleep(0)


def resolve_names_to(monkeypatch, *addresses):
    """Every name gets these loopback addresses, so that no test asks a name server."""

    async def resolve(resolver, host, port=0, family=0):
        usual = {"hostname": host, "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}
        return [usual | {"host": address} for address in addresses]

    monkeypatch.setattr(aiohttp.DefaultResolver, "resolve", resolve)


class RawServer:
    """Each request takes the next of `replies`: a list of bytes, `CLOSE`, and `async def step(reader, writer)`."""

    def __init__(self):
        self.replies = []
        self.heads = []
        self.reads_bodies = True
        self.accepted = 0
        self.open = {}

    async def serve(self, reader, writer):
        self.accepted += 1
        self.open[writer] = asyncio.current_task()
        try:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                while await self._answer(reader, writer):
                    pass
        finally:
            del self.open[writer]
            writer.close()

    async def _answer(self, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        self.heads.append(head)
        if self.reads_bodies and (length := re.search(rb"(?i)content-length: (\d+)", head)):
            await reader.readexactly(int(length[1]))
        for step in self.replies.pop(0) if self.replies else [sized(b"next")]:
            if step is CLOSE or writer.is_closing():
                return False
            if callable(step):
                await step(reader, writer)
            else:
                writer.write(step)
                await writer.drain()
                await turns()  # so that the client reads each part by itself
        return True

    def header(self, name):
        """Its values in the latest request."""
        pairs = (line.split(": ", 1) for line in self.heads[-1].decode().split("\r\n")[1:-2])
        return [value for key, value in pairs if key.lower() == name]


class Bench(contextlib.AsyncExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self.trust = None

    async def server(self, *, tls=False, host="127.0.0.1", port=0):
        server, context = RawServer(), None
        if tls:
            authority, context = Authority(self._folder), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*authority.issue("server", host).values())
            self.trust = authority.trust()
        listener = await asyncio.start_server(server.serve, host, port, ssl=context)
        server.port = listener.sockets[0].getsockname()[1]
        server.url = f"http{'s' * tls}://{f'[{host}]' if ':' in host else host}:{server.port}/mcp"

        async def stop():
            listener.close()
            for writer, task in list(server.open.items()):
                writer.transport.abort()
                task.cancel()
            await turns(10)

        self.push_async_callback(stop)
        return server

    def client(self, url, flags=None):
        [route] = load_settings({"upstream.url": url} | (flags or {}), {}, None).routes.values()
        client = HttpClient(route, OwnHeaders(route.upstream, Clock(), SeenSecrets()), self.trust)
        self.push_async_callback(client.close)
        return client

    async def pair(self, *replies, **options):
        server = await self.server(**options)
        server.replies += replies
        return server, self.client(server.url)


async def post(client, headers=None, body=b"{}", caller=LOCAL_CALLER):
    return await client.open("POST", client.path, caller, headers or {}, body)


async def fetch(client, *args, **options):
    response = await post(client, *args, **options)
    try:
        return await client.read(response)
    finally:
        response.release()
