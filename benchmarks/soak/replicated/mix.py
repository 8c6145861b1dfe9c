"""The mix of calls. The seed and a call's number decide what it is."""

import itertools
import random
from dataclasses import dataclass


@dataclass(frozen=True)
class CallKind:
    feature: str
    era: str
    route: str
    tool: str
    percent: float

    @property
    def keeps_state(self):
        """Whether its calls are promised one session of the server, whichever replica they reach."""
        return self.route in ("kept", "handles") or (self.era, self.route) == ("legacy", "legacy")


# The route `modern` has the modern server, and the others have the legacy one.
KINDS = [
    CallKind("plain", "modern", "legacy", "work", 37),
    CallKind("plain", "modern", "modern", "work", 18),
    CallKind("plain", "legacy", "modern", "work", 17),
    CallKind("stateful", "modern", "kept", "work", 6),
    CallKind("stateful", "modern", "handles", "work", 4.5),
    CallKind("stateful", "legacy", "legacy", "work", 4.5),
    CallKind("renamed", "modern", "legacy", "alias", 5),
    CallKind("question", "modern", "legacy", "ask", 1.25),
    CallKind("question", "modern", "kept", "ask", 0.5),
    CallKind("question", "legacy", "modern", "ask", 1),
    CallKind("question", "legacy", "legacy", "ask", 0.5),
    CallKind("confirmed", "modern", "modern", "deploy", 0.75),
    CallKind("confirmed", "modern", "legacy", "deploy", 0.75),
    CallKind("confirmed", "legacy", "modern", "deploy", 0.75),
    CallKind("task", "modern", "legacy", "job", 1),
    CallKind("task", "legacy", "modern", "job", 1),
    CallKind("review", "modern", "legacy", "ask", 0.25),
    CallKind("review", "legacy", "modern", "ask", 0.25),
]
RULES = [
    {"match": {"tool": "original"}, "rename": "alias"},
    {"match": {"tool": "deploy"}, "confirm": "{tag}/0"},
    {"match": {"tool": "job"}, "promote_after": "5s"},
]
_CUMULATIVE = list(itertools.accumulate(kind.percent for kind in KINDS))


@dataclass(slots=True)
class PlannedCall:
    kind: CallKind
    tag: str
    questions: int = 0
    # How long its person takes over each answer, so that faults find calls waiting.
    thinks: float = 0
    declines: bool = False
    answers_twice: bool = False
    # The legacy server gives event ids, so another replica can take the call over.
    is_resumable: bool = False


def plan_calls(seed, count):
    rng = random.Random(seed)
    for number in range(count):
        [kind] = rng.choices(KINDS, cum_weights=_CUMULATIVE)
        call = PlannedCall(kind, f"call-{number}")
        if kind.tool in ("ask", "job", "deploy"):
            call.questions = 0 if kind.tool == "deploy" else 1 + (kind.feature == "question" and rng.random() < 0.25)
            call.thinks = rng.uniform(0, 0.3)
            call.declines = kind.tool == "deploy" and rng.random() < 0.1
            call.answers_twice = rng.random() < 0.1
            call.is_resumable = rng.random() < 0.5
        yield call
