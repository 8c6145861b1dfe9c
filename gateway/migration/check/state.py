"""What `check` has seen of a legacy server's state. It judges by recorded calls, and never by a tool's definition."""

from dataclasses import dataclass, field
from typing import Literal

from gateway.core.wire import codec, mcp
from gateway.core.wire.codec import Json
from gateway.migration.recording.conversation import RecordedCall

_MOST_CALLS_WATCHED = 50_000


@dataclass(slots=True, frozen=True)
class StateAssessment:
    signs: list[str]
    # The value for `sessions.state`, and why.
    setting: Literal["auto", "shared"]
    advice: str

    def as_json(self) -> Json:
        return {"seems_kept": bool(self.signs), "signs": self.signs, "setting": self.setting, "advice": self.advice}


def assess_state(signs: list[str], *, runs_once: bool, has_modern_path: bool) -> StateAssessment | None:
    """None if nothing was seen, which is no proof that the server keeps no state."""
    if runs_once:
        advice = "Set `sessions.state: shared`, so that all callers use its one process."
        return StateAssessment(["A second process did not start beside the first.", *signs], "shared", advice)
    if not signs:
        return None
    advice = "Keep `sessions.state: auto`, and never set `none`. A port must name that state in its arguments."
    if has_modern_path:
        advice += " Its modern path has no sessions, so until then set `upstream.era: prefer-legacy` too."
    return StateAssessment(signs, "auto", advice)


@dataclass(slots=True)
class _CallHistory:
    first_client: str
    first_outcome: str
    has_changed: bool = False


@dataclass(slots=True)
class RecordedState:
    """Finds a call whose outcome changed for one client, while a later client still got the first outcome."""

    signs: dict[str, str] = field(default_factory=dict)
    _calls: dict[str, _CallHistory] = field(default_factory=dict)

    def read(self, recorded: RecordedCall) -> None:
        if recorded.method != mcp.CALL_TOOL or recorded.outcome is None or recorded.questions:
            return
        key = codec.digest([recorded.name, recorded.params.get("arguments")])
        client, outcome = f"{recorded.caller} {recorded.session}", codec.digest(recorded.outcome.body)
        if (history := self._calls.get(key)) is None:
            if len(self._calls) < _MOST_CALLS_WATCHED:
                self._calls[key] = _CallHistory(client, outcome)
        elif client == history.first_client:
            history.has_changed = outcome != history.first_outcome
        elif history.has_changed and outcome == history.first_outcome:
            sign = f"In the recording, {recorded.name} changed its result for one client, and not for the next."
            self.signs.setdefault(recorded.subject, sign)
