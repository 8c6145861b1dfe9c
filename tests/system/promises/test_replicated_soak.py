"""A short soak of replicas, and that each of its counts can fail."""

import contextlib
import json
import sys
from unittest.mock import Mock

import pytest

from benchmarks.soak.replicated import results
from benchmarks.soak.replicated.ledger import BROKE, HUNG, RESULT, ReplicaLedger, approval_of
from benchmarks.soak.replicated.mix import KINDS
from benchmarks.soak.replicated.servers import LegacySoakServer, ModernSoakServer
from tests.support.processes import run
from tests.support.scripted_clients import MODERN, accept
from tests.support.tools import ROOT, require

SOAK = [sys.executable, "-m", "benchmarks.soak"]


@pytest.mark.skipif(sys.platform != "linux", reason="The soak needs Linux.")
def test_a_short_soak_of_replicas_passes(tmp_path):
    require("redis-server")
    printed = run([*SOAK, "--replicas", "--calls", 2000, "--result", tmp_path / "1.json"], cwd=ROOT, timeout=280).stdout
    assert printed.startswith("2,000 calls")
    faults = [f"{fault} | 1" for fault in results.FAULTS]
    for row in ("Tools run twice | 0", *faults, *(kind.feature for kind in KINDS)):
        assert f"| {row} |" in printed
    assert results.summary(results.read_parts([tmp_path / "1.json"])) == printed.strip()


class Scene:
    """Plays a gateway toward the soak's servers, and its clients toward the ledger."""

    def __init__(self):
        self.ledger, self._seconds = ReplicaLedger(lambda: self._seconds), 0
        self._servers = {"legacy": LegacySoakServer(self.ledger), "modern": ModernSoakServer(self.ledger)}
        for _ in range(2):
            self._post({"id": 0, "method": "initialize"})

    def _post(self, message, era="legacy", session=1, user="ada"):
        head = f"POST /mcp HTTP/1.1\r\nAuthorization: Bearer {user}\r\nMcp-Session-Id: session-{session}"
        self._servers[era](f"{head}\r\nMCP-Protocol-Version: {MODERN}".encode(), json.dumps(message), Mock())

    def call(self, tag="call-1", tool="work", questions=0, conversation="cart", **options):
        arguments = {"tag": tag, "user": "ada", "conversation": conversation}
        params = {"name": tool, "arguments": arguments | {"questions": questions, "is_resumable": False}}
        self._post({"id": 1, "method": "tools/call", "params": params}, **options)
        return self

    def approve(self):
        self.call(questions=1).ledger.gave("call-1/1")
        self.ledger.accepted("call-1/1")
        return self

    def deliver(self, meant_for="call-1/1", **options):
        self._post({"id": "call-1/1", "result": accept(answer=approval_of(meant_for))}, **options)
        return self

    def end(self, ending=RESULT, tag="call-1"):
        self.ledger.ended(tag, "stateful", ending, "cart")
        return self

    def kill(self):
        self.ledger.killed()
        return self

    def give_up(self, seconds_ago=2, is_stalled=False):
        with self.ledger.stall() if is_stalled else contextlib.nullcontext():
            self.end("outcome_unknown")
        self._seconds += seconds_ago
        return self

    def reset(self):
        self.ledger.reset()
        return self

    def warn(self):
        self.ledger.told_of_loss("cart")
        return self

    def move(self, tag="call-2", session=2):
        return self.call(tag, session=session).end(tag=tag)


