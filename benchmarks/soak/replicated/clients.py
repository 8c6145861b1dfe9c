"""A client of each era. Each sends again whatever the gateway says that it did not run, so a false refusal shows."""

import asyncio
import contextlib
import itertools
import re
from urllib.parse import urlencode, urlsplit

import orjson

from benchmarks.bench.http import WrongReply, header
from benchmarks.bench.programs.tools import encode
from benchmarks.soak.ledger import SECRET
from benchmarks.soak.replicated.ledger import BROKE, CALL_TAG, DECLINED, RESULT, approval_of
from benchmarks.soak.replicated.trace import trace
from gateway.core.wire.tasks import EXTENSION
from gateway.proxy.stages.conversations.stage import META_STATE
from tests.support.scripted_clients import META, MODERN, accept

CONVERSATION_HEADER = "X-Conversation"
_NOT_RUN = ("store_down", "state_lost", "unknown_session", "session_lost", "session_cap", "upstream_unreachable")
_PAUSE_SECONDS = 0.2
_POLL_SECONDS = 0.02
_FORMS = {"elicitation": {"form": {}, "url": {}}}
_BROKEN = {"error": {"data": {"reason": BROKE}}}


def _reason(response):
    error = response.get("error")
    return error and error.get("data", {}).get("reason", f"error {error.get('code')}")


def _is_marked_lost(response):
    return response.get("result", {}).get("_meta", {}).get(META_STATE) == "lost"


def _details(response):
    """The object in a result of the gateway's own about a review."""
    content = response.get("result", {}).get("content", ())
    return orjson.loads(content[1]["text"]) if len(content) == 2 and response["result"].get("isError") else {}


class SoakClient:
    """One conversation with one route. It makes one call at a time."""

    def __init__(self, balancer, ledger, kind, user, name):
        self._balancer, self._ledger, self._user, self._name = balancer, ledger, user, name
        self._path, self._ids = f"/{kind.route}/mcp", itertools.count(1)
        self._headers = f"Authorization: Bearer {SECRET}-{user}\r\n".encode()
        self._capabilities = {} if kind.feature == "review" else _FORMS
        self.conversation = name if kind.keeps_state else None
        self._call, self._own_tags = None, set()

    async def run(self, call):
        """Returns how the call ended."""
        self._call = call
        self._own_tags.add(call.tag.encode())
        arguments = {"tag": call.tag, "user": self._user, "conversation": self.conversation}
        arguments |= {"questions": call.questions, "is_resumable": call.is_resumable}
        response = await self._call_tool({"name": call.kind.tool, "arguments": arguments})
        while "hitl" in _details(response):
            response = await self._review(_details(response)["hitl"])
        if reason := _reason(response) or _details(response).get("reason"):
            return reason
        if response["result"].get("isError"):
            return DECLINED if call.declines else "tool error"
        if response["result"]["content"][0]["text"] != call.tag:
            self._ledger.crossed(f"{call.tag} got the result {response}")
        return RESULT

    def _http(self, *request):
        return self._balancer.request(f"{self._call.tag} of {self._name}", *request)

    def _read(self, data):
        trace.debug("%s of %s reads %s", self._call.tag, self._name, data)
        message = orjson.loads(data)
        # A legacy session's question may come on any of its streams.
        allowed = self._own_tags if "method" in message else (self._call.tag.encode(),)
        if any(tag not in allowed for tag in CALL_TAG.findall(data)):
            self._ledger.crossed(f"{self._call.tag} got {data[:300]}")
        if _reason(message) == "state_lost" or _is_marked_lost(message):
            self._ledger.told_of_loss(self.conversation)
        return message

    async def _request(self, method, params, *, can_repeat=False):
        """The response. With `can_repeat`, the request is also sent again when its connection breaks."""
        while True:
            response = await self._send(method, params)
            is_refused = _is_marked_lost(response) and response["result"].get("isError")
            reason = "state_lost" if is_refused else _reason(response)
            if reason not in _NOT_RUN and not (can_repeat and reason == BROKE):
                return response
            self._ledger.events["Requests sent again"] += 1
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _decide(self, question):
        await asyncio.sleep(self._call.thinks)
        if self._call.declines:
            return {"action": "decline"}
        self._ledger.gave(question)
        return accept(confirm=True) if question.endswith("/0") else accept(answer=approval_of(question))

    async def _at_least_once(self, send):
        """Some answers go out twice at once, as when a proxy repeats a request."""
        return (await asyncio.gather(send(), send()))[0] if self._call.answers_twice else await send()

    def _note_accepted(self, question):
        if not self._call.declines:
            self._ledger.accepted(question)

    async def _review(self, hitl):
        link = urlsplit(hitl["review_url"])
        await self._answer_on_page(f"{link.path}?{link.query}", hitl["prompt"])
        params = {"name": "await_review", "arguments": {"case_id": hitl["case_id"]}}
        return await self._request("tools/call", params, can_repeat=True)

    async def _answer_on_page(self, path, question):
        with contextlib.suppress(WrongReply):
            async with self._http(b"GET", path, b"") as page:
                html = b"".join(await page.rest())
            if set(CALL_TAG.findall(html)) - {self._call.tag.encode()}:
                self._ledger.crossed(f"{self._call.tag} was shown the review of another call")
            if number := re.search(rb'name="number" value="([0-9]+)"', html):
                answer = (await self._decide(question))["content"]["answer"]
                body = urlencode({"number": number[1], "action": "accept", "field0": answer}).encode()
                kind = b"Content-Type: application/x-www-form-urlencoded\r\n"
                async with self._http(b"POST", path, kind, body) as page:
                    await page.rest()
                if page.status in (200, 303):
                    self._note_accepted(question)


