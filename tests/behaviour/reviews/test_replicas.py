"""Any replica serves the page, `await_review`, the App's answer and the same call sent again."""

import asyncio

import pytest
from yarl import URL

from gateway.cluster.store.base import StoreDown
from tests.behaviour.reviews.helpers import (
    APPS_AND_NO_FORMS,
    LEGACY,
    VIEW,
    Page,
    answers,
    asking_server,
    await_review,
    client_of,
    decide,
    details,
    hitl,
)
from tests.support.memory_store import MemoryStore
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import MODERN

SETTINGS = {"review.access": "link"}


class StoreThatFailsReviews(MemoryStore):
    async def get(self, key, *more):
        if key.startswith("review:"):
            raise StoreDown
        return await super().get(key, *more)

    async def put(self, key, *more):
        if key.startswith("review:"):
            raise StoreDown
        return await super().put(key, *more)


def at(gateway, link):
    return str(URL(link).with_port(gateway.address.port))


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
@pytest.mark.parametrize("era", ["2025-03-26", MODERN])
async def test_each_step_on_another_replica(rig, start_replicas, era, revision):
    server = await asking_server(rig, revision)
    first, second, third = await start_replicas(server, 3, SETTINGS)
    arguments = {"ask": ["form"], "amount": 2**70}
    case = hitl(await (client := await client_of(rig, era, url=first.url)).call("deploy", arguments))
    client.url = second.url
    assert hitl(await client.call("deploy", arguments))["case_id"] == case["case_id"]
    waiting = asyncio.create_task(await_review(client, case))
    await until(lambda: rig.clock.has_timer(50))

    page = await Page.open(rig.http, at(third, case["review_url"]))
    assert str(2**70) in page.text
    assert "Accepted." in (await page.press(field0="yes", at=at(second, case["review_url"]))).text
    assert (await page.press(field0="no")).status == 409
    assert answers(await waiting) == [accept(answer="yes")]
    assert server.runs["deploy"] == (1 if revision == LEGACY else 2)


async def test_the_app_and_sampling_through_another_replica(rig, start_replicas):
    first, second = await start_replicas(await asking_server(rig), 2, SETTINGS)
    client = await client_of(rig, MODERN, APPS_AND_NO_FORMS | {"sampling": {}}, url=first.url)
    case = hitl(await client.call("deploy", {"ask": ["form", "sample"]}))
    client.url = second.url
    view = (await await_review(client, case)).result["_meta"][VIEW]
    given = {"case_id": case["case_id"], "key": view["key"], "number": view["number"]} | accept(answer="yes")
    assert (await client.call("answer_review", given)).result["isError"] is False
    asked = await await_review(client, case)
    sampled = {"role": "assistant", "content": {"type": "text", "text": "hi"}, "model": "m"}
    done = await client.retry(asked, dict.fromkeys(asked.result["inputRequests"], sampled))
    assert answers(done) == [accept(answer="yes"), sampled]


async def test_a_stopped_replicas_review_says_so_and_approves_nothing(rig, start_replicas):
    server = await asking_server(rig)
    first, second = await start_replicas(server, 2, SETTINGS)
    case = hitl(await (client := await client_of(rig, url=first.url)).call("deploy", {"ask": ["form"]}))
    page = await Page.open(rig.http, case["review_url"])
    await first.close()
    client.url = second.url
    assert (await page.press(field0="yes", at=at(second, case["review_url"]))).status == 409
    assert details(await await_review(client, case))["reason"] == "outcome_unknown"
    assert [item.message["result"] for item in server.answers()] == [{"action": "cancel"}]


async def test_a_review_on_one_replica_needs_no_store(rig, start_replicas):
    await start_replicas(await asking_server(rig), 1, SETTINGS, StoreThatFailsReviews())
    case = hitl(await (client := await client_of(rig)).call("deploy", {"ask": ["form"]}))
    await decide(rig, case["review_url"], field0="yes")
    assert answers(await await_review(client, case)) == [accept(answer="yes")]
