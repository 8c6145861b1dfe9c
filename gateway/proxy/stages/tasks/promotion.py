"""Decides when a call becomes a task that the gateway holds."""

import asyncio
from collections.abc import Callable

from gateway.core.clock import Clock, Timer
from gateway.core.exchange.call import Call, Server
from gateway.core.exchange.faults import LimitFault
from gateway.core.exchange.question import Channel, Question, WatchedChannel
from gateway.core.wire import tasks
from gateway.core.wire.codec import Json
from gateway.proxy.stages.tasks.held import HeldTask


class Promotion(WatchedChannel):
    """A call that may become a task. It is the call's `TaskObserver`, and acts on what the bridge reports.

    It is also the call's channel, which leads to the client's request until there is a task, and then to the task.
    """

    def __init__(self, call: Call, channel: Channel, clock: Clock, hold: Callable[[], HeldTask]) -> None:
        self.task: HeldTask | None = None
        # Resolves to the task as it was created.
        self.created: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self._call = call
        super().__init__(channel)
        self._clock = clock
        self._hold: Callable[[], HeldTask] | None = hold
        self._timer: Timer | None = None
        self._is_wanted = False
        self._open_questions = 0

    def about_to_send(self, server: Server) -> None:
        if server.era == "modern":
            self._promote()  # a legacy client asked for a task, so it gets one whatever the server does
        elif self._call.rules.promote_after is not None and self._timer is None:
            self._timer = self._clock.call_later(self._call.rules.promote_after, self._promote_when_possible)

    def server_started_task(self) -> None:
        self._promote_when_possible()

    def server_reported(self, message: str, *, is_last: bool) -> None:
        if self.task is not None:
            self.task.report(message, is_last=is_last)

    def _promote(self) -> None:
        """Raises a `LimitFault` if there is no room."""
        if self.task is not None or self._hold is None:
            return
        self._channel = self.task = task = self._hold()
        self._call.is_task = True
        self._call.wait_as_long_as_task(task.ttl)
        self.created.set_result(task.summary())

    def _promote_when_possible(self) -> None:
        """A modern client first answers its open questions. With no room for a task, it gets a plain result."""
        self._is_wanted = True
        if not self._open_questions and tasks.has_extension(self._call.client.capabilities):
            try:
                self._promote()
            except LimitFault:
                self._is_wanted = False

    def close(self) -> None:
        self._hold = self._call.task_observer = None
        if self._timer is not None:
            self._timer.cancel()

    def on_question(self, question: Question) -> None:
        if self._timer is not None:  # a question does not wait for `promote_after`
            self._promote_when_possible()
        if self.task is None:
            self._open_questions += 1
            question.when_settled(self._settled)

    def _settled(self, _answer: object) -> None:
        self._open_questions -= 1
        if self._is_wanted:
            self._promote_when_possible()
