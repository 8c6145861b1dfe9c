"""The channel of one running call: passes everything on, and notes what a ladder needs."""

import asyncio
import time
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING

from gateway.admin.console.records import (
    LONGEST_NAME,
    Answer,
    Answered,
    Asked,
    BecameTask,
    Dropped,
    Event,
    Notified,
    Omitted,
)
from gateway.exchange.call import Call
from gateway.exchange.outcome import Outcome
from gateway.exchange.question import Channel, Question
from gateway.telemetry.observer import action_of
from gateway.wire import mcp
from gateway.wire.codec import Json

if TYPE_CHECKING:
    from gateway.admin.console.journal import Journal
    from gateway.admin.console.payloads import CallPayloads

MAX_EVENTS = 100
_MAX_NOTIFICATION_KINDS = 8
# In `session.attachments`: the open questions that belong to no call, each with the time at which it was asked.
LOOSE_QUESTIONS = "console_questions"


class Tap:
    """The journal fills in the first group, because an `__init__` would cost each call a frame."""

    journal: "Journal"
    call: Call
    channel: Channel
    number: int
    started: float
    name: str | None
    client: str | None

    # Most calls never pay for these.
    payloads: "CallPayloads | None" = None
    events: "list[Event] | tuple[()]" = ()
    open: Mapping[Question, Asked] = MappingProxyType({})
    has_asked = has_ended = is_task = False
    _last_asked = float("-inf")
    _message: Answered | None = None

    def notify(self, method: str, params: Json) -> None:
        self.channel.notify(method, params)
        if self.has_ended:
            return
        self.notice_task()
        if not self.events or not isinstance(run := self.events[-1], Notified):
            self._add(run := Notified(self.journal.clock.now()))
        key = (method[:LONGEST_NAME], _is_wanted(self.call, method, params))
        if key in run.counts or len(run.counts) < _MAX_NOTIFICATION_KINDS:
            run.counts[key] = run.counts.get(key, 0) + 1

    def ask(self, question: Question) -> None:
        if self.has_ended:
            self._watch_loose(question)
            self.channel.ask(question)
            return
        call, moment = self.call, time.monotonic()  # the downstream gathers questions in real time
        payload = None if self.payloads is None else self.payloads.of_server(question.params)
        by = call.server_asks_by
        if by == "error" and not question.opens_url:
            by = None
        asked = Asked(
            self.journal.clock.now(), question.method[:LONGEST_NAME], question.opens_url, by, payload, question
        )
        asked.joins_round = moment - self._last_asked <= self.journal.question_windows[call.route]
        self._last_asked, self.has_asked = moment, True
        self.open = {**self.open, question: asked}
        self._watch(question, asked)
        self.channel.ask(question)
        self.notice_task()
        self._add(asked)

    def notice_task(self) -> None:
        if not self.is_task and self.call.is_task:
            self.is_task = True
            self._add(BecameTask(self.journal.clock.now()))

    def let_go(self) -> None:
        for asked in self.open.values():
            asked.question = None

    def _watch(self, question: Question, asked: Asked) -> None:
        """An answer is noted as it arrives: the server may act on it before its delivery is confirmed."""
        given: Answer | None = None

        def arrived(answer: Json) -> None:
            nonlocal given
            given = self._answered(asked, action_of(question, Outcome(answer)))

        def settled(answer: Outcome | None) -> None:
            asked.question = None
            self.open = {other: entry for other, entry in self.open.items() if other is not question}
            if answer is not None and given is not None and (self.call.session is not None or not answer.is_error):
                given.delivered = action_of(question, answer)
            elif answer is not None and self.call.session is not None:
                self._answered(asked, "error").delivered = "error"
            elif self._is_live:  # only a legacy client can answer with an error
                self._add(Dropped(self.journal.clock.now(), asked, is_refused=answer is not None))

        question.when_offered(arrived)
        question.when_settled(settled)

    @property
    def _is_live(self) -> bool:
        """After that, any answer is the gateway's own, which releases the server."""
        return not self.has_ended and self.call.interruption is None

    def _answered(self, asked: Asked, action: str) -> Answer:
        answer = Answer(asked, action)
        if self.payloads is not None:
            self.payloads.is_answered = True
        if self._is_live:
            if self._message is None or self.call.session is not None:
                # The answers of one retry all arrive in one turn of the event loop.
                self._message = Answered(self.journal.clock.now(), [])
                asyncio.get_running_loop().call_soon(setattr, self, "_message", None)
                self._add(self._message)
            self._message.answers.append(answer)
        return answer

    def _watch_loose(self, question: Question) -> None:
        """The channel of `initialize` goes on as its session's."""
        if (session := self.call.session) is not None:
            loose: dict[Question, float] = session.attachments.setdefault(LOOSE_QUESTIONS, {})
            loose[question] = self.journal.clock.now()
            question.when_settled(lambda _: loose.pop(question, None))

    def _add(self, event: Event) -> None:
        if not isinstance(self.events, list):
            self.events = []
        if len(self.events) == MAX_EVENTS:
            self.events.append(Omitted(event.at))
        if self.events and isinstance(last := self.events[-1], Omitted):
            last.count += 1
        else:
            self.events.append(event)


def _is_wanted(call: Call, method: str, params: Json) -> bool:
    """A modern client is sent only what its request asked for."""
    if call.session is not None:
        return True
    is_listen = call.method == mcp.LISTEN
    if method == mcp.PROGRESS:
        return not is_listen and mcp.progress_token(call.params) is not None
    if method == mcp.LOG:
        return not is_listen and call.log_level is not None and mcp.reaches_level(params.get("level"), call.log_level)
    return is_listen or method not in mcp.CHANGE_NOTIFICATIONS
