"""The channel of one running call: passes everything on, and notes what a ladder needs."""

import asyncio
import json
import time

from gateway.config.settings import ConsoleSettings
from gateway.core.clock import Clock
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Channel, ConfirmationQuestion, Question
from gateway.core.wire import mcp
from gateway.core.wire.codec import Json
from gateway.process.admin.console.records import (
    LONGEST_NAME,
    AnswersGiven,
    BecameTask,
    CallEnding,
    CallRecord,
    Event,
    GivenAnswer,
    NotificationRun,
    OmittedEvents,
    QuestionAsked,
    QuestionDropped,
    ending_of_fault,
)
from gateway.proxy.downstream.modern.envelope import NotificationFilter
from gateway.telemetry.observer import action_of
from gateway.telemetry.redaction.scrubber import BoundedCopy, Scrubber
from gateway.telemetry.redaction.secrets import SHORTEST_ANSWER, Secrets, values_in

AFTER_ANSWER = "[not kept: it may repeat an answer]"
_CUT = "… [cut: console.max_payload_bytes]"
_LONGEST_ERROR = 2000

MAX_EVENTS = 100
_MAX_NOTIFICATION_KINDS = 8


class CallPayloads:
    """What one call shows. A server's words after an answer are not kept at all, since no filter finds every echo."""

    def __init__(self, secrets: Secrets, settings: ConsoleSettings, call: Call) -> None:
        self._settings = settings
        self._secrets = secrets
        self._call = call
        self._left = settings.max_payload_bytes
        self._known = secrets.own
        self._is_answered = bool(call.retry) or call.method in mcp.TASK_METHODS
        # What the server must not be seen to repeat in an error.
        self._answers: list[object] = [call.retry, call.params.get("inputResponses")]
        self.request = self._text(call.params) if settings.payloads else None

    def note_answer(self, answer: Json) -> None:
        self._is_answered = True
        if self._settings.error_text:
            self._answers.append(answer)

    def of_server(self, value: Json) -> str | None:
        if not self._settings.payloads:
            return None
        return AFTER_ANSWER if self._is_answered else self._text(value)

    def error_text(self, outcome: Outcome) -> str | None:
        """Why the call failed, in the server's words. None if it did not, or if the words may not be kept."""
        if not outcome.failed or (self._is_answered and not self._settings.error_text):
            return None
        scrubber = self._scrubber().also(values_in(self._answers), SHORTEST_ANSWER)
        return scrubber.excerpt(outcome.failure_text, _LONGEST_ERROR, _CUT)

    def _text(self, value: Json) -> str | None:
        """Each payload takes at most half of what is left, so that a large request leaves room for its result."""
        if not value:
            return None
        limit = self._left // 2
        shown = BoundedCopy(self._scrubber(), limit, _CUT).of(value)
        data = json.dumps(shown, indent=2, ensure_ascii=False).encode(errors="backslashreplace")
        self._left -= min(limit, len(data))
        return data.decode() if len(data) <= limit else data[:limit].decode(errors="ignore") + _CUT

    def _scrubber(self) -> Scrubber:
        """It keeps the credentials that the call had earlier, since a retry may bring new ones."""
        self._known = self._known.also(self._secrets.of_call(self._call).values)
        return self._known


