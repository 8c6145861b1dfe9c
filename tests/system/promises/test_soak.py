"""A short run of `make soak`, and its verdict."""

import sys

import pytest

from benchmarks.soak import report
from benchmarks.soak.ledger import Ledger
from benchmarks.soak.levels import MEMORY
from tests.support.processes import run
from tests.support.tools import ROOT

AT_REST = {MEMORY: 70.0, "Sockets": 10, "asyncio tasks": 3, "Child processes": 2, "Calls in flight": 0}


@pytest.mark.skipif(sys.platform != "linux", reason="The soak reads /proc: run it on Linux.")
def test_a_short_soak_passes():
    command = [sys.executable, "-m", "benchmarks.soak", "--calls", 1000]
    printed = run(command, cwd=ROOT, timeout=280).stdout
    assert printed.startswith("1,000 calls")
    for row in ("Tools run twice | 0", "Hung requests | 0", "outcome_unknown", "client never answers"):
        assert f"| {row} |" in printed


@pytest.mark.parametrize("level", AT_REST)
def test_a_level_that_stays_up_fails_the_soak(level):
    assert report.problems(Ledger(), "", AT_REST, AT_REST) == []
    [problem] = report.problems(
        Ledger(), "", AT_REST, AT_REST | {level: AT_REST[level] + (11 if level == MEMORY else 1)}
    )
    assert problem.startswith(level)


@pytest.mark.parametrize(
    ("record", "entries", "verdict"),
    [
        ("runs", ["tag", "tag"], "Tools run twice"),
        ("misrouted", ["message"], "Messages that reached the wrong caller"),
        ("hung", ["call"], "Hung requests"),
        ("delivered", ["word"], "Approvals that nobody gave"),
        ("sound_endings", ["result", "outcome_unknown"], "Too many calls"),
    ],
)
def test_a_broken_promise_fails_the_soak(record, entries, verdict):
    ledger = Ledger()
    kept = getattr(ledger, record)
    (kept.extend if isinstance(kept, list) else kept.update)(entries)
    [problem] = report.problems(ledger, "", AT_REST, AT_REST)
    assert problem.startswith(verdict)
