"""A whole cut-over of a real gateway process, between real servers, under the official client in both eras."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import sys
from collections import Counter, defaultdict
from pathlib import Path

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult

from tests.support.peers import peer_program
from tests.support.processes import free_port
from tests.support.scripted_clients import until

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
REVISIONS = {"modern": "2026-07-28", "legacy": "2025-11-25"}
# A legacy client's session has a random id, so which of them are in a share is a matter of chance.
CLIENTS_PER_ERA = 4
SHADOW = {"shadow": "read_only"}
ONE_TOOL = {"match": {"tool": "refund"}, "candidate": True}


class Customer:
    """One conversation. It calls without pause, and leaves an approval waiting over each change."""

    def __init__(self, era, number):
        self.era, self.name = era, f"{era}{number}"
        self.results, self.times_told = [], 0
        self._numbers = itertools.count()
        self._asked, self._approved = defaultdict(asyncio.Event), defaultdict(asyncio.Event)

    async def connect(self, stack, url):
        http = httpx2.AsyncClient(headers={"X-Chat": self.name}, timeout=60, trust_env=False)
        transport = streamable_http_client(url, http_client=await stack.enter_async_context(http))
        mode = "legacy" if self.era == "legacy" else REVISIONS["modern"]
        self._client = await stack.enter_async_context(Client(transport, mode=mode, elicitation_callback=self._answer))
        assert self._client.protocol_version == REVISIONS[self.era]

    async def _answer(self, context, params):
        self._asked[params.message].set()
        if params.message.endswith("waits"):
            await self._approved[params.message].wait()
        return ElicitResult(action="accept", content={"approved": True})

    async def call(self, tool, label):
        result = await self._client.call_tool(tool, {"label": label})
        if result.is_error and "moved the conversation to another server" in result.content[0].text:
            self.times_told += 1
            result = await self._client.call_tool(tool, {"label": label})  # the ledger shows that it runs only once
        assert not result.is_error, result
        assert result.content[0].text.endswith(f"ed {label}")
        self.results.append(result.content[0].text)

    async def keep_calling(self, stop):
        for tool in itertools.cycle(["price", "order", "refund"]):
            await self.call(tool, f"{self.name}.{next(self._numbers)}")
            if stop.is_set():
                return

    async def leave_approval_waiting(self, step):
        """Returns a function that approves it."""
        label = f"{self.name}.{step}.waits"
        refund = asyncio.create_task(self.call("refund", label))
        await until(lambda: self._asked[label].is_set() or refund.done())

        async def approve():
            self._approved[label].set()
            await refund

        return approve


async def test_live_traffic_moves_to_a_port_and_back(start_process, start_gateway, tmp_path):
    ledger, config, rules = (tmp_path / name for name in ("ledger", "gateway.yaml", "rules.yaml"))
    urls = []
    for python, script in ((peer_program("mcp1"), "shop_v1.py"), (sys.executable, "shop_v2.py")):
        start_process([python, HERE / script, port := free_port(), ledger], port=port)
        urls.append(f"http://127.0.0.1:{port}/mcp")
    old = {"upstream": urls[0], "sessions": {"conversation_header": "X-Chat"}, "watch_config": False}
    old["rules"] = rules.name
    port = {"url": urls[1], "era": "modern"}
    both = old | {"candidate": port}
    steps = {
        "shadow": (both, [SHADOW]),
        "tool": (both, [SHADOW, ONE_TOOL]),
        "half": (both, [SHADOW, {"candidate": "50%"}]),
        "all": (both, [SHADOW, {"candidate": True}]),
        "back": (both, [SHADOW, {"candidate": True}, {"candidate": False}]),
        "finished": (old | {"upstream": port}, []),
        "undone": (old, []),
    }
    config.write_text(json.dumps(old))
    rules.write_text(json.dumps({"rules": []}))
    gateway = start_gateway("--config", config)
    customers = [Customer(era, number) for era in REVISIONS for number in range(CLIENTS_PER_ERA)]

    async def for_all(work):
        return await asyncio.gather(*map(work, customers))

    async def change(step, number):
        config.write_text(json.dumps(steps[step][0]))
        rules.write_text(json.dumps({"rules": steps[step][1]}))
        os.kill(gateway.pid, signal.SIGHUP)
        await until(lambda: gateway.logs().count("config_reloaded") == number)

    async with contextlib.AsyncExitStack() as stack:
        for customer in customers:
            await customer.connect(stack, gateway.url)
        stop = asyncio.Event()
        traffic = [asyncio.create_task(customer.keep_calling(stop)) for customer in customers]
        for number, (before, step) in enumerate(itertools.pairwise(["start", *steps]), 1):
            approvals = await for_all(lambda customer, before=before: customer.leave_approval_waiting(before))
            await change(step, number)
            for tool in ("order", "price"):
                await for_all(lambda each, tool=tool, step=step: each.call(tool, f"{each.name}.{step}"))
            await asyncio.gather(*(approve() for approve in approvals))
            if step == "shadow":
                await until(lambda: "new priced" in ledger.read_text())
        stop.set()
        await asyncio.gather(*traffic)

    servers = defaultdict(list)
    for line in ledger.read_text().splitlines():
        server, _, deed = line.partition(" ")
        servers[deed].append(server)
    # Everything that a client was told was done, and nothing else. Only a shadow repeats anything.
    results = Counter(result for customer in customers for result in customer.results)
    assert results == Counter(deed for deed in servers if not deed.startswith("asked"))
    for deed, ran_on in servers.items():
        assert len(ran_on) == 1 or (deed.startswith("priced") and ran_on == ["old", "new"]), deed
        if deed.startswith("asked"):
            assert servers[deed.replace("asked", "refunded")] == ran_on, deed

    def reached(deed, *, era=None):
        return {servers[deed.format(each.name)][0] for each in customers if era in (None, each.era)}

    orders = {"shadow": "old", "tool": "old", "all": "new", "back": "old", "finished": "new", "undone": "old"}
    refunds = {"start": "old", "shadow": "old", "tool": "new", "all": "new", "back": "old", "finished": "new"}
    assert {step: reached(f"ordered {{}}.{step}") for step in orders} == {step: {orders[step]} for step in orders}
    assert {step: reached(f"refunded {{}}.{step}.waits") for step in refunds} == {s: {refunds[s]} for s in refunds}
    # Each leaves the old server twice, and is told in the one or two calls that it has then sent.
    assert all(2 <= customer.times_told <= 4 for customer in customers), [each.times_told for each in customers]
    assert reached("ordered {}.half", era="modern") == {"old", "new"}
    for customer in customers:
        assert servers[f"ordered {customer.name}.half"] == servers[f"refunded {customer.name}.half.waits"]
    assert gateway.metric("mcp_gateway_shadow_calls_total", result="same") > 0
    assert gateway.metric("mcp_gateway_shadow_calls_total", result="different") == 0
    assert not [line for line in gateway.log_records() if line["level"] == "error"]
