"""Recorded calls that only read. Sent between the rounds of another call, they show what each round changed."""

from collections.abc import Collection

from gateway.core.exchange.outcome import Outcome
from gateway.core.wire import codec, mcp
from gateway.migration.paths import Place, any_index
from gateway.migration.recording.conversation import RecordedCall
from gateway.migration.replay.baseline import Variation
from gateway.migration.replay.calls import CallReplayer, params_for
from gateway.migration.replay.diff import Differ
from gateway.migration.replay.ids import CallIds
from gateway.migration.replay.outcomes import outcome_changes
from gateway.migration.replay.selection import Selection, reason_to_skip
from gateway.migration.replay.words import possible_ids

_MOST_KEPT = 500
_MOST_ASKED = 5

ANY_TIME = Variation.model_validate({"path": "**", "as": "time"})

Readings = list[tuple[RecordedCall, Outcome | None]]


class Witnesses:
    def __init__(self, selection: Selection, read_only_tools: Collection[str], replayer: CallReplayer) -> None:
        self._replayer = replayer
        self._reads: dict[str, RecordedCall] = {}
        for _, recorded in selection:
            is_tool = recorded.method == mcp.CALL_TOOL and recorded.name in read_only_tools
            is_read = (is_tool or recorded.method == mcp.READ_RESOURCE) and not recorded.questions
            if is_read and reason_to_skip(recorded) is None and len(self._reads) < _MOST_KEPT:
                recorded.outcome = None  # only the request is needed
                self._reads.setdefault(codec.digest([recorded.method, recorded.params]), recorded)

    def of(self, recorded: RecordedCall) -> list[RecordedCall]:
        """First those that name the same things as this call, and then those that name nothing."""
        named = _ids_in(recorded)
        ranked = sorted(self._reads.values(), key=lambda read: (not named & _ids_in(read), len(_ids_in(read))))
        return ranked[:_MOST_ASKED]

    async def read(self, reads: list[RecordedCall]) -> Readings:
        clients, readings = self._replayer.clients, []
        for recorded in reads:
            played, params = clients.of(recorded), params_for(recorded, CallIds(self._replayer.ids, recorded.subject))
            ending = await clients.send(played, recorded.method, params, played)
            readings.append((recorded, ending if isinstance(ending, Outcome) and not ending.failed else None))
        return readings


def changed_between(before: Readings, after: Readings) -> set[tuple[str, Place]]:
    return {
        (recorded.subject, any_index(change.place))
        for (recorded, first), (_, second) in zip(before, after, strict=True)
        if first is not None and second is not None
        for change in outcome_changes(
            recorded.method, recorded.params, first, second, Differ(variations=[ANY_TIME], is_trial=True)
        )
    }


def _ids_in(recorded: RecordedCall) -> set[str]:
    return {
        word.text for word in possible_ids([recorded.params.get("arguments"), recorded.params.get("uri")], ("params",))
    }
