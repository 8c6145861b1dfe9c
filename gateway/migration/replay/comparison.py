"""Answers a server's questions from one recorded conversation, and says how the new conversation differs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gateway.exchange.faults import Fault
from gateway.exchange.outcome import Outcome
from gateway.exchange.question import Question, no_answer
from gateway.migration.paths import Place, spell
from gateway.migration.recording.conversation import Conversation, RecordedQuestion
from gateway.migration.recording.redaction import Redactor
from gateway.migration.replay.diff import ABSENT, Change, Differ
from gateway.migration.replay.normal_form import normal_outcome, normal_question, url_questions
from gateway.migration.text import quoted, shorten
from gateway.wire import codec, mcp
from gateway.wire.codec import Json

MAX_DIFFERENCES = 50
_LONGEST_VALUE = 20_000


@dataclass(slots=True, eq=False)
class _Expected:
    """A recorded question that the new server should ask too."""

    index: int
    asked: RecordedQuestion
    params: Json
    was_asked: bool = False

    @property
    def place(self) -> Place:
        return ("questions", str(self.index), "params")


class Comparison:
    """Compares one replayed call with its recording. A recorded answer goes only to the very same question.

    Roots are supplied and not compared: a legacy server asks once for a session, and a modern one in every call.
    """

    def __init__(self, recorded: Conversation, roots: list[Any] | None, differ: Differ, redactor: Redactor) -> None:
        assert recorded.outcome is not None
        self._recorded = recorded
        self._outcome = recorded.outcome
        self._roots = roots
        self._differ = differ
        self._redactor = redactor
        self._asked_by_error = url_questions(recorded.outcome)
        self._expected = [
            _Expected(index, asked, normal_question(asked.params, asked.method))
            for index, asked in enumerate([*recorded.questions, *self._asked_by_error])
            if asked.method != mcp.LIST_ROOTS
        ]
        self._unexpected: list[RecordedQuestion] = []
        # What the new conversation holds under a secret's name, and may repeat under another.
        self._secrets: set[str] = set()

    async def answer(self, question: Question) -> Outcome:
        return self._meet(question.method, question.params) or no_answer(
            question.method, "The recording holds no answer to this question."
        )

    def _meet(self, method: str, params: Json) -> Outcome | None:
        if method == mcp.LIST_ROOTS:
            if self._roots is not None:
                return Outcome({"roots": self._roots})
            given = [asked for asked in self._recorded.questions if asked.method == method]
            if given:
                return given[0].answer
        params = normal_question(params, method)
        same = [item for item in self._expected if item.asked.method == method and not self._differs(item, params)]
        match = next((item for item in same if not item.was_asked), None)
        if params.get("mode") == "url" and same:
            # A modern server repeats the question for as long as it waits, and consent to a URL lasts for the call.
            match = match or same[-1]
            for item in same:
                item.was_asked = item.was_asked or item.params == match.params
        if match is None:
            self._unexpected.append(RecordedQuestion(method, params))
            return None
        match.was_asked = True
        return match.asked.answer

    def _differs(self, expected: _Expected, params: Json) -> bool:
        return any(self._differ.changes(expected.params, params, expected.place))

    def differences(self, ending: Outcome | Fault) -> list[Json]:
        asked_by_error = url_questions(ending) if isinstance(ending, Outcome) else []
        for asked in asked_by_error:
            self._meet(asked.method, asked.params)
        if isinstance(ending, Outcome):
            self._secrets |= self._redactor.secrets_in(ending.body, ("error" if ending.is_error else "result",))
        for asked in self._unexpected:
            self._secrets |= self._redactor.secrets_in(asked.params, ("questions", "0", "params"))
        # An error that only asks is no outcome: the recorded client went away to act, and called again.
        in_outcome = () if self._asked_by_error and isinstance(ending, Outcome) else self._in_outcome(ending)
        return list(itertools.islice(itertools.chain(self._in_questions(), in_outcome), MAX_DIFFERENCES))

    def _in_questions(self) -> Iterator[Json]:
        missed = [item for item in self._expected if not item.was_asked]
        for asked in self._unexpected:
            if (like := next((item for item in missed if item.asked.method == asked.method), None)) is None:
                summary = f"A new {_noun(asked)}: {self._gist(asked)}"
                yield self._entry("question_added", summary, Change(("questions",), ABSENT, asked.params))
                continue
            missed.remove(like)
            for change in self._differ.changes(like.params, asked.params, like.place):
                yield self._entry("question_changed", f"The {_noun(asked)} changed, so it was not answered", change)
        for item in missed:
            summary = f"This {_noun(item.asked)} is no longer asked: {self._gist(item.asked)}"
            yield self._entry("question_dropped", summary, Change(item.place, item.params, ABSENT))

    def _in_outcome(self, ending: Outcome | Fault) -> Iterator[Json]:
        method, params = self._recorded.method, self._recorded.params
        kind, recorded = normal_outcome(method, params, self._outcome)
        if isinstance(ending, Fault):
            summary = f"The call failed: {self._redactor.value(ending.message, ('error', 'message'))}"
            yield self._entry("call_failed", summary, Change((kind,), recorded, ABSENT))
            return
        new_kind, replayed = normal_outcome(method, params, ending)
        if kind != new_kind:
            summary = "An error took the result's place" if ending.is_error else "A result took the error's place"
            yield self._entry("outcome_changed", summary, Change((kind,), recorded, replayed))
            return
        for change in self._differ.changes(recorded, replayed, (kind,)):
            yield self._entry("outcome_changed", f"The {kind} changed", change)

    def _gist(self, asked: RecordedQuestion) -> str:
        place = ("questions", "0", "params", "message")
        return quoted(self._redactor.value(asked.params.get("message", asked.method), place, self._secrets))

    def _entry(self, kind: str, summary: str, change: Change) -> Json:
        entry: Json = {"kind": kind, "summary": summary, "path": spell(change.place)}
        for side, value in (("recorded", change.recorded), ("replayed", change.replayed)):
            if value is not ABSENT:
                entry[side] = self._redactor.value(value, change.place, self._secrets)
        return _bounded(entry)


def _noun(asked: RecordedQuestion) -> str:
    return {mcp.ELICIT: "question", mcp.SAMPLE: "sampling request"}.get(asked.method, "request")


def _bounded(entry: Json) -> Json:
    """Shortens long texts to the part where they begin to differ."""
    old, new = entry.get("recorded"), entry.get("replayed")
    if isinstance(old, str) and isinstance(new, str):
        start = common_start(old, new) - 200
        if start > 0 and max(len(old), len(new)) > _LONGEST_VALUE:
            entry |= {"recorded": "…" + old[start:], "replayed": "…" + new[start:]}
    for side in ("recorded", "replayed"):
        if side in entry:
            text = entry[side] if isinstance(entry[side], str) else codec.dumps_text(entry[side])
            if len(text) > _LONGEST_VALUE:
                entry[side] = shorten(text, _LONGEST_VALUE)
    return entry


def common_start(first: str, second: str) -> int:
    unequal = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(unequal, min(len(first), len(second)))