class ConsoleTap:
    """Writes a call's questions, answers and notifications into its record."""

    def __init__(
        self,
        call: Call,
        channel: Channel,
        record: CallRecord,
        clock: Clock,
        question_window: float,
        payloads: CallPayloads | None,
    ) -> None:
        self.call = call
        self.record = record
        self.payloads = payloads
        self.open_questions: dict[Question, QuestionAsked] = {}
        # When the client agreed to open a URL, if the server has asked nothing since.
        self.at_url_since: float | None = None
        self.is_task = False
        self._channel = channel
        self._clock = clock
        self._question_window = question_window
        self._last_asked = float("-inf")
        self._current_retry: AnswersGiven | None = None

    @property
    def _has_ended(self) -> bool:
        return self.record.ending is not None

    def notify(self, method: str, params: Json) -> None:
        self._channel.notify(method, params)
        if self._has_ended:
            return
        self._notice_task()
        events = self.record.events
        if not events or not isinstance(run := events[-1], NotificationRun):
            self._add(run := NotificationRun(self._clock.now()))
        call = self.call
        is_wanted = call.session is not None or NotificationFilter(call).wants(method, params, call.server)
        key = (method[:LONGEST_NAME], is_wanted)
        if key in run.counts or len(run.counts) < _MAX_NOTIFICATION_KINDS:
            run.counts[key] = run.counts.get(key, 0) + 1

    def ask(self, question: Question) -> None:
        asked = QuestionAsked(self._clock.now(), question.method[:LONGEST_NAME], question.opens_url, question)
        self.open_questions[question] = asked
        mode = "url" if question.opens_url else "form"
        asked.is_reviewed = question.method == mcp.ELICIT and (
            self.call.rules.review == "always" or mode in self.call.client.reviewed_modes
        )
        question.when_settled(lambda _: self.open_questions.pop(question, None))
        if self._has_ended:  # it belongs to the session, and is only listed as waiting
            self._channel.ask(question)
            return
        if isinstance(question, ConfirmationQuestion):  # its text repeats the arguments, which are shown already
            asked.by = "rule"
        else:
            asked.payload = None if self.payloads is None else self.payloads.of_server(question.params)
            asks_by = self.call.server_asks_by
            asked.by = None if asks_by == "error" and not question.opens_url else asks_by
        moment = time.monotonic()  # the downstream gathers questions in real time
        asked.joins_round = moment - self._last_asked <= self._question_window
        self._last_asked, self.at_url_since = moment, None
        self.record.has_asked = True
        self._watch(question, asked)
        self._channel.ask(question)
        self._notice_task()
        self._add(asked)

    def update_record(self) -> None:
        """Copies what the inner stages have learnt about the call so far."""
        call, record = self.call, self.record
        record.server_revision = None if call.server is None else call.server.revision
        record.renamed_to = call.renamed_to and call.renamed_to[:LONGEST_NAME]
        record.server_id, record.is_on_candidate = call.placement.server, call.placement.is_on_candidate
        record.rules = call.rules_fired
        record.operator_rules = call.operator_rules
        self._notice_task()

    def end(self, ending: CallEnding) -> None:
        self.update_record()
        self.record.ended, self.record.ending = self._clock.now(), ending
        # A question refers to its call, which the record must not keep in memory.
        for asked in self.open_questions.values():
            asked.question = None

    def _notice_task(self) -> None:
        if not self.is_task and self.call.is_task:
            self.is_task = True
            self._add(BecameTask(self._clock.now()))

    def _watch(self, question: Question, asked: QuestionAsked) -> None:
        """An answer is noted as it arrives: the server may act on it before its delivery is confirmed."""
        given: GivenAnswer | None = None

        def arrived(answer: Json) -> None:
            nonlocal given
            given = self._answered(asked, action_of(question, Outcome(answer)))
            if self.payloads is not None and asked.by != "rule":  # a confirmation's answer never reaches the server
                self.payloads.note_answer(answer)

        def undelivered(fault: Fault) -> None:
            if given is not None:
                given.why_undelivered = ending_of_fault(fault).message or fault.reason

        def settled(answer: Outcome | None) -> None:
            asked.question = None
            is_legacy = self.call.session is not None
            if answer is not None and given is not None and (is_legacy or not answer.is_error):
                given.delivered, given.approver = action_of(question, answer), answer.decided_by.name
                if asked.is_url and given.delivered == "accept":
                    self.at_url_since = asked.at
            elif answer is not None and is_legacy:  # only a legacy client can answer with an error
                self._answered(asked, "error").delivered = "error"
                if self.payloads is not None:
                    self.payloads.note_answer(answer.body)
            elif self._is_live:
                self._add(QuestionDropped(self._clock.now(), asked, is_refused=answer is not None))

        question.on_undelivered = undelivered
        question.when_offered(arrived)
        question.when_settled(settled)

    @property
    def _is_live(self) -> bool:
        """Once the call is ending, any answer is the gateway's own, which releases the server."""
        return not self._has_ended and self.call.interruption is None

    def _answered(self, asked: QuestionAsked, action: str) -> GivenAnswer:
        answer = GivenAnswer(asked, action)
        if self._is_live:
            if self._current_retry is None or self.call.session is not None:
                # The answers of one retry all arrive in one turn of the event loop.
                self._current_retry = AnswersGiven(self._clock.now(), [])
                asyncio.get_running_loop().call_soon(self._close_retry)
                self._add(self._current_retry)
            self._current_retry.answers.append(answer)
        return answer

    def _close_retry(self) -> None:
        self._current_retry = None

    def _add(self, event: Event) -> None:
        events = self.record.events
        if len(events) == MAX_EVENTS:
            events.append(OmittedEvents(event.at))
        if events and isinstance(last := events[-1], OmittedEvents):
            last.count += 1
        else:
            events.append(event)
