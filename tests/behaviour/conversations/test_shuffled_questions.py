"""Seeded random calls, loose questions, answers and cancels on one session that several callers may share."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from gateway.core.exchange.faults import Fault
from gateway.core.exchange.question import META_CANDIDATES
from tests.behaviour.bridging.helpers import ALICE, BOB, CANCELLED, ELICIT, said, served
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import form, text

CALLERS = {"alice": ALICE, "bob": BOB}


@dataclass(eq=False)
class Job:
    """One call. The server runs it until `finish` is set, and a cancelled one until `stops_at`."""

    name: str
    caller: str
    tool: str
    finish: asyncio.Event = field(default_factory=asyncio.Event)
    request: asyncio.Task | None = None
    asking: asyncio.Task | None = None
    stops_at: float | None = None
    # The latest time at which the gateway may count it as a candidate.
    counts_until: float = float("inf")
    is_started: bool = False
    result: str | None = None

    @property
    def is_asking(self):
        return self.asking is not None and not self.asking.done()


@dataclass
class Asked:
    job: Job
    response: asyncio.Task
    # Why a refusal would be right, apart from a cancel of its own call.
    has_rival: bool


class World:
    def __init__(self, rig, server, seed, callers):
        self.rig, self.server, self.random, self.callers = rig, server, random.Random(seed), callers
        self.jobs, self.questions, self.shown, self.carried = {}, {}, Counter(), 0
        server.tools |= dict.fromkeys(("pay", "move", "look"), self._run)

    async def _run(self, turn):
        job = self.jobs[turn.arguments["job"]]
        job.is_started = True
        await job.finish.wait()
        return text(job.name)

    def _pick(self, is_suited):
        suited = [job for job in self.jobs.values() if is_suited(job)]
        return self.random.choice(suited) if suited else None

    def _runs(self, job):
        return not job.finish.is_set() and (job.stops_at is None or self.rig.clock.now() < job.stops_at)

    async def start(self):
        name, caller = f"job {len(self.jobs)}", self.random.choice(self.callers)
        job = self.jobs[name] = Job(name, caller, self.random.choice(("pay", "move", "look")))
        job.request = asyncio.create_task(self._call(job))
        await until(lambda: job.is_started)

    async def _call(self, job):
        params = {"name": job.tool, "arguments": {"job": job.name}}
        reply = await self.rig.modern(headers=CALLERS[job.caller]).open("tools/call", params)
        try:
            return await reply.end()
        finally:
            reply.hang_up()

    async def ask(self):
        if (job := self._pick(lambda job: self._runs(job) and not job.is_asking)) is not None:
            name, now = f"question {len(self.questions)}", self.rig.clock.now()
            job.asking = asyncio.create_task(self.server.sessions["s1"].ask(ELICIT, form(name)))
            has_rival = any(other.caller != job.caller and now <= other.counts_until for other in self.jobs.values())
            self.questions[name] = Asked(job, job.asking, has_rival)
            await asyncio.sleep(0)

    async def end(self):
        if (job := self._pick(lambda job: job.stops_at is None and self._runs(job) and not job.is_asking)) is not None:
            job.finish.set()
            job.counts_until = self.rig.clock.now() + 1

    async def cancel(self):
        """The client hangs up. A round that it has not read is lost, and that call then expires."""
        job = self._pick(lambda job: job.stops_at is None and self._runs(job) and not self.shown[job])
        if job is not None:
            calls = self.rig.gateway.routes["default"].endpoint.modern.calls.running
            (call,) = [call for call in calls if call.call.params["arguments"]["job"] == job.name]
            cancels = len(self.server.got(CANCELLED))
            job.request.cancel()
            job.stops_at, job.counts_until = self.rig.clock.now() + 2, self.rig.clock.now() + 10
            if await until(lambda: call.state.name in ("PARKED", "ENDED") and call.state.name) == "PARKED":
                call.interrupt("expired", Fault("expired", "Nobody answered."))
            await until(lambda: len(self.server.got(CANCELLED)) > cancels)

    async def answer(self):
        job = self._pick(lambda job: job.stops_at is None and job.result is None and job.request.done())
        if job is None:
            return
        reply, answers = job.request.result(), {}
        if "inputRequests" not in reply.result:
            job.result = reply.text
            return
        for key, question in reply.result["inputRequests"].items():
            name = question["params"]["message"].splitlines()[0]
            self._check_shown(self.questions[name].job, job, question["params"])
            self.shown.update([name, job])
            answers[key] = accept(answer=f"yes to {name}")
        job.request = asyncio.create_task(self.rig.modern(headers=CALLERS[job.caller]).retry(reply, answers))

    def _check_shown(self, asker, carrier, params):
        assert carrier.caller == asker.caller
        if (candidates := params.get("_meta", {}).get(META_CANDIDATES)) is None:
            assert carrier is asker
        else:
            self.carried += 1
            assert candidates["more"] or asker.tool in [call["name"] for call in candidates["calls"]]

    async def wait(self):
        await self.rig.clock.advance(self.random.choice((0.3, 1, 4)))

    async def play(self, steps):
        for move in (self.start, self.start, self.ask, self.settle):  # so that every seed has a doubtful question
            await move()
        await self.rig.clock.advance(1)
        await self.settle()
        moves = [self.start, self.ask, self.answer, self.wait, self.end, self.cancel]
        for _ in range(steps):
            await self.random.choices(moves, (3, 5, 5, 3, 3, 1))[0]()
            await self.settle()

    async def settle(self):
        for _ in range(2):
            await self.server.sessions["s1"].ask("ping")

    async def wind_down(self):
        for _ in range(500):
            if all(job.result is not None or job.stops_at is not None for job in self.jobs.values()):
                return
            for move in (self.answer, self.end, self.settle, self.wait):
                await move()
        pytest.fail("a call never ended")


@pytest.mark.parametrize("callers", [["alice"], ["alice", "alice", "alice", "bob"]], ids=["one caller", "two"])
@pytest.mark.parametrize("seed", range(8))
async def test_each_question_is_asked_once_and_gets_its_own_answer(rig, seed, callers):
    server = await served(rig, settings={"sessions.state": "shared", "sessions.turn_wait": 0})
    world = World(rig, server, seed, callers)
    await world.play(80)
    await world.wind_down()
    for name, asked in world.questions.items():
        assert world.shown[name] <= 1
        response = await asked.response
        if said(response) != f"yes to {name}":
            assert said(response) in ("refused", "cancel")
            differs = "differ in caller" in response.get("error", {}).get("message", "")
            assert asked.has_rival if differs else asked.job.stops_at is not None, (name, response)
    assert all(job.result == job.name for job in world.jobs.values() if job.stops_at is None)
    assert world.carried or len(callers) > 1
