"""A replica is cut from a real store just as it relays something, and its bytes arrive when the link heals."""

import time
from types import SimpleNamespace

import pytest

from gateway.cluster.dispatch import relay
from tests.behaviour.reviews.helpers import hitl
from tests.support.deployments import KEY, at
from tests.support.holding_relay import HoldingRelay
from tests.support.scripted_clients import accept, until
from tests.system.cluster.servers import legacy_server
from tests.system.cluster.stores import ask

SETTINGS = {"state_keys": KEY, "store.lease": 1.5, "store.timeout": 0.5, "review.access": "link"}


class Partition:
    """`owner` holds the calls, and `distant` reaches the store through a link that can be cut."""

    async def start(self, rig, redis):
        self.server, self._redis = await legacy_server(rig), redis
        self.server.fields = ["first"]
        self.link = await HoldingRelay(redis.port).start(rig.stack)
        self.distant = await rig.serve(self.server, SETTINGS | {"store.url": f"redis://127.0.0.1:{self.link.port}"})
        self.owner = await rig.serve(self.server, SETTINGS | {"store.url": redis.url, "store.timeout": 30})
        self.client = at(await rig.legacy(url=self.owner.url), self.distant)
        assert (await self.client.call("echo")).text == "echo"  # the two now know each other's clocks
        return self

    async def during(self, request):
        """Returns the response that the request gets while its relaying is held up, once the owner has had it."""
        self.link.cut_at, inbox = b"RPUSH", f"inbox:{self.owner.shared.replica}"
        response = await request
        assert b"RPUSH" in self.link.held_bytes
        queue = self.owner.cluster.relay._mailbox._queue(self.distant.shared.replica)
        received = queue.received
        self.link.heal()
        await until(lambda: queue.received > received and self.distant.cluster.records.store.is_up)
        await until(lambda: not ask(self._redis, "KEYS", f"mcp-era-gateway:{inbox}"))
        assert (await self.client.call("echo")).text == "echo"
        return response


@pytest.fixture
async def partition(rig, start_redis):
    return await Partition().start(rig, start_redis())


async def test_a_call_that_was_given_up_does_not_run_later(partition):
    reply = await partition.during(partition.client.call("echo"))
    assert reply.error["data"]["reason"] == "outcome_unknown"
    assert partition.server.runs == {"echo": 2}  # those before and after the partition


async def test_a_retry_that_was_given_up_leaves_its_question_open(rig, partition):
    asked = await rig.modern(url=partition.owner.url).call("approve")
    client = rig.modern(url=partition.distant.url)
    assert (await partition.during(client.retry(asked, {"first": accept(first="a")}))).status == 503
    assert (await client.retry(asked, {"first": {"action": "decline"}})).text == "decline"


async def test_an_answer_that_was_given_up_leaves_its_question_open(rig, partition):
    client = await rig.legacy(url=partition.owner.url)
    call = await client.open("tools/call", {"name": "approve"})
    question, client = await call.next(), at(client, partition.distant)
    assert (await partition.during(client.answer(question, accept(first="a")))).status in (502, 503)
    assert (await client.answer(question, {"action": "decline"})).status == 202
    assert (await call.end()).text == "decline"


async def test_a_pages_approval_that_was_given_up_leaves_its_question_open(rig, partition, monkeypatch):
    case = hitl(await rig.modern({}, url=partition.owner.url).call("approve"))
    url = case["review_url"].replace(str(partition.owner.address), str(partition.distant.address))
    link, send = partition.link, partition.distant.cluster.relay._mailbox.send

    def cut_at_the_answer(peer, frame, size=0):  # the page looks at the case first
        if frame["is"] == "request":
            link.cut_at = b"RPUSH" if frame["message"].get("do") == "answer" else None
        return send(peer, frame, size)

    monkeypatch.setattr(partition.distant.cluster.relay._mailbox, "send", cut_at_the_answer)
    response = await partition.during(rig.http.post(url, data={"number": 1, "action": "accept", "field0": "a"}))
    assert response.status >= 500 and not partition.server.answers()
    monkeypatch.undo()
    await rig.http.post(url, data={"number": 1, "action": "decline"})
    await until(partition.server.answers)
    assert [answer.message["result"]["action"] for answer in partition.server.answers()] == ["decline"]


@pytest.mark.parametrize("era", ["modern", "legacy"])
@pytest.mark.parametrize("state", ["auto", "none"])
async def test_an_owner_that_may_have_been_replaced_builds_no_state_that_would_be_lost(rig, replicas, era, state):
    server = await legacy_server(rig)
    a, b = await replicas.start(server, settings={"sessions.state": state})
    client = rig.modern(url=a.url) if era == "modern" else await rig.legacy(url=a.url)
    assert (await client.call("echo")).text == "echo"
    await replicas.cut_off(a)
    a.cluster.membership.renewed_at -= a.cluster.membership.lease
    await at(client, b).call("echo")  # it is told that its state is lost, and starts again
    reply = await at(client, a).call("echo")
    assert reply.text == "echo" if state == "none" else reply.error["data"]["reason"] == "store_down"
    await replicas.reconnect(a)
    assert (await at(client, a).call("echo")).text == "echo"


@pytest.mark.parametrize("skew", [-86_400, 86_400])
async def test_a_deadline_is_on_the_receivers_clock(replicas, rig, monkeypatch, skew):
    [gateway] = await replicas.start(await legacy_server(rig), 1)
    mailbox, now = gateway.cluster.relay._mailbox, time.monotonic()
    monkeypatch.setattr(relay, "time", SimpleNamespace(monotonic=lambda: now))
    assert mailbox.deadline_at("other", 3) == 0
    mailbox._unpack({"from": "other", "number": 1, "frames": [], "clock": now + skew})
    now += 10
    assert now + skew + 2.9 < mailbox.deadline_at("other", 3) < now + skew + 3
