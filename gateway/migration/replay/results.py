"""What a replay found. Only counts stay in memory; the calls go to a temporary file."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import Literal, Self

from gateway.migration.recording.conversation import Conversation
from gateway.migration.replay.selection import bounded_subject
from gateway.wire import codec
from gateway.wire.codec import Json

Verdict = Literal["same", "different", "skipped"]


class Results:
    """Collects the verdict of each replayed call, for the reports."""

    def __init__(self, recording: str, address: str, notes: list[str]) -> None:
        self.recording = recording
        self.address = address
        self.notes = notes
        self.totals: Counter[str] = Counter(same=0, different=0, skipped=0)
        self.by_subject: dict[str, Counter[str]] = {}
        self.skip_reasons: Counter[str] = Counter()
        # The revisions in which the server was spoken to.
        self.revisions: set[str] = set()
        # Why the replay ended before the recording did.
        self.stopped: str | None = None
        self._calls = tempfile.TemporaryFile()  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._calls.close()

    @property
    def exit_status(self) -> int:
        return 2 if self.stopped else 1 if self.totals["different"] else 0

    def add(self, line: int, conversation: Conversation, verdict: Verdict, details: Json) -> None:
        self.totals[verdict] += 1
        subject = bounded_subject(conversation.subject, self.by_subject)
        self.by_subject.setdefault(subject, Counter())[verdict] += 1
        if verdict == "skipped":
            self.skip_reasons[bounded_subject(details["reason"], self.skip_reasons)] += 1
        call = {"line": line, "method": conversation.method, "name": conversation.subject, "verdict": verdict}
        self._calls.write(codec.dumps(call | details) + b"\n")

    def calls(self, verdict: Verdict | None = None) -> Iterator[Json]:
        self._calls.seek(0)
        return (call for call in map(codec.loads, self._calls) if verdict in (None, call["verdict"]))
