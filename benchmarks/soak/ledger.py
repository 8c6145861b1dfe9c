"""What the servers and the clients saw. Both live in one process, so nothing has to be inferred."""

import re
from collections import Counter

# Every message that belongs to a call holds its tag: the worker that made the call, and the call's number.
TAG = re.compile(rb"tag-([0-9]+)-[0-9]+")
SECRET = "SECRET"


class Ledger:
    def __init__(self):
        # By tag and requestState, because a modern server is rightly called once for each round.
        self.runs = Counter()
        self.given, self.delivered = set(), Counter()
        self.misrouted, self.hung, self.altered, self.wrongly_taken = [], [], [], []
        self.faults = Counter()
        # How the calls ended, and the same for those with no fault of their own.
        self.endings, self.sound_endings = Counter(), Counter()

    def violations(self):
        """The cases of each thing that must never happen."""
        return {
            "Tools run twice": [run for run, count in self.runs.items() if count > 1],
            "Messages that reached the wrong caller": self.misrouted,
            "Hung requests": self.hung,
            "Answers delivered twice": [word for word, count in self.delivered.items() if count > 1],
            "Approvals that nobody gave": [word for word in self.delivered if word not in self.given],
            "Changed or stolen retries that were taken": self.wrongly_taken,
            "Results that were altered": self.altered,
        }
