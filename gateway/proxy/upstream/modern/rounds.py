"""Drives a modern server's input rounds for a client that cannot: each input request becomes a question."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeGuard

from gateway.core.clock import back_off
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Fault, Stale, UnknownOutcome
from gateway.core.exchange.handover import Handover
from gateway.core.exchange.input_requests import InputRequests, refused, too_many_questions, too_many_rounds
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Asking, Channel
from gateway.core.wire import jsonrpc, tasks
from gateway.core.wire.codec import Json
from gateway.proxy.upstream.target import Target


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**53


class RisingProgress:
    """A modern server may count from the start in each round, but the client sees one request."""

    def __init__(self) -> None:
        self._highest: float | None = None
        self._offset: float = 0
        self._is_new_round = False

    def start_round(self) -> None:
        self._is_new_round = True

    def adjust(self, params: Json) -> Json | None:
        """None for a round's report of zero, which would repeat the last value."""
        if not _is_number(progress := params.get("progress")):
            return params
        if self._is_new_round and self._highest is not None and progress + self._offset <= self._highest:
            self._offset = self._highest
            if progress <= 0:
                return None
        self._is_new_round = False
        self._highest = max(progress + self._offset, self._highest or 0)
        if not self._offset:
            return params
        return params | {
            name: value + self._offset for name in ("progress", "total") if _is_number(value := params.get(name))
        }


class InputRounds:
    """The input rounds of one call. `send` repeats the call with the given members added to its parameters."""

    def __init__(
        self,
        target: Target,
        call: Call,
        channel: Channel,
        send: Callable[[Json], Awaitable[Outcome]],
        handover: Handover,
    ) -> None:
        self._call = call
        self._handover = handover
        self._clock = target.clock
        self._limits = target.settings.limits
        self._timeout = call.rules.park_timeout or target.settings.timeouts.park
        self._inputs = InputRequests(call, channel)
        self._channel = channel
        self._send = send

    async def finish(self, outcome: Outcome) -> Outcome:
        """Asks and retries until the server gives a final outcome. A round with nothing to ask is polled."""
        rounds = idle_rounds = 0
        deadline = self._clock.now() + self._timeout
        while outcome.needs_input:
            retry = {name: outcome.body[name] for name in ("requestState",) if outcome.body.get(name) is not None}
            requests = jsonrpc.object_at(outcome.body, "inputRequests")
            if len(requests) > self._limits.max_questions:
                raise too_many_questions(len(requests))
            answers = {key: given for key, request in requests.items() if (given := self._inputs.consent_to(request))}
            if requests:
                self._inputs.complete_all_but(requests)
                retry["inputResponses"] = answers
            if len(answers) < len(requests):
                if (rounds := rounds + 1) > self._limits.max_rounds:
                    raise too_many_rounds(self._limits.max_rounds)
                unanswered = {key: request for key, request in requests.items() if key not in answers}
                answers |= await self._ask(unanswered, outcome.body)
                idle_rounds, deadline = 0, self._clock.now() + self._timeout
            elif not retry:
                raise Fault("malformed_response", "The server wants input, but sent neither requests nor state.")
            elif self._clock.now() >= deadline:
                raise Fault("expired", f"The server was still not ready after {self._timeout:g} s (--park-timeout).")
            else:
                await asyncio.sleep(back_off(idle_rounds, first=0.05, most=2))
                idle_rounds += 1
            outcome = await self._retry(retry)
        if not tasks.is_creation(outcome.body):
            self._inputs.complete_all_but({})
        return outcome

    async def _retry(self, retry: Json) -> Outcome:
        try:
            outcome = await self._send(retry)
        except Stale:
            raise UnknownOutcome("the server changed between two rounds of the call") from None
        if outcome.code == jsonrpc.HEADER_MISMATCH:
            raise UnknownOutcome("the tool's schema changed between two rounds of the call")
        return outcome

    async def _ask(self, requests: Json, server_round: Json) -> Json:
        asking = Asking()
        questions = [self._inputs.question(request, partial(asking.take, key)) for key, request in requests.items()]
        await asking.wait(self._channel, questions, self._handover.waiting(questions, server_round))
        for key, answer in asking.answers.items():
            if answer.is_error:
                raise refused(requests[key]["method"], answer)
        return {key: answer.body for key, answer in asking.answers.items()}
