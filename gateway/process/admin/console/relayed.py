"""Links the rounds of an approval between two modern peers, and knows which of them wait for their client."""

from dataclasses import dataclass

from gateway.core.exchange.call import Call
from gateway.core.exchange.relayed_rounds import OpenRound, OpenRounds, requests_in, round_key
from gateway.core.wire import jsonrpc
from gateway.core.wire.codec import Json
from gateway.process.admin.console.records import CallRecord

_MAX_WAITING = 10_000
_MAX_LINKED_ROUNDS = 100


@dataclass(slots=True)
class AwaitedRetry:
    record: CallRecord
    # The method of each question, by the server's key.
    questions: dict[str, str]
    since: float
    # When the console stops expecting it.
    deadline: float


class RelayedApprovals:
    def __init__(self) -> None:
        self._open: OpenRounds[AwaitedRetry] = OpenRounds(_MAX_WAITING)

    def link_retry(self, call: Call, record: CallRecord) -> OpenRound[AwaitedRetry] | None:
        """Returns the round that the call answers, if this process saw it."""
        if not call.retry or not (candidates := self._open.find(round_key(call, call.retry))):
            return None
        self._open.remove(earlier := candidates[-1])
        first = earlier.details.record
        first.awaits_retry = False
        record.rounds = first.rounds = first.rounds or [first.id]
        if len(record.rounds) < _MAX_LINKED_ROUNDS:
            record.rounds.append(record.id)
        return earlier

    def await_retry(
        self, call: Call, record: CallRecord, result: Json, earlier: OpenRound[AwaitedRetry] | None, timeout: float
    ) -> None:
        assert record.ended is not None
        questions = {key: request["method"] for key, request in requests_in(result).items()}
        since, answered = record.ended, jsonrpc.object_at(call.retry, "inputResponses").keys()
        if earlier is not None and (not questions or (questions.keys() & earlier.details.questions) - answered):
            since = earlier.details.since  # the client has had one of these questions since then
        self.reopen(OpenRound(round_key(call, result), AwaitedRetry(record, questions, since, record.ended + timeout)))

    def reopen(self, round_: OpenRound[AwaitedRetry]) -> None:
        round_.details.record.awaits_retry = True
        if (dropped := self._open.add(round_)) is not None:
            dropped.details.record.awaits_retry = False

    def waiting(self, now: float) -> list[AwaitedRetry]:
        for round_ in self._open.all():
            if round_.details.deadline <= now:
                self._open.remove(round_)
                round_.details.record.awaits_retry = False
        return [round_.details for round_ in self._open.all()]
