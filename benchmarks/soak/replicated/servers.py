"""A server of each era, which writes all that it does in the ledger. They commit no faults."""

import itertools
from dataclasses import dataclass, field

import orjson

from benchmarks.bench.http import header
from benchmarks.bench.programs.backend import Reply
from benchmarks.bench.programs.tools import encode
from benchmarks.soak.replicated.ledger import approval_of
from gateway.core.wire.tasks import EXTENSION
from tests.support.scripted_server import MODERN, form, text

_INFO = {"name": "soak", "version": "1"}
_TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("work", "original", "ask", "deploy", "job")]
_CACHE = {"ttlMs": 0, "cacheScope": "private"}


def _check_call(ledger, head, params):
    tag = params["arguments"]["tag"]
    if not header(head, b"authorization").decode().endswith(params["arguments"]["user"]):
        ledger.crossed(f"{tag} came with the credentials of another user")
    if params["name"] == "deploy":  # its confirmation reaches the server only as the call itself
        ledger.delivered(f"{tag}/0", approval_of(f"{tag}/0"))


def _approval_in(answer):
    return answer.get("content", {}).get("answer", "") if answer.get("action") == "accept" else None


def _question(name):
    return {"method": "elicitation/create", "params": form(name)}


class ModernSoakServer:
    def __init__(self, ledger):
        self._ledger = ledger

    def __call__(self, head, body, reply):
        if not head.startswith(b"POST "):
            return reply.whole(405)
        message, revision = orjson.loads(body), (header(head, b"mcp-protocol-version") or b"").decode()
        if revision != MODERN:
            data = {"supported": [MODERN], "requested": revision}
            return reply.refuse(400, -32022, "Unsupported protocol version", message.get("id"), data=data)
        match message["method"]:
            case "tools/call":
                result = self._call(head, message["params"])
            case "tools/list":
                result = {"tools": _TOOLS, **_CACHE}
            case "server/discover":
                capabilities = {"tools": {}, "extensions": {EXTENSION: {}}}
                result = {"supportedVersions": [MODERN], "capabilities": capabilities, **_CACHE}
            case _:
                return reply.refuse(404, -32601, "Method not found", message.get("id"))
        return reply.finish(encode(id=message["id"], result={"resultType": "complete", **result}))

    def _call(self, head, params):
        tag, asked = params["arguments"]["tag"], int(params.get("requestState", 0))
        self._ledger.ran(tag, asked)
        _check_call(self._ledger, head, params)
        if asked:
            self._ledger.delivered(f"{tag}/{asked}", approval := _approval_in(params["inputResponses"]["answer"]))
            if approval is None:
                return text(tag, isError=True)
        if asked < params["arguments"]["questions"]:
            requests = {"answer": _question(f"{tag}/{asked + 1}")}
            return {"resultType": "input_required", "inputRequests": requests, "requestState": str(asked + 1)}
        self._ledger.finished(tag)
        return text(tag)


@dataclass(slots=True)
class _AskingCall:
    """It outlives its connection. Its nth event is its nth question, and the last is its result."""

    session: bytes
    request_id: object
    arguments: dict
    reply: Reply
    events: list = field(default_factory=list)
    is_over: bool = False

    def emit(self, **message):
        self.is_over = "result" in message
        self.events.append(encode(**message))
        self.write_from(len(self.events) - 1)

    def write_from(self, start):
        chunks = b""
        for number, data in enumerate(self.events[start:], start + 1):
            name = f"id: {self.arguments['tag']}/{number}\n" if self.arguments["is_resumable"] else ""
            event = b"%sdata: %s\n\n" % (name.encode(), data)
            chunks += b"%x\r\n%s\r\n" % (len(event), event)
        self.reply.stream(chunks + (b"0\r\n\r\n" if self.is_over else b""))


class LegacySoakServer:
    def __init__(self, ledger):
        self._ledger, self._sessions, self._asking, self._numbers = ledger, set(), {}, itertools.count(1)

    def __call__(self, head, body, reply):
        message, session = orjson.loads(body) if body else {}, header(head, b"mcp-session-id")
        method = message.get("method")
        if method == "initialize":
            self._sessions.add(session := b"session-%d" % next(self._numbers))
            reply.headers = b"Mcp-Session-Id: %s\r\n" % session
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": _INFO}
            reply.finish(encode(id=message["id"], result=result))
        elif session is None:
            reply.refuse(400, -32000, "Bad Request: Server not initialized")
        elif session not in self._sessions:
            reply.refuse(404, -32001, "Session not found")
        elif head.startswith(b"GET "):
            self._resume(session, header(head, b"last-event-id"), reply)
        elif head.startswith(b"DELETE "):
            self._sessions.remove(session)
            reply.whole(200)
        elif method == "tools/call":
            self._call(head, session, message, reply)
        elif method is None:
            reply.whole(202)
            self._take_answer(session, message)
        elif "id" in message:
            reply.finish(encode(id=message["id"], result={"tools": _TOOLS} if method == "tools/list" else {}))
        else:
            reply.whole(202)

    def _call(self, head, session, message, reply):
        arguments = message["params"]["arguments"]
        tag = arguments["tag"]
        self._ledger.ran(tag, session=session, conversation=arguments["conversation"])
        _check_call(self._ledger, head, message["params"])
        if arguments["questions"]:
            self._asking[tag] = call = _AskingCall(session, message["id"], arguments, reply)
            call.emit(id=f"{tag}/1", **_question(f"{tag}/1"))
        else:
            self._ledger.finished(tag)
            reply.finish(encode(id=message["id"], result=text(tag)))

    def _find(self, session, name):
        tag, _, number = name.partition("/")
        if (call := self._asking[tag]).session != session:
            self._ledger.crossed(f"{name} was named in another session")
        return tag, int(number), call

    def _take_answer(self, session, message):
        tag, number, call = self._find(session, message["id"])
        self._ledger.delivered(message["id"], approval := _approval_in(message.get("result", {})))
        if number < len(call.events):
            return
        if approval is None:
            call.emit(id=call.request_id, result=text(tag, isError=True))
        elif number < call.arguments["questions"]:
            call.emit(id=f"{tag}/{number + 1}", **_question(f"{tag}/{number + 1}"))
        else:
            self._ledger.finished(tag)
            call.emit(id=call.request_id, result=text(tag))

    def _resume(self, session, last_event, reply):
        if last_event is None:
            reply.whole(405)
            return
        _, number, call = self._find(session, last_event.decode())
        self._ledger.events["Streams of the legacy server that were resumed"] += 1
        call.reply = reply
        call.write_from(number)
