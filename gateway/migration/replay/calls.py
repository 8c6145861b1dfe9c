"""Replays one recorded call after another, and judges each."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field

from gateway.core.exchange.faults import Fault
from gateway.core.exchange.outcome import Outcome
from gateway.core.wire import mcp
from gateway.core.wire.codec import Json
from gateway.migration.recording.conversation import RecordedCall
from gateway.migration.replay.clients import RecordedClients
from gateway.migration.replay.comparison import Comparison
from gateway.migration.replay.criteria import Criteria
from gateway.migration.replay.definitions import KIND_OF_LIST, definition_changes, items_in
from gateway.migration.replay.entries import entry_for
from gateway.migration.replay.ids import CallIds, IdMap
from gateway.migration.replay.notifications import log_level_for
from gateway.migration.replay.results import Verdict
from gateway.migration.replay.selection import reason_to_skip
from gateway.migration.text import quoted
from gateway_rules.edit import without

MAX_DIFFERENCES = 50
# A notification may come on another stream than the result, and so after it.
_LATE_NOTIFICATION_SECONDS = 0.2


@dataclass(slots=True)
class ReplayedCall:
    verdict: Verdict
    # The members of the call's entry in a report.
    details: Json = field(default_factory=dict)
    fault: Fault | None = None
    # For a list: its graded changes.
    definitions: list[Json] | None = None


class CallReplayer:
    """One pass over a recording. It remembers the ids that the calls so far were given."""

    def __init__(self, clients: RecordedClients, criteria: Criteria, ids: IdMap) -> None:
        self.clients = clients
        self.criteria = criteria
        self.ids = ids

    async def replay(self, recorded: RecordedCall) -> ReplayedCall:
        if (reason := reason_to_skip(recorded)) is not None:
            return ReplayedCall("skipped", {"reason": reason})
        assert recorded.outcome is not None
        ids, played = CallIds(self.ids, recorded.subject), self.clients.of(recorded)
        params = params_for(recorded, ids)
        if ids.lacks_an_id:
            return ReplayedCall("skipped", {"reason": "it needs an id from an earlier call, which failed"})
        differ = self.criteria.differ(recorded, ids)
        comparison = Comparison(recorded, played.roots, differ, self.criteria.redactor)
        if recorded.method in mcp.LISTS and not recorded.outcome.is_error:
            # Two servers need not break a list into the same pages, so the new one's is read whole.
            ending = await self.clients.read_list(played, recorded.method)
            if isinstance(ending, list):
                return self._judge_list(recorded, recorded.outcome, ending, ids)
        else:
            level = log_level_for(recorded.notifications)
            ending = await self.clients.send(played, recorded.method, params, comparison, level)
        differences = comparison.differences(ending)
        # After another question or a failure, the server did other work, which says nothing of noise or logs.
        if not any(
            difference.kind != "outcome_changed" or len(difference.change.place) == 1 for difference in differences
        ):
            if len(comparison.heard.logs) < len(recorded.notifications.logs):
                await asyncio.sleep(_LATE_NOTIFICATION_SECONDS)
            differences += comparison.notification_differences()
            self.criteria.learn_from(recorded.subject, differ)
        kept = [
            item for item in differences if not self.criteria.accepts(recorded.subject, item.kind, item.change.place)
        ]
        entries = [comparison.as_json(difference) for difference in kept[:MAX_DIFFERENCES]]
        replayed = self._judged(recorded, entries, len(kept), accepted=len(differences) - len(kept))
        replayed.fault = ending if isinstance(ending, Fault) else None
        return replayed

    def _judge_list(self, recorded: RecordedCall, page: Outcome, listed: list[Json], ids: CallIds) -> ReplayedCall:
        is_whole = recorded.params.get("cursor") is None and not page.body.get("nextCursor")
        old = items_in(recorded.method, page)
        old = ids.replaced(old, ("result",)) if recorded.method == "resources/list" else old
        entries = list(graded_entries(recorded.method, old, listed, self.criteria, is_whole=is_whole))
        breaking = [entry | {"kind": "outcome_changed"} for entry in entries if entry["grade"] == "breaking"]
        replayed = self._judged(recorded, breaking[:MAX_DIFFERENCES], len(breaking))
        replayed.definitions = entries
        return replayed

    def _judged(self, recorded: RecordedCall, entries: list[Json], total: int, accepted: int = 0) -> ReplayedCall:
        details: Json = {"accepted": accepted} if accepted else {}
        if not entries:
            return ReplayedCall("same", details)
        arguments = self.criteria.redactor.value(recorded.params.get("arguments") or {}, ("params", "arguments"))
        details |= {"arguments": quoted(arguments), "differences": entries, "more_differences": total - len(entries)}
        return ReplayedCall("different", details)


def params_for(recorded: RecordedCall, ids: CallIds) -> Json:
    params = ids.for_sending(without(recorded.params, "task"))
    return params if recorded.notifications.progress is None else mcp.with_meta(params, mcp.PROGRESS_TOKEN, 1)


def graded_entries(
    method: str, old: list[Json], new: list[Json], criteria: Criteria, *, is_whole: bool = True
) -> Iterator[Json]:
    for graded in definition_changes(method, old, new, is_whole=is_whole):
        place = graded.change.place
        if (ignored := criteria.ignores.path_around(place)) is not None:
            if graded.is_breaking:
                criteria.ignores.note_hidden(ignored, f"a breaking change of a {KIND_OF_LIST[method]}", place)
            continue
        is_accepted = criteria.accepts(place[2], "definition_changed", place)
        grade = "safe" if not graded.is_breaking else "accepted" if is_accepted else "breaking"
        entry = entry_for("definition_changed", graded.summary, graded.change, criteria.redactor)
        yield {"of": KIND_OF_LIST[method], "name": place[2], "grade": grade} | entry
