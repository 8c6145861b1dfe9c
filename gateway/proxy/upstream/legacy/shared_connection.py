"""A legacy client's call on the one session of `sessions.state: shared`, where other clients are at work too."""

from collections.abc import Mapping

from gateway.core.exchange.outcome import Outcome
from gateway.core.wire import jsonrpc, mcp, tasks
from gateway.core.wire.codec import Json
from gateway.proxy.upstream.legacy.connection import LegacyConnection


class SharedSessionConnection(LegacyConnection):
    """The server cannot tell the clients apart, so their log levels, tasks and URL elicitations are kept apart here."""

    async def request(self, method: str, params: Json, headers: Mapping[str, str] | None = None) -> Outcome:
        if method in (tasks.GET, tasks.CANCEL, tasks.RESULT) and not self._owns(params):
            return Outcome.error(jsonrpc.INVALID_PARAMS, "Task not found")
        outcome = await super().request(method, params, headers)
        if outcome.is_error:
            return outcome
        if method == tasks.LIST and isinstance(listed := outcome.body.get("tasks"), list):
            own = [task for task in listed if isinstance(task, dict) and self._owns(task)]
            return Outcome(outcome.body | {"tasks": own})
        if "task" in params and isinstance(task_id := jsonrpc.object_at(outcome.body, "task").get("taskId"), str):
            self._keep_until_client_leaves(("task", task_id))
        return outcome

    def take_name(self, kind: str, name: object) -> None:
        super().take_name(kind, name)
        if kind == "elicitation" and isinstance(name, str):  # it is usually completed after the call has ended
            self._keep_until_client_leaves((kind, name))

    def take_notification(self, method: str, params: Json) -> None:
        level = self.call.log_level
        if method != mcp.LOG or level is None or mcp.reaches_level(params.get("level"), level):
            super().take_notification(method, params)

    def _owns(self, task: Json) -> bool:
        return self.session.router.named_clients.get(("task", str(task.get("taskId")))) is self.call.session

    def _keep_until_client_leaves(self, name: tuple[str, str]) -> None:
        client, owners = self.call.session, self.session.router.named_clients
        assert client is not None
        if not client.closed:
            owners[name] = client
            client.on_close.append(lambda: owners.pop(name, None))
