"""A Streamable HTTP server of any revision, in the test's own event loop, that does what the test says."""

import asyncio
import contextlib
import itertools
import json
from collections import Counter
from dataclasses import dataclass, field

from aiohttp import web

MODERN = "2026-07-28"
CAPABILITIES = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "logging": {},
}


def text(value, **members):
    return {"content": [{"type": "text", "text": value}], **members}


def form(message="Sure?", *fields):
    properties = {name: {"type": "string"} for name in fields or ["answer"]}
    return {"message": message, "requestedSchema": {"type": "object", "properties": properties}}


def event(message):
    return f"event: message\ndata: {json.dumps(message)}\n\n".encode()


class RpcError(Exception):
    def __init__(self, code, message, data=None):
        self.error = {"code": code, "message": message} | ({} if data is None else {"data": data})


@dataclass
class Received:
    verb: str
    message: dict
    headers: dict
    raw: bytes


@dataclass(eq=False)
class Session:
    id: str
    handshake: dict
    stream: web.StreamResponse | None = None
    stream_ends: asyncio.Event = field(default_factory=asyncio.Event)
    answers: dict = field(default_factory=dict)
    ids: itertools.count = field(default_factory=itertools.count)
    subscriptions: set = field(default_factory=set)
    state: dict = field(default_factory=dict)

    async def send(self, message):
        """On the GET stream; dropped if none is open, as the SDKs do."""
        if self.stream is not None:
            with contextlib.suppress(ConnectionError):
                await self.stream.write(event({"jsonrpc": "2.0", **message}))

    async def ask(self, method, params=None, send=None):
        """Returns the client's whole response."""
        request_id = next(self.ids)
        self.answers[request_id] = answer = asyncio.get_running_loop().create_future()
        await (send or self.send)({"id": request_id, "method": method, "params": params or {}})
        return await answer


class Turn:
    """One request, as its handler sees it. The reply is JSON unless the handler sends something first."""

    def __init__(self, request, message, session):
        self.request, self.session, self.id = request, session, message["id"]
        self.params = message.get("params", {})
        self.arguments = self.params.get("arguments", {})
        self.stream = None

    async def write(self, data):
        if self.stream is None:
            self.stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await self.stream.prepare(self.request)
        await self.stream.write(data)

    async def send(self, message):
        await self.write(event({"jsonrpc": "2.0", **message}))

    async def notify(self, method, params=None):
        await self.send({"method": method, "params": params or {}})

    async def ask(self, method, params=None, *, on_get=False):
        return await self.session.ask(method, params, None if on_get else self.send)

    def drop(self):
        self.request.transport.abort()