class ModernSoakClient(SoakClient):
    def __init__(self, balancer, ledger, kind, user, name):
        super().__init__(balancer, ledger, kind, user, name)
        capabilities = self._capabilities | ({"extensions": {EXTENSION: {}}} if kind.feature == "task" else {})
        self._meta = {f"{META}protocolVersion": MODERN, f"{META}clientCapabilities": capabilities}
        self._headers += f"MCP-Protocol-Version: {MODERN}\r\n".encode()
        if kind.route == "kept":
            self._headers += f"{CONVERSATION_HEADER}: {name}\r\n".encode()
        self._handle = None

    async def _send(self, method, params):
        headers = f"Mcp-Method: {method}\r\nMcp-Name: {params.get('name') or params['taskId']}\r\n".encode()
        body = encode(id=1, method=method, params=params | {"_meta": self._meta})
        try:
            async with self._http(b"POST", self._path, self._headers + headers, body) as reply:
                messages = [self._read(data) for data in await reply.rest()]
        except WrongReply:
            return _BROKEN
        return messages[-1]

    async def _call_tool(self, params):
        if self._call.kind.route == "handles":
            return await self._call_with_handle(params)
        response = await self._request("tools/call", params)
        while (asked := response.get("result", {})).get("resultType") == "input_required":
            more = {"requestState": asked["requestState"]}
            response = await self._answer("tools/call", params | more, asked["inputRequests"])
        return await self._follow_task(asked["taskId"]) if asked.get("resultType") == "task" else response

    async def _answer(self, method, params, requests):
        [(key, request)] = requests.items()
        question = request["params"]["message"]
        params = params | {"inputResponses": {key: await self._decide(question)}}
        response = await self._at_least_once(lambda: self._request(method, params, can_repeat=True))
        if "result" in response:
            self._note_accepted(question)
        return response

    async def _follow_task(self, task_id):
        while "result" in (response := await self._request("tasks/get", {"taskId": task_id}, can_repeat=True)):
            task = response["result"]
            if task["status"] == "input_required":
                await self._answer("tasks/update", {"taskId": task_id}, task["inputRequests"])
            elif task["status"] != "working":
                return {"result": task["result"]} if "result" in task else {"error": task.get("error", {"code": 0})}
            await asyncio.sleep(_POLL_SECONDS)
        return response

    async def _call_with_handle(self, params):
        while True:
            if self._handle is None:
                opened = await self._request("tools/call", {"name": "open_session", "arguments": {}}, can_repeat=True)
                if "error" in opened:
                    return opened
                self._handle = opened["result"]["structuredContent"]
            response = await self._request("tools/call", params | {"arguments": params["arguments"] | self._handle})
            if not response.get("result", {}).get("isError"):
                return response
            self._ledger.told_of_loss(self.conversation)
            self._handle = None


