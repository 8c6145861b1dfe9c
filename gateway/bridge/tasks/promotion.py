"""The moment at which a call becomes a task. The stage prepares for it; the bridge, which sees the server, decides."""

import asyncio
from collections.abc import Callable

from gateway.bridge.tasks.held import HeldTask
from gateway.bridge.watchdog import Vigil
from gateway.exchange.call import Call
from gateway.exchange.clock import Clock, Timer
from gateway.exchange.faults import LimitFault
from gateway.exchange.question import Channel, Question
from gateway.wire import tasks
from gateway.wire.codec import Json


class Promotion:
    """The call's channel: it leads to the client's request until there is a task, and to the task from then on."""

    def __init__(self, call: Call, channel: Channel, clock: Clock, hold: Callable[[], HeldTask]) -> None:
        self.task: HeldTask | None = None
        # Resolves to the task as it was created.
        self.created: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self._vigil: Vigil | None = None
        self._call = call
        self._channel = channel
        self._clock = clock
        self._hold: Callable[[], HeldTask] | None = hold
        self._timer: Timer | None = None
        self._is_wanted = False
        self._open_questions = 0
        call.attachments[Promotion] = self

    @staticmethod
    def of(call: Call) -> "Promotion | None":
        """None where the client cannot be given a task."""
        return call.attachments.get(Promotion)

    def watch(self, vigil: Vigil | None) -> None:
        """A task may be silent for its whole life."""
        self._vigil = vigil
        if vigil is not None and self.task is not None:
            vigil.allow(self.task.ttl)

    def now(self) -> None:
        """Raises a `LimitFault` if there is no room."""
        if self.task is not None or self._hold is None:
            return
        self._channel = self.task = task = self._hold()
        self._call.park_timeout = task.ttl
        self.watch(self._vigil)
        self.created.set_result(task.summary())

    def when_possible(self) -> None:
        """For a modern client, who must take a plain result too. It first answers what it has been asked."""
        self._is_wanted = True
        if not self._open_questions and tasks.has_extension(self._call.client.capabilities):
            try:
                self.now()
            except LimitFault:
                self._is_wanted = False

    def after(self, seconds: float) -> None:
        """Or at the first question, if that comes sooner."""
        if self._timer is None:
            self._timer = self._clock.call_later(seconds, self.when_possible)

    def close(self) -> None:
        self._hold = None
        if self._timer is not None:
            self._timer.cancel()

    def notify(self, method: str, params: Json) -> None:
        self._channel.notify(method, params)

    def ask(self, question: Question) -> None:
        if self._timer is not None:
            self.when_possible()
        if self.task is None:
            self._open_questions += 1
            question.when_settled(self._settled)
        self._channel.ask(question)

    def _settled(self, _answer: object) -> None:
        self._open_questions -= 1
        if self._is_wanted:
            self.when_possible()
