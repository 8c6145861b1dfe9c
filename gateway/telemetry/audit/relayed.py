"""Records approvals between two modern peers, whose questions come in one call's result and answers in another call.

A lone gateway remembers the questions. Where state keys are set, the retry may go to another process, so they travel
in the sealed `requestState` instead.
"""

import asyncio
from dataclasses import astuple, dataclass, replace
from functools import partial

from gateway.core.bounded import drop_oldest
from gateway.core.clock import Clock, Timer
from gateway.core.exchange.call import Call, Client
from gateway.core.exchange.outcome import BY_EXPIRY, Outcome
from gateway.core.exchange.relayed_rounds import OpenRound, OpenRounds, requests_in, round_key
from gateway.core.wire import codec, jsonrpc, sealing, tasks
from gateway.core.wire.codec import Json
from gateway.core.wire.sealing import BrokenSealError, Sealer
from gateway.telemetry.audit.entries import AUDITED_METHODS, AuditedCall
from gateway.telemetry.audit.trail import AuditTrail

MAX_REMEMBERED = 10_000
# The number is the version of what is sealed.
_PURPOSE = "audited round 1"


@dataclass(slots=True)
class _RelayedQuestions:
    """The questions of a round, or the latest of a task."""

    about: AuditedCall
    # By the server's keys.
    questions: dict[str, Json]
    was_retried: bool = False
    timer: Timer | None = None


class RelayedDecisions:
    def __init__(self, trail: AuditTrail, clock: Clock, sealer: Sealer | None) -> None:
        self._trail = trail
        self._clock = clock
        self._sealer = sealer
        # A round stays after its retry, because a server that keeps no state takes the same retry again.
        self._rounds: OpenRounds[_RelayedQuestions] = OpenRounds(MAX_REMEMBERED)
        self._tasks: dict[str, _RelayedQuestions] = {}

    async def record_answers(self, call: Call) -> AuditedCall | None:
        """Records the answers that a request brings. Returns the first call of their approval, if that is known."""
        if call.method == tasks.UPDATE:
            found, message = self._tasks.get(_task_key(call, call.params)), call.params
        elif call.retry:
            found, message = self._unseal(call, call.retry) or self._find_round(call, call.retry), call.retry
        else:
            return None
        known = found or _RelayedQuestions(AuditedCall.of(call), {})
        await asyncio.gather(
            *(
                self._trail.record_answer(call, known.about, known.questions.get(name), Outcome(answer))
                for name, answer in jsonrpc.object_at(message, "inputResponses").items()
                # A server may act on an answer whose question this gateway never saw.
                if isinstance(answer, dict) and (name in known.questions or "action" in answer)
            )
        )
        known.was_retried = True
        return None if found is None else found.about

    def note_questions(self, call: Call, first: AuditedCall | None, result: Json, timeout: float) -> Json:
        """Returns the result that the client is to get."""
        if call.method == tasks.GET or tasks.is_creation(result):
            self._note_task(call, first, result)
        elif result.get("resultType") == "input_required" and (questions := self._questions_in(call, result)):
            about = first or AuditedCall.of(call)
            if self._sealer is not None:
                sealed = codec.dumps([result.get("requestState"), astuple(about), questions])
                return result | {"requestState": self._sealer.seal(_PURPOSE, sealed)}
            round_ = OpenRound(round_key(call, result), _RelayedQuestions(about, questions))
            round_.details.timer = self._clock.call_later(timeout, partial(self._expire, _outline_of(call), round_))
            if (dropped := self._rounds.add(round_)) is not None and dropped.details.timer is not None:
                dropped.details.timer.cancel()
        return result

    def _note_task(self, call: Call, first: AuditedCall | None, result: Json) -> None:
        key = _task_key(call, call.params if call.method == tasks.GET else result)
        known = self._tasks.pop(key, None) or _RelayedQuestions(first or AuditedCall.of(call), {})
        if result.get("status") not in tasks.TERMINAL:
            known.questions = self._questions_in(call, result) or known.questions
            self._tasks[key] = known
        drop_oldest(self._tasks, keep=MAX_REMEMBERED)

    def _questions_in(self, call: Call, result: Json) -> dict[str, Json]:
        answers = jsonrpc.object_at(call.retry, "inputResponses")
        return {
            name: self._trail.describe(call, request["method"], jsonrpc.object_at(request, "params"), answers)
            for name, request in requests_in(result).items()
            if request["method"] in AUDITED_METHODS
        }

    def _find_round(self, call: Call, retry: Json) -> _RelayedQuestions | None:
        """Of equal rounds, it is the latest that has had no retry, or else the latest."""
        rounds = [round_.details for round_ in reversed(self._rounds.find(round_key(call, retry)))]
        return min(rounds, key=lambda round_: round_.was_retried, default=None)

    def _unseal(self, call: Call, retry: Json) -> _RelayedQuestions | None:
        """Leaves the server's own state in the call's retry."""
        token = retry.get("requestState")
        if self._sealer is None or not isinstance(token, str) or not sealing.looks_sealed(token):
            return None
        try:
            state, about, questions = codec.loads(self._sealer.open(_PURPOSE, token))
        except BrokenSealError:  # the server is another gateway, and the state is its own
            return None
        rest = {name: value for name, value in retry.items() if name != "requestState"}
        call.retry = rest if state is None else rest | {"requestState": state}
        return _RelayedQuestions(AuditedCall(*about), questions)

    def _expire(self, call: Call, round_: OpenRound[_RelayedQuestions]) -> None:
        self._rounds.remove(round_)
        for question in () if round_.details.was_retried else round_.details.questions.values():
            self._trail.record_no_answer(call, round_.details.about, question, BY_EXPIRY)

    def close(self) -> None:
        for round_ in self._rounds.all():
            if round_.details.timer is not None:
                round_.details.timer.cancel()


def _task_key(call: Call, holder: Json) -> str:
    return codec.digest([call.route, call.caller.owner, holder.get("taskId")])


def _outline_of(call: Call) -> Call:
    """What a line needs of a call, without its arguments and credentials."""
    client = Client(call.client.era, call.client.revision, {}, {"name": (call.client.info or {}).get("name")})
    return Call(call.route, call.method, {}, replace(call.caller, headers={}, environment={}), client)
