"""A listen stream that names tasks: the gateway's own, and a server's whose ids are sealed."""

import asyncio
from collections.abc import Awaitable, Callable

from gateway.core.exchange.call import Call
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Handler
from gateway.core.exchange.question import Channel, Question
from gateway.core.wire import jsonrpc, mcp, tasks
from gateway.core.wire.codec import Json
from gateway.proxy.stages.tasks.held import HeldTask


class TaskListen:
    """One `subscriptions/listen` request that names tasks.

    `of_server` maps each id that the server is asked about to the one that the client knows.
    """

    def __init__(self, channel: Channel, held: list[HeldTask], of_server: dict[str, str]) -> None:
        self._channel = channel
        self._held = held
        self._of_server = of_server
        self._is_acknowledged = self._server_honours = False

    async def run(
        self, inner: Handler, call: Call, counted: Callable[[Callable[[], Awaitable[Outcome]]], Awaitable[Outcome]]
    ) -> Outcome:
        """`counted` runs the part of the stream that needs no server as a call in flight."""
        rest = {name: value for name, value in call.params["notifications"].items() if name != tasks.LISTEN_FILTER}
        if self._of_server:
            rest[tasks.LISTEN_FILTER] = list(self._of_server)
        try:
            if any(rest.values()):
                call.params = call.params | {"notifications": rest}
                outcome = await inner(call, self)
                if outcome.is_error or self._server_honours:
                    return outcome
            return await counted(self._follow_held)
        finally:
            for task in self._held:
                if self._changed in task.watchers:
                    task.watchers.remove(self._changed)

    async def _follow_held(self) -> Outcome:
        self._acknowledge({})
        if self._held:
            await asyncio.wait([task.ended for task in self._held])
        return Outcome({})

    def notify(self, method: str, params: Json) -> None:
        if method == mcp.ACKNOWLEDGED:
            self._acknowledge(params)
        elif method != tasks.EXTENSION_STATUS:
            self._channel.notify(method, params)
        elif isinstance(task_id := params.get("taskId"), str) and task_id in self._of_server:
            self._channel.notify(method, params | {"taskId": self._of_server[task_id]})

    def ask(self, question: Question) -> None:
        self._channel.ask(question)

    def _acknowledge(self, params: Json) -> None:
        if self._is_acknowledged:
            return
        honoured = dict(jsonrpc.object_at(params, "notifications"))
        self._is_acknowledged, self._server_honours = True, any(honoured.values())
        agreed = honoured.pop(tasks.LISTEN_FILTER, None)
        ids = [known for own, known in self._of_server.items() if isinstance(agreed, list) and own in agreed]
        if ids := ids + [task.id for task in self._held]:
            honoured[tasks.LISTEN_FILTER] = ids
        self._channel.notify(mcp.ACKNOWLEDGED, params | {"notifications": honoured})
        for task in self._held:
            task.watchers.append(self._changed)
            self._changed(task)  # it may have changed since the client last saw it

    def _changed(self, task: HeldTask) -> None:
        self._channel.notify(tasks.EXTENSION_STATUS, task.details())
        task.collect()
