"""A client that makes one call after another, commits the planned faults, and checks all that it is sent."""

import asyncio
import itertools

from benchmarks.soak.ledger import SECRET, TAG
from benchmarks.soak.plan import plan_call
from gateway.core.exchange.question import META_CANDIDATES
from tests.support.scripted_clients import META, LegacyClient, ModernClient, accept

USERS = 8
HUNG_SECONDS = 30
LEFT = "left by its client"


class Worker:
    """Several workers are the same user, and all their modern requests have the id 1."""

    def __init__(self, number, http, base_url, ledger):
        self._number, self._http, self._base_url, self._ledger = number, http, base_url, ledger
        self._user = f"user{number % USERS}"
        self._sessions, self._words = {}, itertools.count()

    async def work(self, seed, numbers):
        ledger = self._ledger
        for number in numbers:
            self._tag = f"tag-{self._number}-{number}"
            self._plan = plan = plan_call(seed, number, self._tag, self._user)
            self._params = {"name": "work", "arguments": plan.arguments}
            try:
                async with asyncio.timeout(HUNG_SECONDS):
                    ending = await (self._call_as_modern() if plan.era == "modern" else self._call_as_legacy(number))
            except TimeoutError:
                ledger.hung.append(plan)
                ending = "hung"
            ledger.faults.update(plan.faults)
            ledger.endings[ending] += 1
            if not plan.faults:
                ledger.sound_endings[ending] += 1

    def _client(self, kind, user):
        url = f"{self._base_url}/{self._plan.route}/mcp"
        return kind(self._http, url, headers={"Authorization": f"Bearer {SECRET}-{user}"})

    def _approval(self, question, *, is_meant=True):
        """It repeats the question's tag, since a call may carry the question of another."""
        tag = TAG.search(question["params"]["message"].encode())[0].decode()
        word = f"{SECRET}-{tag}-word{self._number}.{next(self._words)}"
        if is_meant:
            self._ledger.given.add(word)
        return accept(answer=word)

    async def _next(self, reply):
        if (message := await reply.next()) is None:
            return None
        # A legacy session's questions and log lines may come on any of its streams.
        is_loose = self._plan.era == "legacy" and message.get("method") in (
            "elicitation/create",
            "notifications/message",
        )
        # One user's modern calls are one conversation, whose server does not say which of them a log line is for.
        # A question from there may go to another of them too, but only if it names the calls that may have asked it.
        is_loose_in_session = message.get("method") == "notifications/message" or META_CANDIDATES.encode() in reply.raw
        is_shared = self._plan.era == "modern" and is_loose_in_session
        for found in TAG.finditer(reply.raw):
            if is_shared and int(found[1]) % USERS == self._number % USERS:
                continue
            if int(found[1]) != self._number or (found[0].decode() != self._tag and not is_loose):
                self._ledger.misrouted.append(f"{self._tag} got {reply.raw[:200]} in {self._plan}")
        return message

    def _ending(self, response):
        if response is None or "method" in response:
            self._ledger.hung.append(f"the stream ended with no response: {self._plan}")
            return "hung"
        if "error" in response:
            return response["error"].get("data", {}).get("reason", f"error {response['error']['code']}")
        result, arguments = response["result"], self._plan.arguments
        if result.get("isError"):
            return "not approved"
        expected = {"number": arguments["number"], "padding": "x" * arguments["size"]}
        if result.get("structuredContent") != expected or result["content"][0]["text"] != self._tag:
            self._ledger.altered.append(self._plan)
        return "result"

    async def _request(self, client, more=None, *, hang_up=False):
        """A modern request's response."""
        meta = {"progressToken": 1, f"{META}logLevel": "info"}
        reply = await client.open("tools/call", self._params | (more or {}), request_id=1, meta=meta)
        if hang_up:
            reply.hang_up()
            return None
        while await self._next(reply) is not None:
            pass
        return reply.messages[-1] if reply.messages else None

    async def _call_as_modern(self):
        client, fault = self._client(ModernClient, self._user), self._plan.client_fault
        response = await self._request(client, hang_up=fault == "hangs up")
        while response and (asked := response.get("result", {})).get("resultType") == "input_required":
            if fault == "never answers":
                return LEFT

            def retry(asked=asked, **options):
                answers = {key: self._approval(question, **options) for key, question in asked["inputRequests"].items()}
                return {"requestState": asked["requestState"], "inputResponses": answers}

            if fault == "has its state stolen":
                await self._try_in_vain(self._client(ModernClient, "thief"), retry(is_meant=False))
            more = retry()
            copies = 2 if fault == "sends its answer twice" else 1
            response, *_ = await asyncio.gather(*(self._request(client, more) for _ in range(copies)))
            if fault == "changes its answer" and response and "result" in response:
                await self._try_in_vain(client, retry(is_meant=False))
        return LEFT if fault == "hangs up" else self._ending(response)

    async def _try_in_vain(self, client, more):
        if "error" not in await self._request(client, more):
            self._ledger.wrongly_taken.append(self._plan)

    async def _open_in_session(self, request_id):
        route = self._plan.route
        if self._plan.client_fault == "abandons its session":
            self._sessions.pop(route, None)
        while True:
            if (client := self._sessions.get(route)) is None:
                client = await self._client(LegacyClient, self._user).initialize()
                if "Mcp-Session-Id" not in client.headers:
                    return client, None
                await client.request("logging/setLevel", {"level": "info"})
                self._sessions[route] = client
            meta = {"progressToken": request_id}
            reply = await client.open("tools/call", self._params, request_id=request_id, meta=meta)
            if reply.status != 404:
                return client, reply
            await reply.end()
            del self._sessions[route]  # it expired

    async def _call_as_legacy(self, request_id):
        fault = self._plan.client_fault
        client, reply = await self._open_in_session(request_id)
        if reply is None:
            return self._ending(client.greeting.messages[-1])
        if fault == "hangs up":
            reply.hang_up()
            return LEFT
        if fault == "cancels":
            await client.notify("notifications/cancelled", {"requestId": request_id})
        while (message := await self._next(reply)) is not None and "method" in message:
            if message["method"] == "elicitation/create" and message["params"]["message"] == self._tag:
                if fault == "never answers":
                    reply.hang_up()
                    return LEFT
                await self._answer(client, message)
            if fault == "resumes its stream":
                reply.hang_up()
                reply, fault = await client.stream(reply.last_event_id), None
        await reply.end()
        return LEFT if fault == "cancels" else self._ending(message)

    async def _answer(self, client, question):
        fault, approval = self._plan.client_fault, self._approval(question)
        await asyncio.gather(
            *(client.answer(question, approval) for _ in range(1 + (fault == "sends its answer twice")))
        )
        if fault == "changes its answer":
            await client.answer(question, self._approval(question, is_meant=False))
