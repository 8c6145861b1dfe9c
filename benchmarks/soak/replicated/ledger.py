"""What the servers did, beside what the clients were told. No count comes from the gateway's own figures.

A call has a tag, such as `call-7`. Its questions are named `call-7/1` and so on, and a rule's confirmation `call-7/0`.
"""

import contextlib
import re
import time
from collections import Counter, defaultdict

from benchmarks.soak.ledger import SECRET
from benchmarks.soak.replicated.trace import trace

CALL_TAG = re.compile(rb"call-[0-9]+")
RESULT, DECLINED, HUNG, BROKE = "result", "declined", "hung", "connection broke"
UNKNOWN = ("outcome_unknown", "review_unknown", "ended", BROKE)
# A request that a replica had just begun to serve may take this long to reach its server.
_ON_THE_WAY_SECONDS = 0.5


def approval_of(question):
    return f"{SECRET}-{question}"


class ReplicaLedger:
    def __init__(self, now=time.monotonic):
        self._now = now
        # Written by the servers. A modern server is rightly called once for each round.
        self._runs, self._delivered = Counter(), Counter()
        self._approved, self._finished, self._session_of, self._owner_of = set(), set(), {}, {}
        # Written by the clients.
        self._given, self._accepted, self._endings = {}, set(), {}
        self._last_session, self._warned = {}, set()
        self._crossed, self._silent_losses, self._false_results = [], [], []
        self._kills = self._resets = self._stalls = 0
        # When the gateway said that a call's outcome is unknown, and whether a stall was under way.
        self._given_up, self._late = {}, []
        self.by_feature, self.events = defaultdict(Counter), Counter()

    def ran(self, tag, round_number=0, *, session=None, conversation=None):
        trace.debug("%s of %s runs round %d in %s", tag, conversation, round_number, session)
        self._runs[tag, round_number] += 1
        self._note_if_late(tag)
        if conversation is not None:
            self._session_of[tag] = session
            if (owner := self._owner_of.setdefault(session, conversation)) != conversation:
                self.crossed(f"{tag} of {conversation} ran in the session of {owner}")

    def delivered(self, question, answer):
        """`answer` is the text of an approval, or None for any other answer."""
        trace.debug("%s is answered at the server: %s", question, answer)
        self._delivered[question] += 1
        if answer is not None:
            self._approved.add(question)
            self._note_if_late(question)
            if answer != approval_of(question):
                self.crossed(f"{question} got the answer {answer}")

    def _note_if_late(self, name):
        at, was_stalled = self._given_up.get(name.partition("/")[0], (None, False))
        if at is None or self._now() - at <= _ON_THE_WAY_SECONDS:
            return
        if was_stalled:
            self.events["Late effects that a freeze or a cut from the servers held up"] += 1
        else:
            self._late.append(name)

    @contextlib.contextmanager
    def stall(self):
        """A replica is frozen, or cut from the servers. What it has already begun cannot be called back."""
        self._stalls += 1
        yield
        self._stalls -= 1

    def finished(self, tag):
        self._finished.add(tag)

    def crossed(self, case):
        self._crossed.append(case)

    def killed(self):
        self._kills += 1

    def reset(self):
        self._resets += 1

    def gave(self, question):
        self._given.setdefault(question, (self._kills, self._resets))

    def accepted(self, question):
        self._accepted.add(question)

    def told_of_loss(self, conversation):
        if conversation in self._last_session and conversation not in self._warned:
            self._warned.add(conversation)
            self.events["Losses of state that the client was told of"] += 1

    def ended(self, tag, feature, ending, conversation=None):
        self._endings[tag] = ending, (self._kills, self._resets)
        self.by_feature[feature][ending] += 1
        if ending == "outcome_unknown":
            self._given_up[tag] = self._now(), self._stalls > 0
        if ending == RESULT and tag not in self._finished:
            self._false_results.append(tag)
        elif ending == RESULT and conversation is not None:
            session = self._session_of[tag]
            if self._last_session.get(conversation, session) != session and conversation not in self._warned:
                self._silent_losses.append(f"{tag} of {conversation}")
            self._last_session[conversation] = session
            self._warned.discard(conversation)

    def _undelivered(self):
        """Approvals that were accepted and never arrived: those that were dropped, and those that a fault explains.

        A replica may be killed between accepting an answer and sending it on, or its connections to the server may be
        reset. Its client must then hear so.
        """
        dropped, died = [], []
        for question in sorted(self._accepted - self._approved):
            ending, (kills, resets) = self._endings[question.partition("/")[0]]
            kills_before, resets_before = self._given[question]
            was_killed = kills > kills_before and ending in UNKNOWN
            was_reset = resets > resets_before and ending in ("outcome_unknown", "upstream_failed")
            (died if was_killed or was_reset else dropped).append(f"{question}: {ending}")
        return dropped, died

    def violations(self):
        """The cases of each thing that must never happen."""
        return {
            "Tools run twice": [tag for (tag, _), count in self._runs.items() if count > 1],
            "Crossed messages or sessions": self._crossed,
            "Hung calls": [tag for tag, (ending, _) in self._endings.items() if ending == HUNG],
            "Accepted answers dropped": self._undelivered()[0],
            "Late effects": self._late,
            "Silent losses of state": self._silent_losses,
            "Answers delivered twice": [question for question, count in self._delivered.items() if count > 1],
            "Approvals that nobody gave": sorted(self._approved - self._given.keys()),
            "Results that no server gave": self._false_results,
        }

    def observations(self):
        unknown = [tag for tag, (ending, _) in self._endings.items() if ending in UNKNOWN]
        return {
            "Unknown outcomes": len(unknown),
            "Unknown outcomes whose tool had started": sum((tag, 0) in self._runs for tag in unknown),
            "Failed calls whose accepted answer died with a replica or a connection": len(self._undelivered()[1]),
            **self.events,
        }
