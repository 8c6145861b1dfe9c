"""Sends a tool call. Between peers of different revisions, a server's task becomes an ordinary outcome."""

from collections.abc import Awaitable

from gateway.config.settings import RouteSettings
from gateway.core.clock import Clock
from gateway.core.exchange import task_faults
from gateway.core.exchange.call import Call, Server, TaskObserver, TaskOffer
from gateway.core.exchange.faults import Fault, method_not_found
from gateway.core.exchange.input_requests import InputRequests
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Connection
from gateway.core.wire import jsonrpc, mcp, tasks
from gateway.core.wire.codec import Json
from gateway.proxy.bridge.catalog import ToolCatalog, call_tool
from gateway.proxy.bridge.relay import Relay
from gateway.proxy.bridge.server_tasks.following import LegacyServerTask, ModernServerTask, Polling

_CORE_TASKS: Json = {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}


def offer_tasks(call: Call, server: Server, own: Json, translated: Json) -> Json:
    """The capabilities that the client is told, from the server's `own` and their translation."""
    if call.client.era == "modern":
        is_offered = server.era == "legacy" and (tasks.has_core_tasks(own) or call.rules.promotes_tasks)
        return tasks.with_extension(translated) if is_offered else translated
    by_server = server.era == "modern" and tasks.has_extension(own)
    if by_server and call.client.revision == tasks.CORE_REVISION:
        translated = translated | {"tasks": _CORE_TASKS}
    if call.session is not None and call.session.task_offer is None:
        call.session.task_offer = TaskOffer(by_server, tasks.has_core_tasks(translated))
    return translated


def with_task_support(page: Json) -> Json:
    """Marks each of a modern server's tools as one that a legacy client may run as a task."""
    if not isinstance(tools := page.get("tools"), list):
        return page
    return page | {"tools": [_optional(tool) if isinstance(tool, dict) else tool for tool in tools]}


def _optional(tool: Json) -> Json:
    return tool | {"execution": jsonrpc.object_at(tool, "execution") | {"taskSupport": "optional"}}


class TaskAdapter:
    """Decides whether the gateway must follow the server's task itself, and does so in the server's era."""

    def __init__(self, catalog: ToolCatalog, settings: RouteSettings, clock: Clock) -> None:
        self._catalog = catalog
        self._settings = settings
        self._clock = clock

    def call_tool(self, call: Call, connection: Connection, relay: Relay, params: Json) -> Awaitable[Outcome]:
        if call.inherited.request is not None:  # the request is already running
            return connection.request(mcp.CALL_TOOL, params)
        server, observer = connection.server, call.task_observer
        if server.era == "modern":
            if call.session is not None and (observer is not None or call.task_offer.by_server):
                return self._call_for_legacy_client(call, connection, relay, params)
            # A review that has come from another replica has no request left that could be answered with a task.
            has_moved = call.session is None and call.inherited.place is not None
            if has_moved or (observer is not None and not call.passes_rounds_through):  # rules must see its questions
                return self._call_for_modern_client(call, connection, relay, params, observer)
        elif call.client.revision != server.revision or call.is_task:
            if call.client.revision == server.revision:  # the server was rolled back since the task began
                params = {name: value for name, value in params.items() if name != "task"}
            if observer is not None:
                observer.about_to_send(server)
            if server.revision == tasks.CORE_REVISION and tasks.has_core_tasks(server.capabilities):
                return self._call_legacy_server(call, connection, relay, params)
        return call_tool(self._catalog, call, connection, params)

    async def _call_for_legacy_client(self, call: Call, connection: Connection, relay: Relay, params: Json) -> Outcome:
        if call.task_observer is not None:
            if call.caller.checked_upstream:  # a challenge must reach the client's transport, which a task cannot do
                await connection.request(mcp.DISCOVER, {})
            call.task_observer.about_to_send(connection.server)
            relay.applied("core-task-held")
        call.follows_tasks = call.task_offer.by_server
        outcome = await call_tool(self._catalog, call, connection, params)
        if outcome.is_error or not call.follows_tasks or not tasks.is_creation(outcome.body):
            return outcome
        relay.applied("extension-task-followed")
        return await self._follow_modern(call, connection, relay, outcome.body)

    async def _call_for_modern_client(
        self, call: Call, connection: Connection, relay: Relay, params: Json, observer: TaskObserver | None
    ) -> Outcome:
        outcome = await call_tool(self._catalog, call, connection, params)
        if outcome.is_error or not tasks.is_creation(outcome.body):
            return outcome
        if observer is not None:
            observer.server_started_task()
        return await self._follow_modern(call, connection, relay, outcome.body)

    async def _follow_modern(self, call: Call, connection: Connection, relay: Relay, created: Json) -> Outcome:
        polling = Polling(call, connection, relay, self._settings, self._clock)
        inputs = InputRequests(call, relay)
        return await ModernServerTask(relay, polling, inputs, self._settings.limits).follow(created)

    async def _call_legacy_server(self, call: Call, connection: Connection, relay: Relay, params: Json) -> Outcome:
        observer = call.task_observer

        async def send(as_task: bool) -> Outcome:
            if not as_task:
                return await call_tool(self._catalog, call, connection, params)
            augmented = params | {"task": {"ttl": round(self._settings.timeouts.task_ttl * 1000)}}
            polling = Polling(call, connection, relay, self._settings, self._clock)
            task = LegacyServerTask(connection, relay, polling, observer)
            outcome = await task.run(lambda: call_tool(self._catalog, call, connection, augmented))
            if polling.task_id:
                started.append(polling.task_id)
            return outcome

        started: list[str] = []
        support = await self._catalog.task_support(call, connection)
        outcome = await send(as_task := support == "required" or (support == "optional" and observer is not None))
        if outcome.failed and not started:
            self._catalog.forget(call)  # the tool's task support may have changed
            # A tool can pass this error on from elsewhere. It did not run only if the server must refuse a plain call.
            was_refused = outcome.code == jsonrpc.METHOD_NOT_FOUND and not as_task
            if was_refused and await self._catalog.task_support(call, connection) == "required":
                return await send(as_task=True)
        return outcome


def refusal_across_eras(call: Call) -> Fault:
    """For a request about a task that the gateway does not hold. No task of the server's is known to this client."""
    if call.session is not None and not call.task_offer.to_client:
        return method_not_found(call.method)
    task_faults.require_extension(call)
    return task_faults.unknown_task()
