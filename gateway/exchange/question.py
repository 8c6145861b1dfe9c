"""A server's question on its way to a client. It takes one answer, once."""

from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Protocol

from gateway.exchange.background import spawn
from gateway.exchange.faults import NotDelivered
from gateway.exchange.outcome import Outcome
from gateway.wire import jsonrpc, mcp
from gateway.wire.codec import Json


class _State(Enum):
    OPEN = auto()
    SENDING = auto()
    SETTLED = auto()


class Question:
    """Each stage that it passes may replace `params`, and add a step for the answer's way back."""

    __slots__ = ("_deliver", "_observers", "_state", "_steps", "method", "params")

    def __init__(self, method: str, params: Json, deliver: Callable[[Outcome], Awaitable[None]]) -> None:
        self.method = method
        self.params = params
        self._deliver = deliver
        self._state = _State.OPEN
        self._steps: list[Callable[[Json], Json]] = []
        self._observers: list[Callable[[Outcome | None], object]] = []

    @property
    def kind(self) -> str:
        return mcp.QUESTION_KINDS.get(self.method, "other")

    @property
    def is_open(self) -> bool:
        return self._state is _State.OPEN

    @property
    def opens_url(self) -> bool:
        return self.method == mcp.ELICIT and self.params.get("mode") == "url"

    def map_answer(self, step: Callable[[Json], Json]) -> None:
        """The step may raise a `ClientFault` to refuse the answer."""
        self._steps.append(step)

    def when_settled(self, observer: Callable[[Outcome | None], object]) -> None:
        """The observer gets the answer as the client gave it, or None if the question was withdrawn."""
        self._observers.append(observer)

    def prepare(self, answer: Outcome) -> Callable[[], Awaitable[None]]:
        """Checks and translates the answer, and returns what sends it. Only `NotDelivered` reopens the question."""
        translated = answer
        if not answer.is_error:
            for step in reversed(self._steps):
                translated = Outcome(step(translated.body))

        async def send() -> None:
            if self._state is not _State.OPEN:
                return
            self._state = _State.SENDING
            try:
                await self._deliver(translated)
            except NotDelivered:
                if self._state is _State.SENDING:
                    self._state = _State.OPEN
                raise
            finally:
                if self._state is _State.SENDING:
                    self._settle(answer)

        return send

    async def answer(self, answer: Outcome) -> None:
        await self.prepare(answer)()

    def refuse(self, why: str, code: int = jsonrpc.INVALID_REQUEST) -> None:
        spawn(self.answer(Outcome.error(code, why)))

    def withdraw(self) -> None:
        """The server no longer wants an answer."""
        if self._state is _State.OPEN:
            self._settle(None)

    def _settle(self, answer: Outcome | None) -> None:
        self._state = _State.SETTLED
        self._steps.clear()  # they refer back to the question, and the cycle would keep its whole call in memory
        observers, self._observers = self._observers, []
        for observer in observers:
            observer(answer)


def no_answer(method: str, why: str) -> Outcome:
    """What releases a server whose question nobody will answer. It is never consent."""
    return Outcome({"action": "cancel"}) if method == mcp.ELICIT else Outcome.error(jsonrpc.INTERNAL_ERROR, why)


class Channel(Protocol):
    """The way back to the client during a call. Neither method blocks or raises."""

    def notify(self, method: str, params: Json) -> None: ...

    def ask(self, question: Question) -> None: ...


class NoChannel:
    """For the calls that the gateway makes by itself."""

    def notify(self, method: str, params: Json) -> None:
        """Nobody listens."""

    def ask(self, question: Question) -> None:
        question.refuse("No client is there to answer.")
