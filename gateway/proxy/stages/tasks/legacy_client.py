"""Serves a held task to a 2025-11-25 client."""

import asyncio

from gateway.core.exchange.call import Call, ClientSession
from gateway.core.exchange.faults import ClientFault
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Channel, Question
from gateway.core.exchange.task_faults import cancelled
from gateway.core.wire import mcp, tasks
from gateway.core.wire.codec import Json
from gateway.proxy.stages.tasks.held import HeldTask

_PAGE_SIZE = 100


class LegacyView:
    """A held task as its legacy client sees it.

    Questions travel on an open `tasks/result` request. Notifications do too, or else on the session's own stream.
    """

    def __init__(self, task: HeldTask, session: ClientSession, number: int) -> None:
        # The task's place in `tasks/list`.
        self.number = number
        self._task = task
        self._session = session
        self._fetches: list[Channel] = []
        # The `tasks/result` request that carried each open question.
        self._carriers: dict[Question, Channel | None] = {}
        task.view = self
        task.on_notification = self._notify
        task.watchers.append(self._changed)

    @staticmethod
    def of(task: HeldTask) -> "LegacyView":
        assert isinstance(task.view, LegacyView)
        return task.view

    async def serve(self, call: Call, channel: Channel) -> Outcome:
        task = self._task
        if call.method == tasks.RESULT:
            return await self._result(call, channel)
        if call.method == tasks.CANCEL:
            was_over = task.is_over
            task.interrupt("cancelled", cancelled("the client"))
            if was_over or task.status != tasks.CANCELLED:
                raise ClientFault("task_ended", f"The task cannot be cancelled: it is already {task.status}.")
        if task.status == tasks.CANCELLED:
            task.collect()
        return Outcome(task.summary())

    async def _result(self, call: Call, channel: Channel) -> Outcome:
        task = self._task
        call.wait_as_long_as_task(task.ttl)
        self._fetches.append(channel)
        try:
            self._send_questions()
            await asyncio.shield(task.ended)
        finally:
            # A cancelled request takes its questions back from the client, so the next one asks them again.
            self._fetches.remove(channel)
            self._carriers = {asked: None if by is channel else by for asked, by in self._carriers.items()}
            self._send_questions()
        task.collect()
        outcome = task.outcome()
        return outcome if outcome.is_error else Outcome(self._related(outcome.body))

    def _changed(self, task: HeldTask) -> None:
        self._session.feed.notify(tasks.CORE_STATUS, task.summary())
        self._send_questions()

    def _send_questions(self) -> None:
        carriers, self._carriers = self._carriers, {}
        for question in self._task.questions.values():
            if question not in carriers:
                question.params = self._related(question.params)
                question.names_held_task = True
                question.when_offered(self._use_latest_credentials)
            self._carriers[question] = carriers.get(question)
        for question, carrier in list(self._carriers.items()):
            if carrier is None and self._fetches and question.is_open:
                self._carriers[question] = self._fetches[-1]
                self._fetches[-1].ask(question)

    def _use_latest_credentials(self, _answer: Json) -> None:
        """An answer goes to the server with the credentials that it came with."""
        self._task.call.caller = self._session.caller

    def _notify(self, method: str, params: Json) -> None:
        (self._fetches[-1] if self._fetches else self._session.feed).notify(method, self._related(params))

    def _related(self, value: Json) -> Json:
        return mcp.with_meta(value, tasks.META_RELATED, {"taskId": self._task.id})


def page_of(held: list[HeldTask], cursor: object) -> Json:
    """The cursor is the number of the last task listed, so it stays right when tasks come and go."""
    if cursor is not None:
        if not (isinstance(cursor, str) and cursor.isascii() and cursor.isdigit() and len(cursor) < 20):
            raise ClientFault("invalid_params", "The cursor is not one that tasks/list gave.")
        held = [task for task in held if LegacyView.of(task).number > int(cursor)]
    page: Json = {"tasks": [task.summary() for task in held[:_PAGE_SIZE]]}
    if len(held) > _PAGE_SIZE:
        page["nextCursor"] = str(LegacyView.of(held[_PAGE_SIZE - 1]).number)
    return page
