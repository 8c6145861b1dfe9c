"""Takes a modern client's request about a task to the replica that holds the task."""

from gateway.cluster.dispatch.endpoint import modern_method
from gateway.cluster.dispatch.kept_tasks import KeptTasks
from gateway.cluster.dispatch.relay import RelayBroke
from gateway.cluster.dispatch.services import Services
from gateway.core.exchange.reply import Incoming, Reply
from gateway.core.wire import jsonrpc, mcp, tasks
from gateway.core.wire.tasks import replica_of_task


class TaskDispatcher:
    """A task's id names its replica. If that one is gone, the store may still have the result."""

    def __init__(self, services: Services, kept_tasks: KeptTasks) -> None:
        self._services = services
        self._kept_tasks = kept_tasks

    def recognises(self, incoming: Incoming) -> bool:
        return self._holder(incoming) not in (None, self._services.replica)

    def _holder(self, incoming: Incoming) -> str | None:
        method, sealer = modern_method(incoming), self._services.route.context.sealer
        params = jsonrpc.object_at(incoming.message, "params")
        if method in mcp.TASK_METHODS:
            return replica_of_task(sealer, params.get("taskId"))
        wanted = jsonrpc.object_at(params, "notifications").get("taskIds") if method == mcp.LISTEN else None
        # One stream has one server; the acknowledgement tells the client which of its tasks that covers.
        return replica_of_task(sealer, wanted[0]) if isinstance(wanted, list) and wanted else None

    async def dispatch(self, incoming: Incoming, reply: Reply) -> None:
        holder, method = self._holder(incoming), incoming.message["method"]
        assert holder is not None
        try:
            if await self._services.forward_if_alive(holder, incoming, reply, is_stream=method == mcp.LISTEN):
                return
        except RelayBroke as broke:
            if not broke.unread and method != tasks.GET:
                raise
        if method == mcp.LISTEN:
            self._services.route.endpoint.handle(incoming, reply)
        else:
            await self._kept_tasks.serve_modern(incoming, reply)
