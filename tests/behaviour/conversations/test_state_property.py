"""A seeded mix of connections, chats, keys, restarts, evictions, cancels, parallel calls and questions.

Each client leaves its name in the server's session, and knows what it expects to find there. No call may find another
client's name, or miss its own before the client has been told.
"""

import asyncio
import itertools
import random
from collections import Counter

import pytest

from tests.behaviour.bridging.helpers import ALICE, BOB, ELICIT, PROGRESS, said
from tests.behaviour.conversations.helpers import connected, restart
from tests.support.scripted_clients import PATIENCE_SECONDS, accept
from tests.support.scripted_server import form, text

KINDS = ("cookie", "pinned", "chat", "handle", "script", "legacy")
STEPS = 70


async def marking_server(rig):
    server = await rig.server()
    server.answered = Counter()

    @server.tool
    async def mark(turn):
        found = sorted(turn.session.state)
        turn.session.state[turn.arguments["name"]] = True
        if turn.arguments.get("hangs"):
            await turn.notify(PROGRESS, {"progressToken": turn.params["_meta"]["progressToken"], "progress": 0})
            await asyncio.Event().wait()
        if (label := turn.arguments.get("asks")) is not None:
            answer = said(await turn.ask(ELICIT, form(label), on_get=turn.arguments["loosely"]))
            server.answered[label, answer] += 1
        return text(",".join(found))

    return server


class User:
    """One conversation, as its client believes it to be."""

    def __init__(self, name, kind, client, asked):
        self.name, self.kind, self.client, self.asked = name, kind, client, asked
        self.has_state, self.handle = False, {}
        self.meta = {"threadId": name} if kind == "chat" else {}

    async def prepare(self):
        if self.kind == "handle" and not self.handle:
            self.handle = (await self.client.call("open_session")).result["structuredContent"]

    async def call(self, **more):
        reply = await self.client.call("mark", {"name": self.name} | self.handle | more, meta=self.meta)
        if self.kind == "pinned" and "Set-Cookie" in reply.headers:
            self.client.headers["Cookie"] = reply.headers["Set-Cookie"].partition(";")[0]
        while reply.messages[-1].get("result", {}).get("resultType") == "input_required":
            labels = {key: each["params"]["message"].split()[0] for key, each in reply.result["inputRequests"].items()}
            self.asked.update(labels.values())
            reply = await self.client.retry(reply, {key: accept(answer=label) for key, label in labels.items()})
        return reply

    def judge(self, replies):
        """The replies are to calls that were sent together, so none of them was sent after the client was told."""
        expects_state, endings = self.has_state, Counter()
        for reply in replies:
            if reply.result.get("isError"):
                assert "not run" in reply.text
                endings["refused" if "Several clients" in reply.text else "told"] += 1
                continue
            found, *notes = [block["text"] for block in reply.result["content"]]
            assert found in ("", self.name), f"{self.name} saw the state of {found}"
            assert found or notes or not expects_state, f"{self.name} ran without its state, and was not told"
            endings["not kept" if notes and self.kind != "pinned" else "ran"] += 1
        if endings["told"]:
            self.has_state, self.handle = False, {}
        elif endings["ran"]:
            self.has_state = True
        return endings


async def new_user(rig, chance, name, asked):
    kind, headers = chance.choice(KINDS), chance.choice([ALICE, BOB, None])
    if kind == "legacy":
        return User(name, kind, await rig.legacy(headers=headers), asked)
    if kind == "cookie":
        return User(name, kind, await connected(rig, headers=headers), asked)
    # A client that skips discovery cannot be told from a script with the same key, so it has a key of its own.
    client = rig.modern(headers=headers and {"Authorization": f"Bearer {name}"} if kind == "pinned" else headers)
    if kind != "pinned":
        await client.request("server/discover")
    return User(name, kind, client, asked)


async def with_time_passing(rig, calls):
    """A question that several calls may have asked is held for a second."""
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not (await asyncio.wait([calls], timeout=0.1))[0]:
            await rig.clock.advance(0.5)
    return calls.result()


@pytest.mark.parametrize("seed", range(4))
async def test_no_call_sees_anothers_state_or_runs_without_its_own_untold(rig, seed):
    chance, server = random.Random(seed), await marking_server(rig)
    await rig.serve(server, {"public_url": "https://mcp.example", "sessions.max_total": 5, "sessions.turn_wait": 0})
    users, asked, endings, labels = [], Counter(), Counter(), (f"q{n}" for n in itertools.count())
    for step in range(STEPS):
        action = chance.choices(["connect", "call", "parallel", "cancel", "restart"], [3, 6, 4, 1, 1])[0]
        if action == "connect" or not users:
            users.append(await new_user(rig, chance, f"user-{step}", asked))
            continue
        if action == "restart":
            await restart(server)
            continue
        user = chance.choice(users[-7:])
        await user.prepare()
        if action == "cancel" and user.kind in ("cookie", "chat", "handle"):
            arguments = {"name": user.name, "hangs": True} | user.handle
            params, meta = {"name": "mark", "arguments": arguments}, user.meta | {"progressToken": 1}
            reply = await user.client.open("tools/call", params, meta=meta)
            first = await reply.next()
            reply.hang_up()
            if first.get("method") == PROGRESS:
                user.has_state = True
            else:
                assert first["result"]["isError"]
                user.has_state, user.handle = False, {}
            continue
        can_be_parallel = action == "parallel" and user.kind != "pinned"
        calls = [{} for _ in range(3 if can_be_parallel else 1)]
        for arguments in calls if user.kind != "legacy" else ():
            if chance.random() < 0.3:
                arguments |= {"asks": next(labels), "loosely": chance.random() < 0.5}
        replies = await with_time_passing(rig, asyncio.gather(*(user.call(**arguments) for arguments in calls)))
        if user.kind == "legacy" and any(reply.status == 404 for reply in replies):  # its session made way for another
            users.remove(user)
            continue
        endings += user.judge(replies)
    assert min(endings["ran"], endings["told"], len(asked)) > 0
    assert set(asked.values()) == {1}
    assert server.answered == {(label, label): 1 for label in asked}
