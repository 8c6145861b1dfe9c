"""Drives a modern server's input rounds for a client that cannot: each input request becomes a question."""

import asyncio
from collections.abc import Awaitable, Callable

from gateway.exchange.call import Call
from gateway.exchange.clock import back_off, resolve
from gateway.exchange.faults import Fault, Stale, UnknownOutcome
from gateway.exchange.outcome import Outcome
from gateway.exchange.question import Channel, Question
from gateway.upstream.target import Target
from gateway.wire import jsonrpc
from gateway.wire.codec import Json


class Rounds:
    """`send` repeats the call with the given members added to its parameters."""

    def __init__(
        self, target: Target, call: Call, channel: Channel, send: Callable[[Json], Awaitable[Outcome]]
    ) -> None:
        self._clock = target.clock
        self._limits = target.settings.limits
        self._patience = call.park_timeout or target.settings.timeouts.park
        self._channel = channel
        self._send = send

    async def finish(self, outcome: Outcome) -> Outcome:
        rounds = idle_rounds = 0
        deadline = self._clock.now() + self._patience
        while outcome.needs_input:
            retry = {name: outcome.body[name] for name in ("requestState",) if outcome.body.get(name) is not None}
            if requests := jsonrpc.object_at(outcome.body, "inputRequests"):
                if (rounds := rounds + 1) > self._limits.max_rounds:
                    raise Fault("round_limit", f"The server asked more than {rounds - 1} times (limits.max_rounds).")
                retry["inputResponses"] = await self._ask(requests)
                idle_rounds, deadline = 0, self._clock.now() + self._patience
            elif not retry:
                raise Fault("malformed_response", "The server wants input, but sent neither requests nor state.")
            elif self._clock.now() >= deadline:
                raise Fault("expired", f"The server was still not ready after {self._patience:g} s (--park-timeout).")
            else:
                await asyncio.sleep(back_off(idle_rounds, first=0.05, most=2))
                idle_rounds += 1
            try:
                outcome = await self._send(retry)
            except Stale:
                raise UnknownOutcome("the server changed between two rounds of the call") from None
            if outcome.code == jsonrpc.HEADER_MISMATCH:
                raise UnknownOutcome("the tool's schema changed between two rounds of the call")
        return outcome

    async def _ask(self, requests: Json) -> Json:
        if len(requests) > self._limits.max_questions:
            raise Fault("question_limit", f"The server asked {len(requests)} questions at once (limits.max_questions).")
        answers: dict[str, Outcome] = {}
        done = asyncio.get_running_loop().create_future()

        def question_for(key: str, request: object) -> Question:
            async def deliver(answer: Outcome) -> None:
                answers[key] = answer
                if answer.is_error or len(answers) == len(requests):
                    resolve(done)

            if not isinstance(request, dict) or not isinstance(request.get("method"), str):
                raise Fault("malformed_response", "One of the server's input requests has no method.")
            return Question(request["method"], jsonrpc.object_at(request, "params"), deliver)

        questions = [question_for(key, request) for key, request in requests.items()]
        try:
            for question in questions:
                self._channel.ask(question)
            await done
        finally:
            for question in questions:
                question.withdraw()
        # A retry has no place for an error, and the gateway invents no answer.
        for key, answer in answers.items():
            if answer.is_error:
                cause = answer.body["message"][:300]
                raise Fault("question_refused", f"The client did not answer {requests[key]['method'][:100]}: {cause}")
        return {key: answer.body for key, answer in answers.items()}
