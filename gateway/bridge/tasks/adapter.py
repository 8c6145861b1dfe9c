"""The bridge's part: between peers of different revisions, a server's task becomes an ordinary outcome."""

from collections.abc import Awaitable

from gateway.bridge.catalog import ToolCatalog
from gateway.bridge.parameter_headers import call_tool
from gateway.bridge.relay import Relay
from gateway.bridge.tasks import errors
from gateway.bridge.tasks.legacy_server import LegacyServerTask
from gateway.bridge.tasks.modern_server import ModernServerTask
from gateway.bridge.tasks.offer import Offer
from gateway.bridge.tasks.polling import Polling
from gateway.bridge.tasks.promotion import Promotion
from gateway.config.settings import RouteSettings
from gateway.exchange.call import Call
from gateway.exchange.clock import Clock
from gateway.exchange.faults import Fault, method_not_found
from gateway.exchange.input_requests import FOLLOWS_TASKS, InputRequests
from gateway.exchange.outcome import Outcome
from gateway.exchange.ports import Connection
from gateway.wire import jsonrpc, mcp, tasks
from gateway.wire.codec import Json


class TaskAdapter:
    def __init__(self, catalog: ToolCatalog, settings: RouteSettings, clock: Clock) -> None:
        self._catalog = catalog
        self._settings = settings
        self._clock = clock

    def call_tool(self, call: Call, connection: Connection, relay: Relay, params: Json) -> Awaitable[Outcome]:
        if call.resume_from is not None:  # taken over from another replica: the request is already running
            return connection.request(mcp.CALL_TOOL, params)
        server = connection.server
        if (promotion := Promotion.of(call)) is not None:
            promotion.watch(relay.vigil)
        if server.era == "modern":
            if call.session is not None and (promotion is not None or Offer.of(call).by_server):
                return self._call_modern(call, connection, relay, params, promotion)
            if promotion is not None and not call.relays_rounds:  # the operator's rules must see the task's questions
                return self._hold_modern(call, connection, relay, params, promotion)
        elif call.client.revision != server.revision or (promotion is not None and promotion.task is not None):
            if call.client.revision == server.revision:  # the server was rolled back since the task began
                params = {name: value for name, value in params.items() if name != "task"}
            if promotion is not None and call.promote_after is not None:
                promotion.after(call.promote_after)
            if server.revision == tasks.CORE_REVISION and tasks.has_core_tasks(server.capabilities):
                return self._call_legacy(call, connection, relay, params, promotion)
        return call_tool(self._catalog, call, connection, params)

    async def _call_modern(
        self, call: Call, connection: Connection, relay: Relay, params: Json, promotion: Promotion | None
    ) -> Outcome:
        offer = Offer.of(call)
        if promotion is not None:
            if call.caller.checked_upstream:  # a challenge must reach the client's transport, which a task cannot do
                await connection.request(mcp.DISCOVER, {})
            promotion.now()  # this client chooses, so it gets a task whatever the server does
            relay.applied("core-task-held")
        if offer.by_server:
            call.attachments[FOLLOWS_TASKS] = True
        outcome = await call_tool(self._catalog, call, connection, params)
        if outcome.is_error or not offer.by_server or not tasks.is_creation(outcome.body):
            return outcome
        relay.applied("extension-task-followed")
        return await self._follow_modern(call, connection, relay, outcome.body)

    async def _hold_modern(
        self, call: Call, connection: Connection, relay: Relay, params: Json, promotion: Promotion
    ) -> Outcome:
        outcome = await call_tool(self._catalog, call, connection, params)
        if outcome.is_error or not tasks.is_creation(outcome.body):
            return outcome
        promotion.when_possible()
        return await self._follow_modern(call, connection, relay, outcome.body)

    async def _follow_modern(self, call: Call, connection: Connection, relay: Relay, created: Json) -> Outcome:
        polling = Polling(call, connection, relay, self._settings, self._clock)
        inputs = InputRequests.of(call, relay)
        return await ModernServerTask(relay, polling, inputs, self._settings.limits).follow(created)

    async def _call_legacy(
        self, call: Call, connection: Connection, relay: Relay, params: Json, promotion: Promotion | None
    ) -> Outcome:
        async def send(as_task: bool) -> Outcome:
            if not as_task:
                return await call_tool(self._catalog, call, connection, params)
            augmented = params | {"task": {"ttl": round(self._settings.timeouts.task_ttl * 1000)}}
            polling = Polling(call, connection, relay, self._settings, self._clock)
            task = LegacyServerTask(connection, relay, polling, promotion)
            outcome = await task.run(lambda: call_tool(self._catalog, call, connection, augmented))
            if polling.task_id:
                started.append(polling.task_id)
            return outcome

        started: list[str] = []
        support = await self._catalog.task_support(call, connection)
        outcome = await send(as_task := support == "required" or (support == "optional" and promotion is not None))
        if outcome.failed and not started:
            self._catalog.forget(call)  # the tool's task support may have changed
            # A tool can pass this error on from elsewhere. It did not run only if the server must refuse a plain call.
            was_refused = outcome.code == jsonrpc.METHOD_NOT_FOUND and not as_task
            if was_refused and await self._catalog.task_support(call, connection) == "required":
                return await send(as_task=True)
        return outcome


def refusal_across_eras(call: Call) -> Fault:
    """For a request about a task that the gateway does not hold. No task of the server's is known to this client."""
    if call.session is not None and not Offer.of(call).to_client:
        return method_not_found(call.method)
    errors.require_extension(call)
    return errors.unknown_task()
