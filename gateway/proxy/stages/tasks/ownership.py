"""Keeps each caller to its own tasks on a server that cannot tell callers apart.

A modern server's task ids are sealed to their caller. A legacy server's are entered in a ledger.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from gateway.auth import scopes
from gateway.config.settings import RouteSettings
from gateway.core.clock import Clock
from gateway.core.exchange import task_faults
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import method_not_found
from gateway.core.exchange.outcome import Outcome
from gateway.core.wire import codec, jsonrpc, tasks
from gateway.core.wire.codec import Json
from gateway.core.wire.sealing import BrokenSealError, Sealer
from gateway.limits.callers import ByCaller

_VERSION = 1
_LONGEST_TTL_MILLISECONDS = 2**53


class SealedIds:
    """Seals a server's task id with its caller and scopes, so that nobody else can use it."""

    def __init__(self, sealer: Sealer) -> None:
        self._sealer = sealer

    def seal(self, call: Call, outcome: Outcome) -> Outcome:
        if outcome.is_error or not tasks.is_creation(outcome.body) or "taskId" not in outcome.body:
            return outcome
        needed = {"scopes": list(scopes.needed_by(call))} if scopes.needed_by(call) else {}
        plain = codec.dumps({"v": _VERSION, "task": outcome.body["taskId"]} | needed)
        return Outcome(outcome.body | {"taskId": self._sealer.seal(_purpose(call), plain)})

    def open(self, call: Call, task_id: object) -> str | None:
        """The server's id, or None unless this one was given to this caller. Raises if it lacks the tool's scopes."""
        if not isinstance(task_id, str):
            return None
        try:
            record = codec.loads(self._sealer.open(_purpose(call), task_id))
        except BrokenSealError:
            return None
        if record["v"] != _VERSION or not isinstance(own := record["task"], str):
            return None
        scopes.guard(call, record.get("scopes", ()))
        return own


def _purpose(call: Call) -> str:
    return codec.dumps_text(["serverTaskId", call.route, call.caller.owner])


# The caller and the task's id: a server that numbers tasks within a session gives one id to many callers.
_Key = tuple[str, str]


@dataclass(slots=True)
class _ServerTask:
    scopes: tuple[str, ...]
    # When its result was fetched or its life ends. After that, it may be dropped to make room.
    droppable_at: float


class Ledger:
    """Records who started each of a legacy server's own tasks.

    Their ids cross unsealed, because `tasks/list` must be filtered by them.
    """

    def __init__(self, settings: RouteSettings, clock: Clock) -> None:
        self._limits = settings.limits
        self._timeouts = settings.timeouts
        self._clock = clock
        self._entries: dict[_Key, _ServerTask] = {}
        self._by_caller: ByCaller[_Key] = ByCaller()

    def make_room(self, call: Call) -> None:
        """Called before the tool runs. Raises a `LimitFault` if there is no room for another task."""
        limits = self._limits
        while len(own := self._by_caller.of(call.caller.id)) >= limits.max_tasks_per_caller:
            if not self._drop_one(own):
                raise task_faults.caller_is_full(len(own))
        while len(self._entries) >= limits.max_tasks:
            if not self._drop_one(self._entries):
                raise task_faults.route_is_full(len(self._entries))

    def _drop_one(self, candidates: Iterable[_Key]) -> bool:
        now = self._clock.now()
        if (key := next((key for key in candidates if self._entries[key].droppable_at <= now), None)) is None:
            return False
        del self._entries[key]
        self._by_caller.discard(key)
        return True

    def enter(self, call: Call, outcome: Outcome) -> None:
        task = jsonrpc.object_at(outcome.body, "task")
        if outcome.is_error or not isinstance(task_id := task.get("taskId"), str):
            return
        ttl = task.get("ttl")
        life = (
            min(ttl, _LONGEST_TTL_MILLISECONDS) / 1000 if isinstance(ttl, int) and ttl > 0 else self._timeouts.task_ttl
        )
        self._entries[call.caller.id, task_id] = _ServerTask(scopes.needed_by(call), self._clock.now() + life)
        self._by_caller.add((call.caller.id, task_id), call.caller.id)

    def _find(self, call: Call, task: object) -> _ServerTask | None:
        task_id = task.get("taskId") if isinstance(task, dict) else None
        return self._entries.get((call.caller.id, task_id)) if isinstance(task_id, str) else None

    def check(self, call: Call) -> None:
        """Raises unless the request is about a task of its caller's."""
        if (entry := self._find(call, call.params)) is None:
            raise task_faults.unknown_task() if call.task_offer.to_client else method_not_found(call.method)
        scopes.guard(call, entry.scopes)

    def answered(self, call: Call, outcome: Outcome) -> None:
        is_finished = call.method == tasks.RESULT or (call.method == tasks.CANCEL and not outcome.is_error)
        if is_finished and (entry := self._find(call, call.params)) is not None:
            entry.droppable_at = self._clock.now()

    def own_part(self, call: Call, page: Json) -> Json:
        """A page of `tasks/list` without the tasks of other callers."""

        def is_own(task: object) -> bool:
            return (entry := self._find(call, task)) is not None and scopes.holds(call.caller, entry.scopes)

        listed = page.get("tasks")
        return page | {"tasks": list(filter(is_own, listed)) if isinstance(listed, list) else []}