class LegacySoakClient(SoakClient):
    _session = None

    async def _open_session(self):
        client = {"name": "soak", "version": "1"}
        params = {"protocolVersion": "2025-11-25", "capabilities": self._capabilities, "clientInfo": client}
        while True:
            with contextlib.suppress(WrongReply):
                body = encode(id=0, method="initialize", params=params)
                async with self._http(b"POST", self._path, self._headers, body) as reply:
                    await reply.rest()
                if name := header(reply.head, b"mcp-session-id"):
                    self._session = b"%sMCP-Protocol-Version: 2025-11-25\r\nMcp-Session-Id: %s\r\n" % (
                        self._headers,
                        name,
                    )
                    await self._post(self._session, encode(method="notifications/initialized"))
                    return
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _post(self, session, body):
        """The status of a message that has no response, or None if the connection broke."""
        with contextlib.suppress(WrongReply):
            async with self._http(b"POST", self._path, session, body) as reply:
                await reply.rest()
            return reply.status
        return None

    async def _call_tool(self, params):
        if self._call.kind.feature != "task":
            return await self._request("tools/call", params)
        if "error" in (created := await self._request("tools/call", params | {"task": {}})):
            return created
        return await self._request("tasks/result", {"taskId": created["result"]["task"]["taskId"]}, can_repeat=True)

    async def _send(self, method, params):
        if self._session is None:
            await self._open_session()
        answering, is_over = [], asyncio.Event()
        try:
            response = await self._follow(method, params, answering, is_over)
            is_over.set()
            await asyncio.gather(*answering)
        finally:
            for task in answering:
                task.cancel()
        return response

    async def _follow(self, method, params, answering, is_over):
        """Reads a request's stream up to its response, and resumes it if it breaks after an event."""
        session, request_id, last_event, response = self._session, next(self._ids), None, None
        request = b"POST", self._path, session, encode(id=request_id, method=method, params=params)
        while True:
            with contextlib.suppress(WrongReply):
                async with self._http(*request) as reply:
                    while (data := await reply.next()) is not None:
                        if "method" not in (message := self._read(data)):
                            response = message
                        elif message["method"] == "elicitation/create" and self._is_current(message):
                            answering.append(asyncio.create_task(self._answer(session, message, is_over)))
            is_resumed, last_event = last_event is not None, reply.last_event_id or last_event
            if response is not None and _reason(response) == "unknown_session":
                self._ledger.told_of_loss(self.conversation)
                self._session = None
            if response is not None and response.get("id") not in (request_id, None):
                self._ledger.crossed(f"{self._call.tag} got the response to another request")
            # The refusal of a GET says nothing about the call itself.
            is_refused = is_resumed and response is not None and reply.status != 200
            if response is not None and not is_refused:
                return response
            if last_event is None or (is_refused and _reason(response) != "store_down"):
                return _BROKEN
            request, response = (b"GET", self._path, b"%sLast-Event-ID: %s\r\n" % (session, last_event)), None
            await asyncio.sleep(_PAUSE_SECONDS)

    def _is_current(self, request):
        return request["params"]["message"].startswith(f"{self._call.tag}/")

    async def _answer(self, session, request, is_over):
        question = request["params"]["message"]
        body = encode(id=request["id"], result=await self._decide(question))
        while not is_over.is_set():
            if await self._at_least_once(lambda: self._post(session, body)) == 202:
                self._note_accepted(question)
                return
            await asyncio.sleep(_PAUSE_SECONDS)