class ScriptedServer:
    """Set `tools[name]` or `methods[method]` to `async def (turn)`, returning a result or raising `RpcError`.

    `intercept`, an `async def (request, message)`, sees each HTTP request first and may return a response.
    Changing `revision` upgrades the server.
    """

    def __init__(self, revision="2025-11-25"):
        self.revision = revision
        self.capabilities = CAPABILITIES
        self.tools, self.schemas, self.methods = {}, {}, {}
        self.intercept = None
        self.received, self.runs = [], Counter()
        self.sessions, self.listens = {}, []
        self._numbers = itertools.count(1)

    async def start(self, port=0):
        server = web.Server(self._serve, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", port, backlog=2048).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        return self

    async def close(self):
        if self._runner.server is not None:
            await self._runner.cleanup()

    def tool(self, handler):
        self.tools[handler.__name__] = handler
        return handler

    def got(self, method):
        return [item for item in self.received if item.message.get("method") == method]

    def answers(self):
        return [item for item in self.received if item.verb == "POST" and "method" not in item.message]

    async def _serve(self, request):
        raw = await request.content.read()
        message = json.loads(raw) if raw else {}
        self.received.append(Received(request.method, message, request.headers, raw))
        if self.intercept and (response := await self.intercept(request, message)) is not None:
            return response
        return await (self._modern if self.revision == MODERN else self._legacy)(request, message)

    async def _modern(self, request, message):
        if request.method != "POST":
            return web.Response(status=405)
        if request.headers.get("MCP-Protocol-Version") != MODERN:
            data = {"supported": [MODERN], "requested": request.headers.get("MCP-Protocol-Version", "")}
            return _error(400, message.get("id"), RpcError(-32022, "Unsupported protocol version", data))
        return await self._run(Turn(request, message, None), message["method"])

    async def _legacy(self, request, message):
        method = message.get("method")
        if method == "initialize":
            session = Session(f"s{next(self._numbers)}", message["params"])
            self.sessions[session.id] = session
            result = {"protocolVersion": self.revision, "capabilities": self.capabilities, "serverInfo": _INFO}
            body = {"jsonrpc": "2.0", "id": message["id"], "result": result}
            return web.json_response(body, headers={"Mcp-Session-Id": session.id})
        if "Mcp-Session-Id" not in request.headers:
            return _error(400, None, RpcError(-32000, "Bad Request: Server not initialized"))
        if (session := self.sessions.get(request.headers["Mcp-Session-Id"])) is None:
            return _error(404, None, RpcError(-32001, "Session not found"))
        if request.method == "DELETE":
            self.sessions.pop(session.id).stream_ends.set()
            return web.Response()
        if request.method == "GET":
            session.stream = stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            session.stream_ends.clear()
            await stream.prepare(request)
            await session.stream_ends.wait()
            return stream
        if method is None and (answer := session.answers.pop(message["id"], None)) and not answer.done():
            answer.set_result(message)
        if method is None or "id" not in message:
            return web.Response(status=202)
        return await self._run(Turn(request, message, session), method)

    async def _run(self, turn, method):
        try:
            result = await (self.methods[method](turn) if method in self.methods else self._built_in(turn, method))
            if isinstance(result, web.StreamResponse):
                return result
            response = {"result": {"resultType": "complete", **result} if self.revision == MODERN else result}
        except RpcError as error:
            response = {"error": error.error}
        if turn.stream is None:
            return web.json_response({"jsonrpc": "2.0", "id": turn.id, **response})
        await turn.send({"id": turn.id, **response})
        return turn.stream

    async def _built_in(self, turn, method):
        cache = {"ttlMs": 0, "cacheScope": "private"} if self.revision == MODERN else {}
        if method == "tools/call" and (name := turn.params["name"]) in self.tools:
            self.runs[name] += 1
            return await self.tools[name](turn)
        if method == "tools/list":
            tools = [{"name": name, "inputSchema": self.schemas.get(name, {"type": "object"})} for name in self.tools]
            return {"tools": tools, **cache}
        if self.revision == MODERN and method == "server/discover":
            meta = {"io.modelcontextprotocol/serverInfo": _INFO}
            return {"supportedVersions": [MODERN], "capabilities": self.capabilities, "_meta": meta, **cache}
        if self.revision == MODERN and method == "subscriptions/listen":
            return await self._listen(turn)
        if self.revision != MODERN and method in ("resources/subscribe", "resources/unsubscribe"):
            change = set.add if method == "resources/subscribe" else set.discard
            change(turn.session.subscriptions, turn.params["uri"])
            return {}
        if self.revision != MODERN and method in ("ping", "logging/setLevel"):
            return {}
        raise RpcError(-32601, "Method not found")

    async def _listen(self, turn):
        turn.meta = {"_meta": {"io.modelcontextprotocol/subscriptionId": turn.id}}
        self.listens.append(turn)
        try:
            honoured = {"notifications": turn.params["notifications"]}
            await turn.notify("notifications/subscriptions/acknowledged", honoured | turn.meta)
            await asyncio.Event().wait()
        finally:
            self.listens.remove(turn)

    async def publish(self, method, params=None):
        """A change notification, to every GET stream or listen stream."""
        for session in list(self.sessions.values()):
            await session.send({"method": method, "params": params or {}})
        for turn in list(self.listens):
            with contextlib.suppress(ConnectionError):
                await turn.notify(method, (params or {}) | turn.meta)


_INFO = {"name": "scripted", "version": "1"}


def _error(status, request_id, error):
    return web.json_response({"jsonrpc": "2.0", "id": request_id, "error": error.error}, status=status)
