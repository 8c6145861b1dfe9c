"""A TCP proxy on loopback whose connections a test can cut, as a load balancer's restart does."""

import asyncio
import contextlib

from tests.support.scripted_clients import until


class CuttingProxy:
    def __init__(self, port):
        self._port = port
        self._writers = set()
        self._streams = 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/mcp"
        return self

    async def __aexit__(self, *error):
        self._server.close()
        self.cut()

    def cut(self):
        for writer in list(self._writers):
            writer.transport.abort()

    async def cut_until_streams_are_back(self, count):
        """Cuts every connection, and returns when the server has begun that many new event streams."""
        self._streams = 0
        self.cut()
        await until(lambda: self._streams >= count)

    async def _serve(self, reader, writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers |= {writer, server_writer}
        await asyncio.gather(self._copy(reader, server_writer), self._copy(server_reader, writer))

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                self._streams += data.startswith(b"HTTP/1.1 200") and b"text/event-stream" in data
                writer.write(data)
                await writer.drain()
        self._writers.discard(writer)
        writer.close()