@pytest.mark.parametrize(
    ("play", "verdict"),
    [
        (lambda scene: scene.approve().deliver().end().move(session=1), None),
        (lambda scene: scene.call().call(), "Tools run twice"),
        (lambda scene: scene.call(era="modern").call(era="modern"), "Tools run twice"),
        (lambda scene: scene.call(user="bob"), "Crossed messages or sessions"),
        (lambda scene: scene.call().call("call-2", conversation="other"), "Crossed messages or sessions"),
        (lambda scene: scene.approve().deliver("call-2/1").end(), "Crossed messages or sessions"),
        (lambda scene: scene.approve().deliver(session=2).end(), "Crossed messages or sessions"),
        (lambda scene: scene.call().end(HUNG), "Hung calls"),
        (lambda scene: scene.approve().end("outcome_unknown"), "Accepted answers dropped"),
        (lambda scene: scene.approve().kill().end("expired"), "Accepted answers dropped"),
        (lambda scene: scene.kill().approve().end(BROKE), "Accepted answers dropped"),
        (lambda scene: scene.approve().kill().end(BROKE), None),
        (lambda scene: scene.approve().reset().end("upstream_failed"), None),
        (lambda scene: scene.approve().reset().end("expired"), "Accepted answers dropped"),
        (lambda scene: scene.reset().approve().end("upstream_failed"), "Accepted answers dropped"),
        (lambda scene: scene.give_up().call(), "Late effects"),
        (lambda scene: scene.approve().give_up().deliver(), "Late effects"),
        (lambda scene: scene.give_up(seconds_ago=0.1).call(), None),
        (lambda scene: scene.give_up(is_stalled=True).call(), None),
        (lambda scene: scene.call().end().move(), "Silent losses of state"),
        (lambda scene: scene.call().end().warn().move(), None),
        (lambda scene: scene.call().end().warn().move().move("call-3", session=1), "Silent losses of state"),
        (lambda scene: scene.approve().deliver().deliver().end(), "Answers delivered twice"),
        (lambda scene: scene.call(questions=1).deliver(), "Approvals that nobody gave"),
        (lambda scene: scene.call(tool="deploy"), "Approvals that nobody gave"),
        (lambda scene: scene.call(questions=1).end(), "Results that no server gave"),
    ],
)
def test_the_ledger_counts_each_broken_promise_and_nothing_else(play, verdict):
    counts = {label: len(cases) for label, cases in play(Scene()).ledger.violations().items() if cases}
    assert counts == ({verdict: 1} if verdict else {})


def test_the_ledger_tells_unknown_outcomes_apart():
    scene = Scene().approve().kill().end(BROKE).end("outcome_unknown", "call-2").move("call-3")
    assert list(scene.ledger.observations().values()) == [2, 1, 1]


def write_part(folder, name, **changes):
    part = {"version": 1, "seed": 1, "machine": "any", "seconds": 1, "violations": {"Hung calls": 0}, "cases": {}}
    part |= {"endings": {"plain": {RESULT: 990, BROKE: 10}}, "observations": {"Unknown outcomes": 10}}
    part |= {"faults": dict.fromkeys(results.FAULTS, 1), "calls_met": dict.fromkeys(results.FAULTS, 5)}
    (path := folder / name).write_text(json.dumps(part | changes))
    return path


def test_parts_are_added_up_and_one_that_failed_fails_the_whole(tmp_path):
    failed = write_part(tmp_path, "b", seed=2, violations={"Hung calls": 3}, cases={"Hung calls": ["call-7"]})
    done = run([*SOAK, "--add-up", write_part(tmp_path, "a"), failed], cwd=ROOT, check=False)
    assert (done.returncode, done.stderr) == (1, "FAILED: Hung calls: 3, such as call-7 (seed 2)\n")
    for row in ("Hung calls | 3", "plain | 2,000 | 20", "Unknown outcomes | 20", "Replica killed | 2 | 10"):
        assert f"| {row} |" in done.stdout


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [({"faults": {}}, "No call met the fault"), ({"endings": {"task": {RESULT: 9, BROKE: 90}}}, "Too many task calls")],
)
def test_a_part_that_proves_nothing_fails(tmp_path, changes, verdict):
    assert results.problems(results.read_parts([write_part(tmp_path, "a")])) == []
    assert results.problems(results.read_parts([write_part(tmp_path, "b", **changes)]))[0].startswith(verdict)


@pytest.mark.parametrize(("changes", "problem"), [({}, "repeats the seed 1"), ({"version": 2}, "of version 1")])
def test_a_repeated_or_unknown_part_is_refused(tmp_path, changes, problem):
    with pytest.raises(ValueError, match=problem):
        results.read_parts([write_part(tmp_path, "a"), write_part(tmp_path, "b", **changes)])
