"""A route's endpoint among replicas. A plain modern call passes straight through, and never needs the store."""

import asyncio
from collections.abc import Awaitable, Callable

from gateway.cluster.kept_tasks import KeptTasks
from gateway.cluster.relay import RelayBroke
from gateway.cluster.retries import Retries
from gateway.cluster.services import Services
from gateway.cluster.session_message import could_be_session
from gateway.cluster.sessions import Sessions
from gateway.downstream.endpoint import is_modern
from gateway.exchange.background import spawn
from gateway.exchange.faults import Challenge, ClientFault, as_fault
from gateway.exchange.reply import Incoming, Reply, refuse
from gateway.exchange.task_ids import replica_of_task
from gateway.wire import jsonrpc, mcp, sealing, tasks

_Dispatcher = Callable[[Incoming, Reply], Awaitable[None]]


class ClusterEndpoint:
    def __init__(self, services: Services) -> None:
        self.dispatching: set[asyncio.Task[None]] = set()
        self.retries = Retries(services)
        self._kept_tasks = KeptTasks(services)
        self.sessions = Sessions(services, self._kept_tasks)
        self.services = services
        self._local = services.route.endpoint

    def handle(self, incoming: Incoming, reply: Reply) -> None:
        if (dispatcher := self._dispatcher_for(incoming)) is None:
            self._local.handle(incoming, reply)
            return
        self.dispatching.add(task := spawn(self._dispatch(dispatcher, incoming, reply)))
        task.add_done_callback(self.dispatching.discard)
        # An answer, a cancellation or a DELETE counts even if its client does not wait for the receipt.
        if incoming.verb == "GET" or _is_request(incoming.message):
            reply.on_hang_up = task.cancel

    def _dispatcher_for(self, incoming: Incoming) -> _Dispatcher | None:
        message = incoming.message
        if incoming.headers is None:  # its session lives and dies with one connection
            return None
        if incoming.verb != "POST" or isinstance(message, list):
            return self.sessions.dispatch if could_be_session(incoming.session_id) else None
        if jsonrpc.problem(message) is not None:
            return None
        method, is_request = message.get("method"), _is_request(message)
        if not is_modern(incoming):
            if method == mcp.INITIALIZE and is_request:
                return self.sessions.initialize
            return self.sessions.dispatch if could_be_session(incoming.session_id) else None
        if not is_request:
            return None
        if method in mcp.ASKING:
            state = jsonrpc.object_at(message, "params").get("requestState")
            return self.retries.dispatch if isinstance(state, str) and sealing.looks_sealed(state) else None
        return None if self._task_holder(incoming) in (None, self.services.replica) else self._to_task_holder

    async def _dispatch(self, dispatcher: _Dispatcher, incoming: Incoming, reply: Reply) -> None:
        try:
            await dispatcher(incoming, reply)
        except Exception as error:
            fault, message = as_fault(error), incoming.message
            self.services.route.context.on_refusal(fault)
            is_request = _is_request(message)
            if is_request and not is_modern(incoming) and not isinstance(fault, Challenge | ClientFault):
                fault.status = 200  # some legacy clients drop their whole connection at any other
            refuse(reply, jsonrpc.id_of(message) if is_request else None, fault)

    def _task_holder(self, incoming: Incoming) -> str | None:
        method, params = incoming.message["method"], jsonrpc.object_at(incoming.message, "params")
        sealer = self.services.route.context.sealer
        if method in mcp.TASK_METHODS:
            return replica_of_task(sealer, params.get("taskId"))
        wanted = jsonrpc.object_at(params, "notifications").get("taskIds") if method == mcp.LISTEN else None
        # One stream has one server; the acknowledgement tells the client which of its tasks that covers.
        return replica_of_task(sealer, wanted[0]) if isinstance(wanted, list) and wanted else None

    async def _to_task_holder(self, incoming: Incoming, reply: Reply) -> None:
        holder, is_listen = self._task_holder(incoming), incoming.message["method"] == mcp.LISTEN
        assert holder is not None
        if await self.services.membership.standing(holder) != "dead":
            try:
                await self.services.forward(holder, incoming, reply, is_stream=is_listen)
                return
            except RelayBroke as broke:
                if not broke.unread and incoming.message["method"] != tasks.GET:
                    raise
        if is_listen:
            self._local.handle(incoming, reply)
        else:
            await self._kept_tasks.serve_modern(incoming, reply)


def _is_request(message: object) -> bool:
    return isinstance(message, dict) and "method" in message and "id" in message
