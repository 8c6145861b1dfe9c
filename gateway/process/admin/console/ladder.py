"""Turns a call's record into the messages that each side saw, in the form of that side's era. No I/O."""

from dataclasses import dataclass
from typing import Literal

from gateway.core.exchange.input_requests import ELICITATION_COMPLETE
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.mcp import RULES_BY_ID
from gateway.process.admin.console.records import (
    AnswersGiven,
    BecameTask,
    CallEnding,
    CallRecord,
    GivenAnswer,
    NotificationRun,
    QuestionAsked,
    QuestionDropped,
)
from gateway.proxy.bridge.feed import SESSION_METHODS
from gateway_rules import Rule, is_modern

Path = Literal["from-client", "to-client", "to-server", "from-server", "note"]
Kind = Literal["request", "result", "question", "answer", "notification", "error", "note"]


@dataclass(slots=True, frozen=True)
class LadderStep:
    at: float
    path: Path
    kind: Kind
    label: str
    detail: str = ""
    payload: str | None = None


def steps_of(record: CallRecord) -> list[LadderStep]:
    return _Ladder(record).steps


def rules_of(record: CallRecord) -> list[Rule]:
    """With the rule for questions across eras, which the gateway carries out itself and so never reports."""
    carried = []
    asked = [event for event in record.events if isinstance(event, QuestionAsked)]
    if (asked := [q for q in asked if q.by != "rule" and not q.is_reviewed]) and record.server_revision is not None:
        eras = (is_modern(record.client_revision), is_modern(record.server_revision))
        if eras == (True, False):
            carried = [
                RULES_BY_ID["url-elicitation-required" if q.by == "error" else "question-as-input-required"]
                for q in asked
            ]
        elif eras == (False, True):
            carried = [RULES_BY_ID["input-required-as-question"]]
    return list({rule.id: rule for rule in (*carried, *record.rules)}.values())


