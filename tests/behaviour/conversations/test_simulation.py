"""Seeded random traffic on one stdio session, through the real `Ownership` and `Turns`, in simulated time.

The server keeps the assumption of docs/sessions.md: a call that waits for an answer asks nothing else, and a cancelled
call asks only within three seconds.
`python -m tests.behaviour.conversations.test_simulation` prints the documented figures.
"""

import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass
from functools import partial

import pytest

from gateway.core.clock import Clock
from gateway.proxy.upstream.legacy.ownership import BURST_SECONDS, Ownership
from gateway.proxy.upstream.legacy.turns import ToolHabits, Turns
from tests.support.tools import ROOT

# The chance that a call asks. The one that asks sometimes is wrongly marked read-only, as is the one that never does.
TOOLS = {"always": 1, "sometimes": 0.2, "read-only, sometimes": 0.05, "never": 0, "read-only": 0}
SEEDS, CALLS = range(100), 100


class Timer:
    def __init__(self, callback):
        self.callback = callback

    def cancel(self):
        self.callback = None


class SimulatedClock(Clock):
    def __init__(self):
        self._now, self._timers, self._order = 0.0, [], itertools.count()

    def now(self):
        return self._now

    def call_later(self, delay, callback):
        heapq.heappush(self._timers, (self._now + delay, next(self._order), timer := Timer(callback)))
        return timer

    def run(self):
        while self._timers:
            due, _, timer = heapq.heappop(self._timers)
            self._now = max(due, self._now + 1e-9)
            if timer.callback is not None:
                timer.callback()


@dataclass(eq=False)
class Call:
    tool: tuple
    group: str
    rounds: int
    is_sent: bool = False
    is_cancelled: bool = False
    is_over: bool = False


@dataclass(eq=False)
class Question:
    asker: Call


class Simulation:
    def __init__(self, seed, groups=("alice",), ownership=Ownership):
        self.random, self.clock, self.counts, self.calls = random.Random(seed), SimulatedClock(), Counter(), []
        self.habits = ToolHabits()
        listed = [{"name": name, "annotations": {"readOnlyHint": "read-only" in name}} for name in TOOLS]
        self.habits.note_list({"tools": listed})
        self.ownership = ownership(self.clock, self.assigned, self.refused)
        self.turns = Turns(self.habits, self.clock, 30)
        moment = 0
        while len(self.calls) < CALLS:  # an agent makes one to five calls at once, every few seconds
            moment += self.random.expovariate(1 / 4)
            for _ in range(self.random.randint(1, 5)):
                name = self.random.choice(list(TOOLS))
                rounds = self.random.choice([1, 1, 2]) if self.random.random() < TOOLS[name] else 0
                self.calls.append(call := Call(("tools/call", name), self.random.choice(groups), rounds))
                self.clock.call_later(moment, partial(self.start, call))
        self.clock.run()

    def start(self, call):
        self.turns.before_request(call, call.tool, partial(self.send, call))
        if self.random.random() < 0.05:
            self.clock.call_later(self.random.uniform(0, 1), partial(self.cancel, call))

    def send(self, call):
        call.is_sent = True
        self.ownership.running(call, call.group)
        self.work(call)

    def work(self, call):
        seconds = self.random.uniform(1, 3) if self.random.random() < 0.1 else self.random.uniform(0.005, 0.3)
        self.clock.call_later(seconds, partial(self.ask if call.rounds else self.end, call))

    def ask(self, call):
        if not call.is_over:
            call.rounds = 0 if call.is_cancelled else call.rounds - 1
            self.counts["of cancelled calls" if call.is_cancelled else "asked"] += 1
            self.habits.note_loose_question(set())
            self.ownership.ask(Question(call))

    def end(self, call):
        call.is_over = True
        self.ownership.ended(call)
        self.turns.end(call)

    def assigned(self, call, question):
        self.counts["right" if call is question.asker else "wrong"] += 1
        self.habits.note_loose_question({call.tool})
        self.clock.call_later(BURST_SECONDS, partial(self.wait, call))

    def wait(self, call):
        if call.is_cancelled or call.is_over:
            return
        self.ownership.waiting(call, call.group)
        self.turns.end(call)
        if self.random.random() < 0.05:  # the question expires
            self.clock.call_later(60, partial(self.cancel, call, is_released=True))
        else:
            self.clock.call_later(self.random.uniform(0.1, 20), partial(self.answer, call))

    def answer(self, call):
        if not call.is_cancelled:
            self.turns.before_answer(call, call.tool, partial(self.send, call))

    def refused(self, question, why, candidates):
        self.habits.note_loose_question({call.tool for call in candidates})
        if not question.asker.is_cancelled:
            self.counts["refused"] += 1
            self.clock.call_later(0.01, partial(self.end, question.asker))

    def cancel(self, call, *, is_released=False):
        if call.is_over or call.is_cancelled:
            return
        call.is_cancelled = True
        if not call.is_sent:
            self.end(call)
            return
        self.ownership.cancelled(call, call.group)
        self.turns.cancelled(call)
        if self.random.random() < 0.5:  # the Python SDK ends a cancelled call, and the TypeScript SDK lets it run on
            self.clock.call_later(0.01, partial(self.end, call))
        elif is_released and call.rounds:
            self.clock.call_later(self.random.uniform(0, 2.9), partial(self.ask, call))


def totals(**options):
    return sum((Simulation(seed, **options).counts for seed in SEEDS), Counter())


def figures():
    counts = totals()
    return f"{counts['asked']:,} loose questions", f"{100 * counts['refused'] / counts['asked']:.1f}% were refused"


@pytest.mark.slow
@pytest.mark.parametrize("groups", [("alice",), ("alice", "bob")], ids=len)
def test_no_question_reaches_the_wrong_call_and_no_call_is_left_waiting(groups):
    for seed in SEEDS:
        simulation = Simulation(seed, groups)
        assert simulation.counts["wrong"] == 0, seed
        assert simulation.counts["right"] > 0
        assert all(call.is_over or call.is_cancelled for call in simulation.calls), seed
        assert simulation.ownership.held == []


def test_the_traffic_would_catch_a_gateway_that_takes_cancelled_calls_for_ended():
    class Careless(Ownership):
        def cancelled(self, call, group):
            self.ended(call)

    assert totals(ownership=Careless)["wrong"] > 0


def test_the_docs_give_the_share_that_is_refused():
    page = " ".join((ROOT / "docs" / "sessions.md").read_text().split())
    assert [figure for figure in figures() if figure not in page] == []


if __name__ == "__main__":
    print(*figures(), totals(), totals(groups=("alice", "bob")), sep="\n")
