"""Whose a legacy server's own tasks are, where it cannot tell callers apart and may share tasks between sessions."""

from dataclasses import dataclass

from gateway.auth import scopes
from gateway.auth.identity import principal_of
from gateway.config.settings import RouteSettings
from gateway.exchange import task_faults
from gateway.exchange.call import Call
from gateway.exchange.clock import Clock
from gateway.exchange.faults import method_not_found
from gateway.exchange.outcome import Outcome
from gateway.wire import jsonrpc, tasks
from gateway.wire.codec import Json

# The caller and the task's id: a server that numbers tasks within a session gives one id to many callers.
_Key = tuple[str, str]
_LONGEST_TTL_MILLISECONDS = 2**53


@dataclass(slots=True)
class _Entry:
    scopes: tuple[str, ...]
    # From then on it may give way to a new task: its result was fetched, or its life is over.
    spent_at: float


class Ledger:
    """Ids cross unchanged, because a list must be filtered and a sealed id could not say whose an entry is."""

    def __init__(self, settings: RouteSettings, clock: Clock) -> None:
        self._limits = settings.limits
        self._usual_ttl = settings.timeouts.task_ttl
        self._clock = clock
        self._entries: dict[_Key, _Entry] = {}
        self._of_account: dict[str, dict[_Key, _Entry]] = {}

    def make_room(self, call: Call) -> None:
        """Before the tool runs. Raises a `LimitFault` if there is none."""
        account, limits = principal_of(call.caller.id), self._limits
        while len(own := self._of_account.get(account, {})) >= limits.max_tasks_per_caller:
            if not self._drop_a_spent_one(own):
                raise task_faults.caller_is_full(len(own))
        while len(self._entries) >= limits.max_tasks:
            if not self._drop_a_spent_one(self._entries):
                raise task_faults.route_is_full(len(self._entries))

    def _drop_a_spent_one(self, candidates: dict[_Key, _Entry]) -> bool:
        now = self._clock.now()
        if (key := next((key for key, entry in candidates.items() if entry.spent_at <= now), None)) is None:
            return False
        account = principal_of(key[0])
        del self._entries[key], self._of_account[account][key]
        if not self._of_account[account]:
            del self._of_account[account]
        return True

    def enter(self, call: Call, outcome: Outcome) -> None:
        task = jsonrpc.object_at(outcome.body, "task")
        if outcome.is_error or not isinstance(task_id := task.get("taskId"), str):
            return
        ttl = task.get("ttl")
        life = min(ttl, _LONGEST_TTL_MILLISECONDS) / 1000 if isinstance(ttl, int) and ttl > 0 else self._usual_ttl
        key, entry = (call.caller.id, task_id), _Entry(scopes.needed_by(call), self._clock.now() + life)
        self._entries[key] = self._of_account.setdefault(principal_of(call.caller.id), {})[key] = entry

    def _find(self, call: Call, task: object) -> _Entry | None:
        task_id = task.get("taskId") if isinstance(task, dict) else None
        return self._entries.get((call.caller.id, task_id)) if isinstance(task_id, str) else None

    def check(self, call: Call) -> None:
        """Raises unless the request is about a task of its caller's."""
        if (entry := self._find(call, call.params)) is None:
            raise task_faults.unknown_task() if call.task_offer.to_client else method_not_found(call.method)
        scopes.guard(call, entry.scopes)

    def answered(self, call: Call, outcome: Outcome) -> None:
        is_spent = call.method == tasks.RESULT or (call.method == tasks.CANCEL and not outcome.is_error)
        if is_spent and (entry := self._find(call, call.params)) is not None:
            entry.spent_at = self._clock.now()

    def own_part(self, call: Call, page: Json) -> Json:
        def is_own(task: object) -> bool:
            return (entry := self._find(call, task)) is not None and scopes.holds(call.caller, entry.scopes)

        listed = page.get("tasks")
        return page | {"tasks": list(filter(is_own, listed)) if isinstance(listed, list) else []}