class _Ladder:
    def __init__(self, record: CallRecord) -> None:
        self.steps: list[LadderStep] = []
        self._record = record
        self._at = record.started
        self._modern_client = is_modern(record.client_revision)
        self._modern_server = record.server_revision is not None and is_modern(record.server_revision)
        self._is_task = self._is_parked = self._server_was_called = False
        # The questions that the client has yet to answer, and the answers that a modern server has yet to get.
        self._open: list[QuestionAsked] = []
        self._gathered: list[GivenAnswer] = []
        self._name_at_server = record.renamed_to or record.name or ""
        self._request()
        events = record.events
        for index, event in enumerate(events):
            self._at = event.at
            following = events[index + 1] if index + 1 < len(events) else None
            if isinstance(event, QuestionAsked):
                self._asked(event, following if isinstance(following, QuestionAsked) else None)
            elif isinstance(event, AnswersGiven):
                self._answered(event.answers)
            elif isinstance(event, QuestionDropped):
                self._dropped(event)
            elif isinstance(event, NotificationRun):
                self._notified(event)
            elif isinstance(event, BecameTask):
                self._is_task = True
                self._add("to-client", "result", "task", "the call goes on in the gateway")
            else:
                self._open, self._is_parked = [], False
                self._note(f"{event.count} more events are not shown")
        if record.ending is not None and record.ended is not None:
            self._at = record.ended
            self._end(record.ending)
            if record.awaits_retry:
                self._note("Waiting for the client")
        elif any(asked.is_reviewed for asked in self._open):
            self._note("Waiting for the review")
        else:
            self._note("Waiting for the client" if self._open else "Still running")

    def _add(self, path: Path, kind: Kind, label: str, detail: str = "", payload: str | None = None) -> None:
        self.steps.append(LadderStep(self._at - self._record.started, path, kind, label, detail, payload))

    def _note(self, text: str) -> None:
        self._add("note", "note", text)

    def _request(self) -> None:
        record, method, name = self._record, self._record.method, self._record.name or ""
        retry = "" if record.retry_actions is None else f" · retry: {record.retry_actions or 'no answer'}"
        self._add("from-client", "request", method, name + retry, record.request_payload)
        is_unsent = record.ending is not None and record.ending.kind == "unsent" and not record.events
        if any(isinstance(event, QuestionAsked) and event.by == "rule" for event in record.events):
            return  # it is sent once it is confirmed
        if record.server_revision is None or is_unsent:
            if record.ending is not None:
                self._note("The server did not run it" if is_unsent else "Answered by the gateway")
        elif self._modern_server and method in SESSION_METHODS:
            self._note("Served by the gateway, which holds the session")
        elif not self._modern_server and method == mcp.DISCOVER:
            self._note("Answered from the server's initialize result")
        elif not self._modern_server and method == mcp.LISTEN:
            self._note("Served from the server's session")
        else:
            self._server_was_called = True
            sent = mcp.DISCOVER if self._modern_server and method == mcp.INITIALIZE else method
            self._add("to-server", "request", sent, self._name_at_server + (retry if self._modern_server else ""))

    def _asked(self, asked: QuestionAsked, following: QuestionAsked | None) -> None:
        is_first = not self._open
        self._open.append(asked)
        if asked.by == "rule":
            self._note("A rule asks for confirmation")
        elif asked.by == "error":
            label = f"error {jsonrpc.URL_ELICITATION_REQUIRED}"
            if is_first:
                self._add("from-server", "question", label, "URL elicitation required", asked.payload)
            else:
                self._extend_last("from-server", asked)
        elif not self._modern_server:
            self._add("from-server", "question", asked.method, _mode(asked), asked.payload)
        elif is_first:
            label = "tasks/get: input_required" if asked.by == "task" else "input_required"
            self._add("from-server", "question", label, asked.method, asked.payload)
        else:
            self._extend_last("from-server", asked)
        if asked.is_reviewed:
            self._note("Put to a person in a review")
        elif not self._modern_client:
            self._add("to-client", "question", asked.method, _mode(asked))
        elif not self._is_parked and not (following is not None and following.joins_round):
            self._park()

    def _extend_last(self, path: Path, asked: QuestionAsked) -> None:
        """Several questions came in one message."""
        index = max(index for index, step in enumerate(self.steps) if (step.path, step.kind) == (path, "question"))
        step = self.steps[index]
        payload = "\n".join(filter(None, (step.payload, asked.payload))) or None
        self.steps[index] = LadderStep(step.at, path, step.kind, step.label, f"{step.detail}, {asked.method}", payload)

    def _park(self) -> None:
        self._is_parked = True
        methods = ", ".join(asked.method for asked in self._open)
        if self._is_task:
            self._add("to-client", "question", "task status: input_required", methods)
            return
        self._add("to-client", "question", "input_required", f"{methods} + requestState")
        self._note("Parked" if self._has_no_open_request else "Parked: the server's call stays open")

    @property
    def _has_no_open_request(self) -> bool:
        """While questions are open, a modern server has already ended its response. So has one that sent -32042.

        Before a confirmation, no server has a request at all.
        """
        return any(self._modern_server or asked.by in ("error", "rule") for asked in self._open)

    def _answered(self, answers: list[GivenAnswer]) -> None:
        record, actions = self._record, ", ".join(answer.action for answer in answers)
        if is_reviewed := any(answer.asked.is_reviewed for answer in answers):
            approver = next((f" by {answer.approver}" for answer in answers if answer.approver), "")
            self._note(f"Answered in the review{approver}: {actions}")
        elif not self._modern_client:
            self._add("from-client", _kind_of(actions), "response", actions)
        elif self._is_task:
            self._add("from-client", "answer", "tasks/update", actions)
        else:
            self._add("from-client", "answer", record.method, f"retry with inputResponses: {actions}")
        for answer in answers:
            if answer.delivered is not None and answer.asked in self._open:
                self._open.remove(answer.asked)
                self._deliver(answer, answer.delivered)
        if all(answer.delivered is not None for answer in answers):
            self._is_parked = False
            if self._modern_client and self._open and not is_reviewed:
                self._park()
        elif any(answer.asked.question is not None and not answer.asked.question.is_open for answer in answers):
            self._note("Delivering the answer")
        else:
            why = next((f": {answer.why_undelivered}" for answer in answers if answer.why_undelivered), "")
            if is_reviewed:
                self._note(f"The answer was not delivered{why}")
            else:
                self._add("to-client", "error", "error", f"the answer was not delivered{why}")

    def _deliver(self, answer: GivenAnswer, action: str) -> None:
        method, by = self._record.method, answer.asked.by
        if by == "rule":
            self._server_was_called = action == "accept" and self._record.server_revision is not None
            if self._server_was_called:
                self._add("to-server", "request", method, self._name_at_server)
            return
        if not self._modern_server and by != "error":
            self._add("to-server", _kind_of(action), "response", action)
            return
        self._gathered.append(answer)
        if self._open:
            return
        gathered, self._gathered = [answer.delivered or "" for answer in self._gathered], []
        if by == "error":
            if set(gathered) == {"accept"}:
                self._add("to-server", "request", method, "sent again")
        elif "error" not in gathered:  # a retry has no place for an error
            actions = ", ".join(gathered)
            if by == "task":
                self._add("to-server", "answer", "tasks/update", actions)
            else:
                self._add("to-server", "answer", method, f"retry with inputResponses: {actions}")

    def _dropped(self, event: QuestionDropped) -> None:
        if event.asked not in self._open:
            return
        self._open.remove(event.asked)
        if self._modern_server or event.asked.by in ("error", "rule"):
            self._note("The question was given up")
        elif event.is_refused:
            self._add("to-server", "error", "response", "error: refused by the gateway")
        else:
            self._note("The server no longer waits for the answer")
        if not self._modern_client and not event.asked.is_reviewed:
            self._add("to-client", "notification", mcp.CANCELLED, event.asked.method)

    def _notified(self, event: NotificationRun) -> None:
        own = ELICITATION_COMPLETE if self._modern_server else mcp.ACKNOWLEDGED
        for (method, is_wanted), count in event.counts.items():
            times = f"{count} times" if count > 1 else ""
            if method != own:
                self._add("from-server", "notification", method, times)
            if is_wanted and not self._is_parked and not self._is_task:
                self._add("to-client", "notification", method, times)

    def _end(self, ending: CallEnding) -> None:
        if ending.kind == "interrupted":
            self._interrupted(ending.detail)
            return
        kind: Kind = "error" if ending.failed else "question" if ending.kind == "input_required" else "result"
        label = {"ok": "result", "tool_error": "result", "fault": "error", "unsent": "error"}.get(
            ending.kind, ending.kind
        )
        detail = "isError" if ending.kind == "tool_error" else ending.detail
        if self._server_was_called and ending.kind not in ("fault", "unsent"):
            # The code is the one that the client got; a rule may have changed it.
            self._add("from-server", kind, label, "" if ending.kind == "error" else detail)
        if self._is_task:
            label = f"task {label}"
        elif self._is_parked:
            self._note(f"The {label} is kept for the client's retry")
            return
        self._add("to-client", kind, label, detail, self._record.ending_payload)

    def _interrupted(self, why: str) -> None:
        by_client = why == "cancelled" and not self._is_task
        if not by_client:
            self._note(f"Ended by the gateway: {why}" if why != "cancelled" else "The task was cancelled")
        else:
            self._add("from-client", "error", "hang-up" if self._modern_client else mcp.CANCELLED)
        if self._server_was_called and not self._has_no_open_request:
            for asked in self._open:
                release = "cancel" if asked.method == mcp.ELICIT else "error"
                self._add("to-server", "error", "response", f"{release}, from the gateway")
            self._add("to-server", "error", "cancellation" if self._modern_server else mcp.CANCELLED)
        if not self._modern_client:
            for asked in self._open:
                if not asked.is_reviewed:
                    self._add("to-client", "notification", mcp.CANCELLED, asked.method)
        if not by_client and not self._is_parked and not self._is_task:
            self._add("to-client", "error", "error", why)


def _mode(asked: QuestionAsked) -> str:
    if asked.method != mcp.ELICIT:
        return ""
    return "URL" if asked.is_url else "form"


def _kind_of(action: str) -> Kind:
    return "error" if action == "error" else "answer"
