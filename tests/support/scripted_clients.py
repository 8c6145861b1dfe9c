"""HTTP clients of either era that show every message, header and status."""

import asyncio
import itertools
import json

MODERN = "2026-07-28"
META = "io.modelcontextprotocol/"
EVERYTHING = {"elicitation": {"form": {}, "url": {}}, "sampling": {}}
ACCEPT = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
PATIENCE_SECONDS = 30


def accept(**content):
    return {"action": "accept", "content": content}


async def until(condition):
    """Waits for what I/O is about to bring, and returns the condition's value."""
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not (value := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
    return value


class Reply:
    """An HTTP response whose messages are read one by one. After `end`, the last is `result` or `error`."""

    def __init__(self, response):
        self.status, self.headers = response.status, response.headers
        self.messages, self.raw, self.last_event_id = [], b"", None
        self._response = response

    async def next(self):
        """The next message, or None at the end."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            is_stream = self._response.content_type == "text/event-stream"
            data = await (self._next_event() if is_stream else self._response.content.read())
        if not data:
            return None
        self.raw = data
        self.messages.append(json.loads(data))
        return self.messages[-1]

    async def _next_event(self):
        data = b""
        while line := await self._response.content.readline(max_line_length=2**27):
            name, _, value = line.rstrip(b"\r\n").partition(b": ")
            if name == b"id":
                self.last_event_id = value.decode()
            elif name == b"data":
                data = value
            elif line == b"\n" and data:
                return data
        return None

    async def end(self):
        while await self.next() is not None:
            pass
        return self

    def hang_up(self):
        self._response.close()

    @property
    def result(self):
        assert "result" in self.messages[-1], self.messages[-1]
        return self.messages[-1]["result"]

    @property
    def error(self):
        assert "error" in self.messages[-1], self.messages[-1]
        return self.messages[-1]["error"]

    @property
    def text(self):
        assert "content" in self.result, self.result
        return self.result["content"][0]["text"]

    def notified(self, method):
        return [message.get("params", {}) for message in self.messages if message.get("method") == method]


class _Client:
    def __init__(self, http, url, capabilities=None, headers=None):
        self.http, self.url = http, url
        self.capabilities = EVERYTHING if capabilities is None else capabilities
        self.headers = dict(headers or {})
        self.ids = itertools.count(101)

    async def post(self, body, headers=None):
        """`body` is a message or bytes. A header whose value is None is left out."""
        sent = {name: value for name, value in (ACCEPT | self.headers | (headers or {})).items() if value is not None}
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return Reply(await self.http.post(self.url, data=data, headers=sent))

    async def request(self, method, params=None, **options):
        return await (await self.open(method, params, **options)).end()

    async def call(self, tool, arguments=None, **options):
        return await self.request("tools/call", {"name": tool, "arguments": arguments or {}}, **options)


class ModernClient(_Client):
    async def open(self, method, params=None, *, request_id=None, meta=None, headers=None):
        """Returns when the response's headers have come."""
        params = params or {}
        envelope = {f"{META}protocolVersion": MODERN, f"{META}clientCapabilities": self.capabilities}
        message = {
            "jsonrpc": "2.0",
            "id": next(self.ids) if request_id is None else request_id,
            "method": method,
            "params": params | {"_meta": envelope | params.get("_meta", {}) | (meta or {})},
        }
        name = params.get("name", params.get("uri", params.get("taskId")))
        mirrored = {"MCP-Protocol-Version": MODERN, "Mcp-Method": method, "Mcp-Name": name}
        reply = await self.post(message, mirrored | (headers or {}))
        reply.method, reply.params = method, params
        return reply

    async def retry(self, asked, answers=None, *, state=None, **options):
        """Answers the `input_required` reply `asked`."""
        more = {"requestState": state or asked.result["requestState"], "inputResponses": answers or {}}
        return await self.request(asked.method, asked.params | more, **options)


class LegacyClient(_Client):
    async def initialize(self, revision="2025-11-25"):
        info = {"name": "scripted", "version": "1"}
        params = {"protocolVersion": revision, "capabilities": self.capabilities, "clientInfo": info}
        self.greeting = await self.request("initialize", params)
        if "Mcp-Session-Id" in self.greeting.headers:
            self.headers["Mcp-Session-Id"] = self.greeting.headers["Mcp-Session-Id"]
            self.headers["MCP-Protocol-Version"] = self.greeting.result["protocolVersion"]
            await self.notify("notifications/initialized")
        return self

    async def open(self, method, params=None, *, request_id=None, meta=None, headers=None):
        params = (params or {}) | ({"_meta": meta} if meta else {})
        request_id = next(self.ids) if request_id is None else request_id
        return await self.post({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}, headers)

    async def notify(self, method, params=None):
        return await (await self.post({"jsonrpc": "2.0", "method": method, "params": params or {}})).end()

    async def answer(self, question, result, headers=None):
        return await (await self.post({"jsonrpc": "2.0", "id": question["id"], "result": result}, headers)).end()

    async def stream(self, last_event_id=None):
        resume = {"Last-Event-ID": last_event_id} if last_event_id else {}
        return Reply(await self.http.get(self.url, headers=self.headers | resume | {"Accept": "text/event-stream"}))

    async def delete(self):
        return await Reply(await self.http.delete(self.url, headers=self.headers)).end()
