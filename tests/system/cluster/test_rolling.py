"""Steady traffic over a store with uneven delays, while every replica is replaced in turn."""

import asyncio
import itertools
import random
from collections import Counter

import aiohttp
import pytest

from tests.support.scripted_clients import accept, until
from tests.system.cluster.servers import legacy_server, modern_server

pytestmark = pytest.mark.slow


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
    for field in ("first", "second"):
        reply = await client.retry(reply, {field: accept(**{field: f"{field}-{label}"})})
    return reply.text


async def approve_as_legacy(client, label):
    reply = await client.open("tools/call", {"name": "approve", "arguments": {"label": label}})
    for field in ("first", "second"):
        question = await reply.next()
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
    ("era", "make_server"), [("modern", legacy_server), ("legacy", modern_server), ("legacy", legacy_server)]
)
async def test_nothing_fails_or_runs_twice_and_every_drain_ends_by_itself(rig, replicas, era, make_server):
    server, rng, gateways = await make_server(rig), random.Random(6), []
    labels, results = itertools.count(), {}

    async def add_replica():
        gateways.extend(await replicas.start(server, 1, {"sessions.state": "none"}))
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
    assert results == {label: f"first-{label} second-{label}" for label in results}
    firsts = [call.message["params"] for call in server.got("tools/call")]
    runs = Counter(params["arguments"]["label"] for params in firsts if "requestState" not in params)
    assert runs == dict.fromkeys(results, 1)
    await until(lambda: not any(gateway.cluster.is_busy or gateway.cluster.relay._peers for gateway in gateways))
