"""Finds the server of a task whose id crossed to its client."""

import contextlib
from collections.abc import Iterable

from gateway.core.bounded import drop_oldest
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import NoChannel
from gateway.core.wire import jsonrpc, tasks
from gateway.proxy.cutover.backend import Backend

_MAX_TASKS = 10_000


class TaskServers:
    """It remembers the latest tasks. For any other, such as one that began on another replica, it asks the servers."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], str] = {}

    def note(self, call: Call, outcome: Outcome, backend: Backend) -> None:
        """For the outcome of a tool call, which may be a task."""
        if outcome.is_error:
            return
        created = outcome.body if tasks.is_creation(outcome.body) else {}
        if call.session is not None and "task" in call.params:
            created = jsonrpc.object_at(outcome.body, "task")
        if isinstance(task_id := created.get("taskId"), str):
            self._remember(_key(call, task_id), backend)
            backend.expect_follow_up(call)

    def _remember(self, key: tuple[str, str], backend: Backend) -> None:
        self._known[key] = backend.id
        drop_oldest(self._known, keep=_MAX_TASKS)

    async def find(self, call: Call, backends: Iterable[Backend]) -> Backend | None:
        if not isinstance(task_id := call.params.get("taskId"), str):
            return None
        key, by_id = _key(call, task_id), {backend.id: backend for backend in backends}
        if key in self._known or call.session is not None:  # a session's tasks are all known here
            return by_id.get(self._known.get(key, ""))
        for backend in by_id.values():
            with contextlib.suppress(Fault):
                if not (await backend.run(call.aside(tasks.GET, {"taskId": task_id}), NoChannel())).is_error:
                    self._remember(key, backend)
                    return backend
        return None


def _key(call: Call, task_id: str) -> tuple[str, str]:
    return call.caller.owner if call.session is None else call.session.id, task_id
