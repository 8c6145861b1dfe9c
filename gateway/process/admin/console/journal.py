"""The stage that notes each call. It is in every call's path, so it does little; the pages do the rest."""

import asyncio
import itertools
from collections import deque

from gateway.config.settings import Settings
from gateway.core.clock import Clock
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.outcome import Outcome, ending_of
from gateway.core.exchange.ports import Handler
from gateway.core.exchange.question import Channel, NoChannel
from gateway.core.exchange.relayed_rounds import Rounds, requests_in
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.process.admin.console.records import (
    LONGEST_MESSAGE,
    LONGEST_NAME,
    OK,
    AwaitedRetry,
    CallEnding,
    CallRecord,
    Traffic,
    ending_of_fault,
)
from gateway.process.admin.console.tap import CallPayloads, ConsoleTap
from gateway.telemetry.observer import loggable_name
from gateway.telemetry.redaction.secrets import Secrets

_MAX_LINKED_ROUNDS = 100
_INTERNAL_ERROR = CallEnding("fault", "internal_error", "The gateway hit an internal error. Its log has details.")


class Journal:
    """Keeps a record of every running call, and of the latest that ended."""

    def __init__(self, settings: Settings, clock: Clock, secrets: Secrets) -> None:
        self.clock = clock
        self.started = clock.now()
        self.traffic = Traffic(settings.console.max_clients)
        self.running: set[ConsoleTap] = set()
        # The channel of `initialize` goes on as its session's, and carries the questions that belong to no call.
        self.sessions: set[ConsoleTap] = set()
        self.relayed = Rounds[AwaitedRetry](clock, _stop_awaiting)
        self._routes = settings.routes
        # There is a queue for each pair of "asked" and "failed", so that a flood of one kind pushes out no other.
        self._ended = {(asked, failed): deque[CallRecord]() for asked in (False, True) for failed in (False, True)}
        self._numbers = itertools.count(1)
        self._settings = settings.console
        self._secrets = secrets
        self.follow_settings()

    def follow_settings(self) -> None:
        self.traffic.limit = self._settings.max_clients
        self._ended = {kind: deque(kept, self._settings.max_calls) for kind, kept in self._ended.items()}

    async def run(self, call: Call, channel: Channel, inner: Handler) -> Outcome:
        if call.is_internal or call.is_notification:
            return await inner(call, channel)
        tap, params = self._begin(call, channel), call.params
        if (earlier_round := self.relayed.answered(call)) is not None:
            _link(earlier_round.details.record, tap.record)
        ending = _INTERNAL_ERROR
        try:
            outcome = await inner(call, tap)
            ending = _ending_of(outcome)
            if ending.kind == "tool_error" and call.server is None:  # the words are the gateway's own
                ending = ending._replace(message=outcome.failure_text[:LONGEST_MESSAGE], quotes_server=False)
            if tap.payloads is not None:
                tap.record.ending_payload = tap.payloads.of_server(outcome.body)
                tap.record.error_text = tap.payloads.error_text(outcome) if ending.quotes_server else None
        except asyncio.CancelledError as error:
            ending = CallEnding(*ending_of(error, call.interruption))
            raise
        except Fault as fault:
            ending = ending_of_fault(fault)
            if tap.payloads is not None and ending.quotes_server:
                tap.record.error_text = tap.payloads.error_text(Outcome(fault.as_error(), is_error=True))
            if earlier_round is not None and ending.kind == "unsent":
                earlier_round.details.record.awaits_retry = True
                self.relayed.reopen(earlier_round)
            raise
        finally:
            self._end(tap, ending)
        if ending.kind == "input_required":
            self._await_retry(tap, params, outcome.body, earlier_round.details if earlier_round else None)
        return outcome

    def note_refused_retry(self, retry: Call, fault: Fault) -> None:
        self._end(self._begin(retry, NoChannel()), ending_of_fault(fault))

    def _begin(self, call: Call, channel: Channel) -> ConsoleTap:
        now, name = self.clock.now(), call.name
        keeps_text = self._settings.payloads or self._settings.error_text
        payloads = CallPayloads(self._secrets, self._settings, call) if keeps_text else None
        record = CallRecord(
            id=call.id,
            number=next(self._numbers),
            route=call.route,
            method=call.method[:LONGEST_NAME],
            name=None if name is None else loggable_name(call.method, name),
            client=self.traffic.count(call.route, call.client, now),
            caller=call.caller.label[:LONGEST_NAME],
            client_revision=call.client.revision,
            started=now,
            retry_actions=_actions_of_retry(call) if call.retry else None,
            request_payload=None if payloads is None else payloads.request,
        )
        tap = ConsoleTap(call, channel, record, self.clock, self._routes[call.route].timeouts.question_window, payloads)
        self.running.add(tap)
        return tap

    def _end(self, tap: ConsoleTap, ending: CallEnding) -> None:
        self.running.remove(tap)
        tap.end(ending)
        self._ended[tap.record.involves_questions, ending.failed].append(tap.record)
        session = tap.call.session
        if tap.call.method == mcp.INITIALIZE and ending is OK and session is not None and not session.closed:
            self.sessions.add(tap)
            session.on_close.append(lambda: self.sessions.discard(tap))

    def _await_retry(self, tap: ConsoleTap, params: Json, result: Json, earlier: AwaitedRetry | None) -> None:
        call, questions = tap.call, {key: request["method"] for key, request in requests_in(result).items()}
        since, answered = self.clock.now(), jsonrpc.object_at(call.retry, "inputResponses").keys()
        if earlier is not None and (not questions or (questions.keys() & earlier.questions) - answered):
            since = earlier.since  # the client has had one of these questions since then
        tap.record.awaits_retry = True
        timeout = call.rules.park_timeout or self._routes[call.route].timeouts.park
        self.relayed.open(call, params, result, AwaitedRetry(tap.record, questions, since), timeout)

    def records(self) -> list[CallRecord]:
        """Running, waiting and ended calls, the latest to start first."""
        for tap in self.running:
            tap.update_record()
        everything = {tap.record for tap in self.running}.union(*self._ended.values())
        everything.update(awaited.record for awaited in self.relayed.waiting())
        return sorted(everything, key=lambda record: -record.number)


def _link(earlier: CallRecord, retry: CallRecord) -> None:
    earlier.awaits_retry = False
    retry.rounds = earlier.rounds = earlier.rounds or [earlier.id]
    if len(retry.rounds) < _MAX_LINKED_ROUNDS:
        retry.rounds.append(retry.id)


def _stop_awaiting(awaited: AwaitedRetry, _has_expired: bool) -> None:
    awaited.record.awaits_retry = False


def _actions_of_retry(call: Call) -> str:
    answers = list(jsonrpc.object_at(call.retry, "inputResponses").values())[:20]
    actions = (answer.get("action") if isinstance(answer, dict) else None for answer in answers)
    return ", ".join(action if action in mcp.ELICIT_ACTIONS else "answered" for action in actions)


def _ending_of(outcome: Outcome) -> CallEnding:
    if (kind := ending_of(outcome).kind) == "ok":
        return OK
    if kind == "input_required":
        methods = {request["method"] for request in requests_in(outcome.body).values()}
        return CallEnding(kind, ", ".join(method for method in mcp.QUESTION_KINDS if method in methods))
    code = str(outcome.code)[:LONGEST_NAME] if outcome.is_error else ""
    return CallEnding(kind, code, quotes_server=outcome.failed)
