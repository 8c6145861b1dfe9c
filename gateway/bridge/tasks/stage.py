"""The outermost stage: presents a running call as a task that the gateway holds, and serves requests about it."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from gateway.bridge.tasks import errors, modern_client
from gateway.bridge.tasks.held import HeldTask
from gateway.bridge.tasks.legacy_client import LegacyView, page_of
from gateway.bridge.tasks.listening import TaskListen
from gateway.bridge.tasks.offer import Offer
from gateway.bridge.tasks.promotion import Promotion
from gateway.bridge.tasks.registry import Registry
from gateway.bridge.tasks.sealed_ids import SealedIds
from gateway.config.settings import RouteSettings
from gateway.exchange.background import spawn
from gateway.exchange.call import Call
from gateway.exchange.clock import Clock
from gateway.exchange.faults import ClientFault, Fault
from gateway.exchange.outcome import Outcome
from gateway.exchange.ports import Handler
from gateway.exchange.question import Channel, NoChannel
from gateway.wire import jsonrpc, mcp, tasks
from gateway.wire.sealing import Sealer


class Tasks:
    def __init__(self, settings: RouteSettings, clock: Clock, sealer: Sealer, replica: str) -> None:
        # Each is told once when a held task reaches a final state, at shutdown too.
        self.on_end: list[Callable[[HeldTask], None]] = []
        self._limits = settings.limits
        self._clock = clock
        self._registry = Registry(settings, clock, sealer, replica)
        self._sealed_ids = SealedIds(sealer)
        self._numbers = itertools.count(1)

    @property
    def held(self) -> int:
        return len(self._registry)

    @property
    def unfinished(self) -> int:
        return self._registry.unfinished

    def stage(self, inner: Handler) -> Handler:
        # Not a coroutine, so that an ordinary call gains no frame.
        def route(call: Call, channel: Channel) -> Awaitable[Outcome]:
            method = call.method
            if call.is_notification:
                return inner(call, channel)
            if method == mcp.CALL_TOOL:
                if _takes_a_task(call):
                    return self._call_tool(inner, call, channel)
            elif method in mcp.TASK_METHODS:
                return self._serve(inner, call, channel)
            elif method == mcp.LISTEN and jsonrpc.object_at(call.params, "notifications").get(tasks.LISTEN_FILTER):
                return self._listen(inner, call, channel)
            return inner(call, channel)

        return route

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

        promotion = Promotion(call, channel, self._clock, hold)
        work = spawn(run())
        either: list[asyncio.Future[Any]] = [work, promotion.created]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            promotion.close()
            if promotion.task is None:
                work.cancel()
            else:  # its client will never learn its id
                self._registry.drop(promotion.task, call.interruption or "cancelled", errors.cancelled("the client"))
            raise
        if promotion.task is None:
            return self._sealed_ids.seal(call, work.result()) if _needs_sealed_ids(call) else work.result()
        created = promotion.created.result()
        return Outcome({"task": created} if call.session is not None else created | {"resultType": "task"})

    def _changed(self, task: HeldTask) -> None:
        for observer in self.on_end if task.is_over else ():
            observer(task)

    async def _serve(self, inner: Handler, call: Call, channel: Channel) -> Outcome:
        task_id, session = call.params.get("taskId"), call.session
        if call.method == tasks.LIST:
            if session is None or session.server is None or session.server.era == "legacy":
                return await inner(call, channel)
            if not Offer.of(call).to_client:
                return await inner(call, channel)
            await _check_caller(inner, call, call)
            return Outcome(page_of(self._registry.of_session(session), call.params.get("cursor")))
        if not isinstance(task_id, str) or not self._registry.is_gateway_id(task_id):
            return await (
                self._forward_sealed(inner, call, channel) if _needs_sealed_ids(call) else inner(call, channel)
            )
        errors.require_extension(call)
        task = self._registry.find(call, task_id)
        await _check_caller(inner, call, task.call)
        task.call.caller = call.caller
        return await (modern_client.serve(task, call) if session is None else LegacyView.of(task).serve(call, channel))

    async def _forward_sealed(self, inner: Handler, call: Call, channel: Channel) -> Outcome:
        errors.require_extension(call)
        known = call.params.get("taskId")
        if (own := self._sealed_ids.open(call, known)) is None:
            raise errors.unknown_task()
        call.params = call.params | {"taskId": own}
        outcome = await inner(call, channel)
        return (
            outcome if outcome.is_error or "taskId" not in outcome.body else Outcome(outcome.body | {"taskId": known})
        )

    async def _listen(self, inner: Handler, call: Call, channel: Channel) -> Outcome:
        errors.require_extension(call)
        ids, limit = call.params["notifications"][tasks.LISTEN_FILTER], self._limits.max_subscriptions
        if not isinstance(ids, list) or len(ids) > limit or not all(isinstance(task_id, str) for task_id in ids):
            cause = f"taskIds must be a list of at most {limit} task ids (limits.max_subscriptions)."
            raise ClientFault("invalid_params", cause)
        held: list[HeldTask] = []
        of_server: dict[str, str] = {}
        is_sealed = _needs_sealed_ids(call)
        for task_id in dict.fromkeys(ids):
            if self._registry.is_gateway_id(task_id):
                with contextlib.suppress(ClientFault):  # the acknowledgement leaves it out
                    held.append(self._registry.find(call, task_id))
            elif (own := self._sealed_ids.open(call, task_id) if is_sealed else task_id) is not None:
                of_server[own] = task_id
        if not is_sealed and len(of_server) == len(set(ids)):
            return await inner(call, channel)
        if held:
            await _check_caller(inner, call, held[0].call)
        for task in held:
            task.call.caller = call.caller
        return await TaskListen(channel, held, of_server).run(inner, call)

    def close(self) -> None:
        self._registry.close()


def _takes_a_task(call: Call) -> bool:
    if call.client.era == "legacy":
        return isinstance(call.params.get("task"), dict) and Offer.of(call).to_client
    capabilities = call.client.capabilities
    return "extensions" in capabilities and tasks.has_extension(capabilities)


def _needs_sealed_ids(call: Call) -> bool:
    return call.client.era == "modern" and call.caller.hidden_from_server


async def _check_caller(inner: Handler, call: Call, origin: Call) -> None:
    """Raises unless the server still accepts the credentials of `call`."""
    if not call.caller.checked_upstream:
        return
    # With the capabilities of the call that became the task, so that it needs no upstream session of its own.
    check = origin.aside(mcp.DISCOVER, {})
    check.caller = call.caller
    if (outcome := await inner(check, NoChannel())).is_error:
        raise Fault("upstream_refused", f"The server did not confirm the caller: {outcome.body['message'][:300]}")
