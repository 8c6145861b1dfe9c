"""Questions and log lines that name no call, from a real TypeScript server to official clients, by default."""

import asyncio
import contextlib
import json
from collections import Counter

import httpx2
import mcp
import pytest
from mcp import types
from mcp.client.streamable_http import streamable_http_client

from gateway.core.clock import Clock
from tests.behaviour.reviews.helpers import Page
from tests.support.clients import MODERN_CLIENTS, call, run_client
from tests.support.peers import node_script
from tests.support.processes import free_port

SERVER = "ts1_questions_server.mjs"
ASKED_FOR = "The server asked this for one of these calls:"


class Person:
    """Answers each question with its own first line, in the client's form or on the review page."""

    def __init__(self, rig):
        self.rig, self.client, self.seen = rig, None, []

    def answer(self, message):
        self.seen.append(message)
        return f"yes to {message.splitlines()[0]}"

    async def fill_in(self, context, params):
        return types.ElicitResult(action="accept", content={"answer": self.answer(params.message)})

    async def call(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        while result.is_error and "human_input_required" in result.content[-1].text:
            case = json.loads(result.content[-1].text)["hitl"]
            page = await Page.open(self.rig.http, case["review_url"])
            if "number" in page.hidden:
                await page.press(field0=self.answer(case["prompt"]))
            result = await self.client.call_tool("await_review", {"case_id": case["case_id"]})
        return result.content[0].text

    async def approve_all(self, count, **arguments):
        labels = [f"call {number}" for number in range(count)]
        results = await asyncio.gather(*(self.call("approve", label=label, **arguments) for label in labels))
        assert results == [f"{label}: yes to {label}" for label in labels]
        assert Counter(message.splitlines()[0] for message in self.seen) == Counter(labels)


@pytest.fixture(params=["directly", "modern", "legacy", "modern with reviews", "legacy with reviews"])
def connect(request, rig):
    @contextlib.asynccontextmanager
    async def connected():
        person, command, has_reviews = Person(rig), node_script(SERVER), "reviews" in request.param
        if request.param == "directly":
            address = mcp.StdioServerParameters(command=command[0], args=command[1:])
        else:
            gateway = await rig.serve(command, {"review.access": "link"} if has_reviews else {}, clock=Clock())
            # By default this client has 100 connections, where on stdio it has no limit.
            http = httpx2.AsyncClient(limits=httpx2.Limits(max_connections=None), timeout=60)
            address = streamable_http_client(
                gateway.url_of("default"), http_client=await rig.stack.enter_async_context(http)
            )
        mode = "2026-07-28" if "modern" in request.param else "legacy"
        forms = {} if has_reviews else {"elicitation_callback": person.fill_in}
        async with asyncio.timeout(60), mcp.Client(address, mode=mode, **forms) as person.client:
            person.sees_candidates = request.param not in ("directly", "legacy")
            yield person

    return connected


async def test_an_approval_beside_a_long_call(connect):
    async with connect() as person:
        long_call = asyncio.create_task(person.call("write"))
        await person.call("started", count=1)
        await person.approve_all(1)
        assert not long_call.done()
        await person.call("release")
        assert await long_call == "written"
    assert person.seen == [f'call 0\n\n{ASKED_FOR} "write", "approve".' if person.sees_candidates else "call 0"]


@pytest.mark.parametrize("count", [2, 200])
async def test_parallel_calls_that_ask_late(connect, count):
    async with connect() as person:
        await person.approve_all(count, after=1.5, among=count)
    # The last question may find that all the other calls have ended.
    assert (ASKED_FOR in person.seen[0]) == person.sees_candidates


async def test_an_approval_just_after_a_cancel(connect):
    async with connect() as person:
        cancelled = asyncio.create_task(person.call("write"))
        await person.call("started", count=1)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        await person.approve_all(1)


async def test_four_writes_run_side_by_side_after_an_approval(connect):
    async with connect() as person:
        await person.approve_all(1)
        writes = asyncio.gather(*(person.call("write") for _ in range(4)))
        await person.call("started", count=5)  # no write ends before this, so none has waited for another
        await person.call("release")
        assert await writes == 4 * ["written"]
    assert person.seen == ["call 0"]


@pytest.mark.parametrize("client", MODERN_CLIENTS)
def test_log_lines_just_before_a_result_arrive(start_process, start_gateway, client):
    port = free_port()
    start_process(node_script(SERVER, port)).wait_listening(port)
    gateway = start_gateway("--upstream", f"http://127.0.0.1:{port}/mcp")
    seen = run_client(client, gateway.url, *30 * [call("log")], log_level="info")
    assert [line["data"] for line in seen.notified("notifications/message")] == 30 * [0, 1, 2, 3, 4]
