"""A modern server's task ids, bound to their caller where the server cannot tell callers apart."""

from gateway.auth import scopes
from gateway.core.exchange.call import Call
from gateway.core.exchange.outcome import Outcome
from gateway.core.wire import codec, tasks
from gateway.core.wire.sealing import BrokenSealError, Sealer

_VERSION = 1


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
