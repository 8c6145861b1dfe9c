"""Gives a call that was taken over the answers that its client has already given."""

import asyncio
from typing import Any

from gateway.core.background import spawn
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Fault, LimitFault, NotDelivered, UnknownOutcome
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Handler
from gateway.core.exchange.question import Channel, Question
from gateway.core.wire import codec, mcp
from gateway.core.wire.codec import Json

_DIVERGED = "the replica that held the call is gone, and the tool did not ask the same questions when it was run again"


def question_digest(method: str, params: Json) -> str:
    return codec.digest([method, mcp.apart_from_meta(params)])


# A new session may ask for the roots where the old one did not, or the other way round.
_ROOTS = question_digest(mcp.LIST_ROOTS, {})


class EarlierAnswers:
    """A channel that answers from what the client already said. Each answer goes once, to an identical question."""

    def __init__(self, earlier: list[list[Any]], latest: list[list[Any]], *, is_replay: bool) -> None:
        """Each entry is a question's digest and its answer.

        `latest` has every question of the latest round, in order, with None for an unanswered one.
        """
        self.answers = earlier + [entry for entry in latest if entry[1] is not None]
        # A resumed call has had its earlier answers.
        self._unused = earlier + latest if is_replay else list(latest)
        self._is_replay = is_replay
        self._failure: Fault | None = None

    async def run(self, handler: Handler, call: Call, channel: Channel) -> Outcome:
        self._channel, self._task = channel, asyncio.current_task()
        try:
            outcome = await handler(call, self)
        except asyncio.CancelledError:
            if self._failure is not None and self._task is not None and not self._task.uncancel():
                raise self._failure from None
            raise
        except (NotDelivered, LimitFault) as fault:  # true of this replica, but not of the call
            raise UnknownOutcome(
                f"the replica that held the call is gone, and taking over failed ({fault.reason})"
            ) from None
        if self._expects_more:
            raise UnknownOutcome(_DIVERGED)
        return outcome

    @property
    def _expects_more(self) -> bool:
        return self._is_replay and any(digest != _ROOTS and answer is not None for digest, answer in self._unused)

    def notify(self, method: str, params: Json) -> None:
        self._channel.notify(method, params)

    def ask(self, question: Question) -> None:
        digest = question_digest(question.method, question.params)
        if self._failure is not None:
            return
        if (entry := next((entry for entry in self._unused if entry[0] == digest), None)) is not None:
            self._unused.remove(entry)
        if entry is not None and entry[1] is not None:
            spawn(self._answer(question, entry[1]))
        elif entry is None and self._expects_more and digest != _ROOTS:
            self._fail(UnknownOutcome(_DIVERGED))
        else:
            self._channel.ask(question)

    async def _answer(self, question: Question, answer: Json) -> None:
        try:
            await question.answer(Outcome(answer))
        except Fault as fault:
            if question.is_open:  # it provably did not arrive
                self._channel.ask(question)
            else:
                self._fail(fault)

    def _fail(self, fault: Fault) -> None:
        if self._failure is None and self._task is not None:
            self._failure = fault
            self._task.cancel()
