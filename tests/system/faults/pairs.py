"""A client of either era, the gateway, and a server of either era on any transport."""

import asyncio
import itertools

import pytest

from tests.support.scripted_clients import ModernClient, accept, until
from tests.support.scripted_server import form, text
from tests.system.faults.servers import UPSTREAMS, start_server

ERAS = ("modern", "legacy")
LEGACY_UPSTREAMS = UPSTREAMS[:3]
HTTP_UPSTREAMS = ("legacy-http", "modern-http")
STDIO_UPSTREAMS = ("legacy-stdio", "modern-stdio")


def across(upstreams=UPSTREAMS, eras=ERAS):
    """Gives a test the `pair` fixture for each era of client and each of these upstreams."""
    pairs = list(itertools.product(eras, upstreams))
    return pytest.mark.parametrize(
        "pair", pairs, ids=[f"{era}_to_{upstream}" for era, upstream in pairs], indirect=True
    )


async def forever():
    await asyncio.Event().wait()


def reason(reply):
    return reply.error["data"]["reason"]


async def echo_once_told(client):
    """After a legacy server has lost its session, the client is told so first, and sends the call again."""
    reply = await client.call("echo")
    return await client.call("echo") if "state is gone" in reply.text else reply


class Pair:
    """The server has the tools `echo`, `stall` and `approve`. Script it further, then `start`."""

    def __init__(self, rig, era, server):
        self.rig, self.era, self.server = rig, era, server
        self.stalled = []
        server.tools |= {"echo": self._echo, "stall": self._stall, "approve": self._approve}

    @classmethod
    async def create(cls, rig, era, upstream):
        server = await start_server(upstream)
        rig.stack.push_async_callback(server.close)
        return cls(rig, era, server)

    async def start(self, settings=None, target=None):
        await self.rig.serve(target or self.server.target, settings)
        return await self.client()

    async def client(self, user=None):
        headers = {"Authorization": f"Bearer {user}"} if user else None
        return self.rig.modern(headers=headers) if self.era == "modern" else await self.rig.legacy(headers=headers)

    async def _echo(self, turn):
        return text(turn.arguments.get("say", "hello"), structuredContent=turn.arguments)

    async def _stall(self, turn):
        """Reports progress once, and ends when the test sets `turn.go`."""
        turn.go = asyncio.Event()
        self.stalled.append(turn)
        await self.progress(turn, 0)
        await turn.go.wait()
        return text(turn.arguments.get("say", "done"))

    async def _approve(self, turn):
        if self.server.era == "legacy":
            answer = (await turn.ask("elicitation/create", form(), on_get=turn.arguments.get("on_get")))["result"]
        elif (answer := turn.params.get("inputResponses", {}).get("answer")) is None:
            question = {"method": "elicitation/create", "params": form()}
            return {"resultType": "input_required", "inputRequests": {"answer": question}, "requestState": "own"}
        return text(answer.get("content", {}).get("answer", answer["action"]))

    async def progress(self, turn, step):
        await turn.notify(
            "notifications/progress", {"progressToken": turn.params["_meta"]["progressToken"], "progress": step}
        )

    async def stall(self, client, say="done", token="p", **options):
        """The open reply of a call that the server is working on, and the server's turn."""
        count = len(self.stalled)
        params = {"name": "stall", "arguments": {"say": say}}
        reply = await client.open("tools/call", params, meta={"progressToken": token}, **options)
        assert (await reply.next()).get("method") == "notifications/progress", reply.messages
        return reply, self.stalled[count]

    async def ask(self, client, **arguments):
        """Calls `approve` until its question has come. Returns what answers it and gives the final reply."""
        if isinstance(client, ModernClient):
            asked = await client.call("approve", arguments)
            assert list(asked.result["inputRequests"]) == ["answer"]
            return lambda word: client.retry(asked, {"answer": accept(answer=word)})
        reply = await client.open("tools/call", {"name": "approve", "arguments": arguments})
        question = await reply.next()
        assert question.get("method") == "elicitation/create", question

        async def answer(word):
            await client.answer(question, accept(answer=word))
            return await reply.end()

        return answer

    async def wait_for_timer(self, delay):
        await until(lambda: self.rig.clock.has_timer(delay))


async def check_readiness(pair):
    """Before any call, it makes the gateway probe a child."""
    return await pair.rig.gateway.routes["default"].is_ready()
