"""A legacy client's call on the one session of `sessions.state: shared`, where other clients are at work too."""

from collections.abc import Mapping

from gateway.exchange.call import ClientSession
from gateway.exchange.outcome import Outcome
from gateway.upstream.legacy.connection import LegacyConnection
from gateway.wire import jsonrpc, mcp, tasks
from gateway.wire.codec import Json


class SharedSessionConnection(LegacyConnection):
    """The server cannot tell the clients apart, so their log levels and tasks are kept apart here."""

    async def request(self, method: str, params: Json, headers: Mapping[str, str] | None = None) -> Outcome:
        client, owners = self.call.session, self.session.router.client_tasks
        assert client is not None
        if method in (tasks.GET, tasks.CANCEL, tasks.RESULT) and owners.get(str(params.get("taskId"))) is not client:
            return Outcome.error(jsonrpc.INVALID_PARAMS, "Task not found")
        outcome = await super().request(method, params, headers)
        if outcome.is_error:
            return outcome
        if method == tasks.LIST and isinstance(listed := outcome.body.get("tasks"), list):
            own = [task for task in listed if isinstance(task, dict) and owners.get(str(task.get("taskId"))) is client]
            return Outcome(outcome.body | {"tasks": own})
        if "task" in params and isinstance(task_id := jsonrpc.object_at(outcome.body, "task").get("taskId"), str):
            _keep_until_client_leaves(owners, task_id, client)
        return outcome

    def take_notification(self, method: str, params: Json) -> None:
        level = self.call.log_level
        if method != mcp.LOG or level is None or mcp.reaches_level(params.get("level"), level):
            super().take_notification(method, params)


def _keep_until_client_leaves(owners: dict[str, ClientSession], task_id: str, client: ClientSession) -> None:
    if not client.closed:
        owners[task_id] = client
        client.on_close.append(lambda: owners.pop(task_id, None))
