"""Runs a tool as a 2025-11-25 server's task, and follows it to an ordinary outcome."""

import asyncio
from collections.abc import Awaitable, Callable

from gateway.core.background import spawn
from gateway.core.exchange.call import TaskObserver
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Connection
from gateway.core.exchange.question import Question
from gateway.core.exchange.task_faults import cancelled
from gateway.core.wire import jsonrpc, mcp, tasks
from gateway.core.wire.codec import Json
from gateway.proxy.bridge.relay import Relay
from gateway.proxy.bridge.server_tasks.polling import Polling


class LegacyServerTask:
    """One task of a legacy server. Its id is taken out of everything that goes to the client."""

    def __init__(self, connection: Connection, relay: Relay, polling: Polling, observer: TaskObserver | None) -> None:
        self._connection = connection
        self._relay = relay
        self._polling = polling
        self._observer = observer
        self._fetch: asyncio.Task[Outcome] | None = None

    async def run(self, create: Callable[[], Awaitable[Outcome]]) -> Outcome:
        self._relay.tap = self  # from the start, because some servers ask before they answer with the task
        try:
            outcome = await create()
            if outcome.is_error or not isinstance(task := outcome.body.get("task"), dict):
                return outcome
            if self._observer is not None:
                self._observer.server_started_task()
            self._relay.applied("core-task-followed")
            self._polling.begin(task)
            outcome = await self._follow()
            return outcome if outcome.is_error else Outcome(mcp.without_meta(outcome.body, tasks.META_RELATED))
        except BaseException:
            await self._polling.leave()
            raise
        finally:
            self._relay.tap = None
            if self._fetch is not None and self._fetch.cancel():
                await asyncio.wait([self._fetch])

    async def _follow(self) -> Outcome:
        """`tasks/result` stays open beside the polls, because servers hold their questions back for it."""
        polling = self._polling
        while polling.status not in tasks.TERMINAL:
            if self._fetch is None:
                self._fetch = spawn(self._connection.request(tasks.RESULT, {"taskId": polling.task_id}))
            await polling.pause(self._fetch)
            if not self._fetch.done():
                await polling.refresh()
                continue
            outcome = await self._fetched()
            if outcome is not None and not outcome.is_error:
                return outcome
            # A stream may drop, and some servers answer with an error where they should wait.
            try:
                await polling.refresh()
            except Fault:
                if outcome is None or outcome.code == jsonrpc.INVALID_PARAMS:
                    raise
                return outcome  # the server forgot the task once it had handed out its error
            if polling.status not in tasks.TERMINAL:
                await polling.pause()
        if polling.status == tasks.CANCELLED:
            self._connection.abandon()  # its work may go on, and ask
            raise cancelled("the server")
        outcome = await self._fetched()
        return outcome if outcome is not None and not outcome.is_error else await polling.request(tasks.RESULT)

    async def _fetched(self) -> Outcome | None:
        if self._fetch is None:
            return None
        await asyncio.wait([self._fetch])
        fetch, self._fetch = self._fetch, None
        try:
            return fetch.result()
        except Fault:
            return None

    def notification(self, method: str, params: Json) -> Json | None:
        if method != tasks.CORE_STATUS:
            return mcp.without_meta(params, tasks.META_RELATED)
        if params.get("taskId") == self._polling.task_id:
            self._polling.take(params)
            if self._polling.status in tasks.TERMINAL:
                self._polling.wake()
        return None

    def question(self, question: Question) -> None:
        related = jsonrpc.object_at(question.params, "_meta").get(tasks.META_RELATED)
        if related is None:
            return
        question.params = mcp.without_meta(question.params, tasks.META_RELATED)
        question.server_task = related
        if self._observer is not None:
            self._observer.server_started_task()
