"""The outermost stage: presents a running call as a task that the gateway holds, and serves requests about it."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from gateway.config.settings import RouteSettings
from gateway.core.background import spawn
from gateway.core.clock import Clock
from gateway.core.exchange import task_faults
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import LimitFault
from gateway.core.exchange.input_requests import AnswerTimeout
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Handler
from gateway.core.exchange.question import Channel
from gateway.core.wire import mcp, tasks
from gateway.core.wire.sealing import Sealer
from gateway.proxy.stages.tasks.held import HeldTask
from gateway.proxy.stages.tasks.legacy_client import LegacyView
from gateway.proxy.stages.tasks.ownership import Ledger, SealedIds
from gateway.proxy.stages.tasks.registry import Promotion, Registry
from gateway.proxy.stages.tasks.requests import Gates, TaskRequests, needs_ledger, needs_sealed_ids


class Tasks:
    """The tasks stage of one route. It lets a tool call become a task, and routes the requests about tasks."""

    def __init__(
        self,
        settings: RouteSettings,
        clock: Clock,
        sealer: Sealer,
        replica: str,
        gates: Sequence[Callable[[Handler], Handler]] = (),
        on_end: Callable[[HeldTask], None] | None = None,
    ) -> None:
        """`gates` are the inner stages that a request must pass even if it ends here."""
        # Told once when a held task reaches a final state, at shutdown too.
        self._on_end = on_end
        self._limits = settings.limits
        self._clock = clock
        self._answer_timeout = lambda: AnswerTimeout(clock, settings.timeouts.silence)
        self._registry = Registry(settings, clock, sealer, replica)
        self._sealed_ids = SealedIds(sealer)
        self._ledger = Ledger(settings, clock)
        self._gates = Gates(gates)
        self._numbers = itertools.count(1)

    @property
    def held(self) -> int:
        return len(self._registry)

    @property
    def unfinished(self) -> int:
        return self._registry.unfinished

    def stage(self, inner: Handler) -> Handler:
        requests = TaskRequests(
            inner, self._gates, self._limits, self._registry, self._sealed_ids, self._ledger, self._answer_timeout
        )

        # Not a coroutine, so that an ordinary call gains no frame.
        def route(call: Call, channel: Channel) -> Awaitable[Outcome]:
            method = call.method
            if method == mcp.CALL_TOOL:
                if _may_become_a_task(call) and not call.is_notification:
                    return self._start(inner, call, channel)
            elif method in mcp.TASK_METHODS:
                return requests.serve(call, channel)
            elif method == mcp.LISTEN and call.session is None:
                return requests.listen(call, channel)
            return inner(call, channel)

        return route

    def _start(self, inner: Handler, call: Call, channel: Channel) -> Awaitable[Outcome]:
        if needs_ledger(call):
            return self._call_by_ledger(inner, call, channel)
        if call.client.era == "modern" or call.task_offer.to_client:
            return self._call_tool(inner, call, channel)
        return inner(call, channel)

    async def _call_by_ledger(self, inner: Handler, call: Call, channel: Channel) -> Outcome:
        try:
            self._ledger.make_room(call)
        except LimitFault as fault:
            return await self._gates.refuse(call, fault)
        outcome = await (self._call_tool(inner, call, channel) if call.task_offer.to_client else inner(call, channel))
        if call.server is not None and call.server.era == "legacy":
            self._ledger.enter(call, outcome)
        return outcome

    async def _call_tool(self, inner: Handler, call: Call, channel: Channel) -> Outcome:
        async def run() -> Outcome:
            try:
                return await inner(call, promotion)
            finally:
                promotion.close()

        def hold() -> HeldTask:
            task = self._registry.hold(call, work)
            task.watchers.append(self._changed)
            if call.session is not None:
                LegacyView(task, call.session, next(self._numbers))
            return task

        call.task_observer = promotion = Promotion(call, channel, self._clock, hold)
        work = spawn(run())
        either: list[asyncio.Future[Any]] = [work, promotion.created]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            promotion.close()
            if promotion.task is None:
                work.cancel()
            else:  # its client will never learn its id
                self._registry.drop(
                    promotion.task, call.interruption or "cancelled", task_faults.cancelled("the client")
                )
            raise
        if promotion.task is None:
            return self._sealed_ids.seal(call, work.result()) if needs_sealed_ids(call) else work.result()
        created = promotion.created.result()
        return Outcome({"task": created} if call.session is not None else created | {"resultType": "task"})

    def _changed(self, task: HeldTask) -> None:
        if task.is_over and self._on_end is not None:
            self._on_end(task)

    def close(self) -> None:
        self._registry.close()


def _may_become_a_task(call: Call) -> bool:
    if call.client.era == "legacy":
        return isinstance(call.params.get("task"), dict)
    capabilities = call.client.capabilities
    return "extensions" in capabilities and tasks.has_extension(capabilities)
