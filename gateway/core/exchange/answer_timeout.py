"""The limit on an answer's way to the server, since a call's silence does not count while it has a question."""

import asyncio
from dataclasses import dataclass

from gateway.core.clock import Clock
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import UnknownOutcome
from gateway.core.exchange.question import PreparedAnswer


@dataclass(slots=True, frozen=True)
class AnswerTimeout:
    clock: Clock
    # The route's `timeouts.silence`.
    seconds: float

    async def send(self, answer: PreparedAnswer, call: Call | None) -> None:
        sending = asyncio.ensure_future(answer.send())
        try:
            if not await self.clock.wait((call and call.rules.silence_timeout) or self.seconds, sending):
                raise answer_unconfirmed("timeouts.silence")
            sending.result()
        finally:
            sending.cancel()


def answer_unconfirmed(setting: str) -> UnknownOutcome:
    return UnknownOutcome(f"the server did not confirm that it got the answer ({setting})")
