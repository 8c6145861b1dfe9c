"""Steady traffic over a store with uneven delays, while every replica is replaced in turn."""

import asyncio
import itertools
import json
import random
from collections import Counter

import aiohttp
import pytest

from tests.support.scripted_clients import accept, until
from tests.system.cluster.servers import legacy_server, modern_server

pytestmark = pytest.mark.slow

TOLD = "told that the state is gone"


class Balancer:
    """Stands in for an HTTP client. Like nginx, it tries another replica only if the connection was refused."""

    def __init__(self, http, gateways, rng):
        self.http, self.gateways, self.rng = http, gateways, rng

    def __getattr__(self, verb):
        async def send(_, **options):
            while True:
                try:
                    return await self.http.request(verb, self.rng.choice(self.gateways).url, **options)
                except aiohttp.ClientConnectorError:
                    continue

        return send


async def approve_as_modern(client, label):
    reply = await client.call("approve", {"label": label})
    if "state is gone" in json.dumps(reply.result):
        return TOLD
    for field in ("first", "second"):
        reply = await client.retry(reply, {field: accept(**{field: f"{field}-{label}"})})
    return reply.text


async def approve_as_legacy(client, label):
    reply = await client.open("tools/call", {"name": "approve", "arguments": {"label": label}})
    for field in ("first", "second"):
        question = await reply.next()
        if "state is gone" in json.dumps(question):
            return TOLD
        assert question.get("method") == "elicitation/create", question
        await client.answer(question, accept(**{field: f"{field}-{label}"}))
    return (await reply.end()).text


async def keep_listening(client):
    last_event = None
    while True:
        stream = await client.stream(last_event)
        assert stream.status == 200
        try:
            last_event = (await stream.end()).last_event_id
        finally:
            stream.hang_up()
        await asyncio.sleep(0.02)


@pytest.mark.parametrize(
    ("era", "make_server", "state"),
    [
        ("modern", legacy_server, "auto"),
        ("modern", legacy_server, "none"),
        ("legacy", modern_server, "auto"),
        ("legacy", legacy_server, "auto"),
        ("legacy", legacy_server, "none"),
    ],
)
async def test_nothing_fails_or_runs_twice_and_every_drain_ends_by_itself(rig, replicas, era, make_server, state):
    """The one exception is a call that is refused, and not run, because its conversation's state may be gone."""
    server, rng, gateways = await make_server(rig), random.Random(6), []
    labels, results = itertools.count(), {}

    async def add_replica():
        gateways.extend(await replicas.start(server, 1, {"sessions.state": state}))
        replicas.wires[gateways[-1]].latency = lambda: rng.choice([0, 0, 0.001, 0.005])

    async def replace_all():
        for gateway in list(gateways):
            target = len(results) + 10
            await until(lambda target=target: len(results) >= target)
            await gateway.drain()  # the clock stands still, so the grace period never ends
            gateways.remove(gateway)
            await add_replica()

    async def work(client):
        while not replacing.done():
            label = next(labels)
            results[label] = await (approve_as_legacy if era == "legacy" else approve_as_modern)(client, label)

    for _ in range(3):
        await add_replica()
    clients = [await rig.legacy(url=gateway.url) if era == "legacy" else rig.modern() for gateway in gateways]
    for client in clients:
        client.http = Balancer(rig.http, gateways, rng)
    async with asyncio.timeout(120), asyncio.TaskGroup() as group:
        replacing = group.create_task(replace_all())
        listening = [group.create_task(keep_listening(client)) for client in clients if era == "legacy"]
        await asyncio.wait([group.create_task(work(client)) for client in clients * 2])
        for task in listening:
            task.cancel()
    told = [results.pop(label) for label in list(results) if results[label] == TOLD]
    may_lose_state = state == "auto" and make_server is legacy_server
    # Each worker is told once at most for each of the three drains.
    assert 0 < len(told) <= 3 * len(clients * 2) if may_lose_state else not told
    assert results == {label: f"first-{label} second-{label}" for label in results}
    firsts = [call.message["params"] for call in server.got("tools/call")]
    runs = Counter(params["arguments"]["label"] for params in firsts if "requestState" not in params)
    assert runs == dict.fromkeys(results, 1)
    await until(lambda: not any(gateway.cluster.is_busy or gateway.cluster.relay._peers for gateway in gateways))
