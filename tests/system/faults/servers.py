"""The scripted server on the transports that have one pipe for everything: stdio and HTTP+SSE."""

import asyncio
import contextlib
import json
import sys
from pathlib import Path

from aiohttp import web

from tests.support.scripted_server import MODERN, Received, RpcError, ScriptedServer, Session, Turn

LEGACY = "2025-11-25"
UPSTREAMS = ("legacy-http", "legacy-sse", "legacy-stdio", "modern-http", "modern-stdio")


class Pipe(Session):
    """`write` takes bytes, `frame` turns a message's bytes into them, and `drop` ends the conversation."""

    def __init__(self, name, write, frame, drop):
        super().__init__(name, {})
        self.frame, self.drop, self._write = frame, drop, write
        self.turns, self.heard = {}, 0

    async def write(self, data):
        with contextlib.suppress(ConnectionError):
            await self._write(data)

    async def send(self, message):
        await self.write(self.frame(json.dumps({"jsonrpc": "2.0", **message}).encode()))


class PipeTurn(Turn):
    async def write(self, data):
        await self.session.write(data)

    async def send(self, message):
        await self.session.send(message)

    def drop(self):
        self.session.drop()


def frame_event(data):
    return b"event: message\ndata: %b\n\n" % data


def frame_for(turn, data):
    return turn.session.frame(data) if isinstance(turn, PipeTurn) else frame_event(data)


class PipeServer(ScriptedServer):
    """`screen`, an `async def (pipe, message)`, sees each message first and returns True to swallow it."""

    screen = None

    async def _hear(self, pipe, raw):
        message = json.loads(raw)
        self.received.append(Received("POST", message, {}, raw))
        pipe.heard += 1
        if self.screen and await self.screen(pipe, message):
            return
        if "method" not in message:
            if (answer := pipe.answers.pop(message["id"], None)) and not answer.done():
                answer.set_result(message)
        elif "id" in message:
            pipe.turns[message["id"]] = asyncio.create_task(self._respond(PipeTurn(None, message, pipe), message))
        elif message["method"] == "notifications/cancelled" and (
            task := pipe.turns.get(message["params"]["requestId"])
        ):
            task.cancel()

    async def _respond(self, turn, message):
        method = message["method"]
        try:
            if method == "initialize" and self.revision != MODERN:
                turn.session.handshake = turn.params
                info = {"name": "scripted", "version": "1"}
                result = {"protocolVersion": self.revision, "capabilities": self.capabilities, "serverInfo": info}
            else:
                result = await (self.methods[method](turn) if method in self.methods else self._built_in(turn, method))
            response = {"result": {"resultType": "complete", **result} if self.revision == MODERN else result}
        except RpcError as error:
            response = {"error": error.error}
        finally:
            del turn.session.turns[turn.id]
        await turn.send({"id": turn.id, **response})

    @contextlib.contextmanager
    def _conversation(self, write, frame, drop):
        pipe = Pipe(f"s{next(self._numbers)}", write, frame, drop)
        self.sessions[pipe.id] = pipe
        try:
            yield pipe
        finally:
            self.sessions.pop(pipe.id, None)
            for task in list(pipe.turns.values()):
                task.cancel()

    async def publish(self, method, params=None):
        if self.revision != MODERN:
            await super().publish(method, params)
        for turn in list(self.listens):
            await turn.notify(method, (params or {}) | turn.meta)


class StdioServer(PipeServer):
    """Each process of `command` is one of `sessions` for as long as it lives."""

    async def start(self, port=0):
        self.pids = []
        self._listener = await asyncio.start_server(self._attend, "127.0.0.1", port, limit=2**27)
        self.port = self._listener.sockets[0].getsockname()[1]
        self.command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("child.py")), str(self.port)]
        return self

    async def _attend(self, reader, writer):
        async def write(data):
            if not writer.is_closing():
                writer.write(data)

        conversation = self._conversation(write, lambda data: data + b"\n", writer.close)
        with conversation as pipe, contextlib.closing(writer), contextlib.suppress(ConnectionError):
            if pid := await reader.readline():
                self.pids.append(int(pid))
            while (line := await reader.readline()).endswith(b"\n"):
                await self._hear(pipe, line)

    async def close(self):
        self._listener.close()
        for pipe in list(self.sessions.values()):
            pipe.drop()


class OldSseServer(PipeServer):
    async def _serve(self, request):
        raw = await request.content.read()
        if self.intercept and (response := await self.intercept(request, json.loads(raw or "{}"))) is not None:
            return response
        if request.method == "GET":
            stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await stream.prepare(request)
            with self._conversation(stream.write, frame_event, request.transport.abort) as pipe:
                await pipe.write(f"event: endpoint\ndata: /messages?session={pipe.id}\n\n".encode())
                await asyncio.Event().wait()
        if request.path != "/messages":
            return web.Response(status=405)
        if (pipe := self.sessions.get(request.query["session"])) is None:
            return web.Response(status=404)
        await self._hear(pipe, raw)
        return web.Response(status=202)


async def start_server(upstream):
    """`upstream` is one of `UPSTREAMS`. The server's `target` is its URL or its command."""
    era, transport = upstream.split("-")
    kind = {"http": ScriptedServer, "sse": OldSseServer, "stdio": StdioServer}[transport]
    server = await kind(MODERN if era == "modern" else LEGACY).start()
    server.era, server.transport = era, transport
    server.target = server.command if transport == "stdio" else server.url
    return server
