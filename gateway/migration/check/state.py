"""Looks for signs that a legacy server keeps state in its session or its process. They are signs, and no proof."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from gateway.core.wire import codec, jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.migration.recording.conversation import RecordedCall
from gateway.migration.replay.words import Word, name_parts
from gateway.migration.text import quoted

_PAIRS = {"close": "open", "disconnect": "connect", "commit": "begin", "rollback": "begin", "logout": "login"}
_STATEFUL_NAMES = frozenset({"browser", "navigate", "cart", "transaction", "session", "toggle"})
_STATEFUL_WORDS = re.compile(
    r"\b(?:(?:current|active|selected|this) (?:page|tab|session|transaction|connection|cart)"
    r"|(?:previous|earlier) (?:thought|step|call)s?|subsequent (?:calls|commands|queries))\b",
    re.IGNORECASE,
)
_MOST_CALLS_WATCHED = 50_000


@dataclass(slots=True, frozen=True)
class StateAssessment:
    signs: list[str]
    # The value for `sessions.state`, and why.
    setting: Literal["auto", "kept", "shared"]
    advice: str

    def as_json(self) -> Json:
        return {"seems_kept": bool(self.signs), "signs": self.signs, "setting": self.setting, "advice": self.advice}


def assess_state(signs: list[str], *, runs_once: bool, has_modern_path: bool) -> StateAssessment:
    if runs_once:
        advice = "Set `sessions.state: shared`, so that all callers use its one process."
        return StateAssessment(["A second process did not start beside the first.", *signs], "shared", advice)
    if not signs:
        advice = "Keep `sessions.state: auto`. If you know that it keeps none, `none` runs every call in parallel."
        return StateAssessment([], "auto", advice)
    advice = (
        "Set `sessions.state: kept`, so that no call runs without its state; or `handles`, if clients share a key "
        "and return no cookies. A port must name that state in its arguments."
    )
    if has_modern_path:
        advice += " Its modern path has no sessions, so until then set `upstream.era: prefer-legacy` too."
    return StateAssessment(signs, "kept", advice)


def signs_in_tools(listed: Iterable[Any]) -> Iterator[str]:
    """A tool that takes an id names its state itself, so it gives no sign."""
    tools = [tool for tool in listed if isinstance(tool, dict) and isinstance(tool.get("name"), str)]
    by_verb = {part: tool["name"] for tool in tools for part in name_parts(tool["name"])}
    for tool in tools:
        name, parts = tool["name"], name_parts(tool["name"])
        arguments = jsonrpc.object_at(jsonrpc.object_at(tool, "inputSchema"), "properties")
        if any(Word("", (argument,)).is_called_id for argument in arguments):
            continue
        opener = next((by_verb[_PAIRS[part]] for part in parts if _PAIRS.get(part) in by_verb), None)
        if opener is not None and opener != name:
            yield f"{name} ends what {opener} begins, and takes no id."
        elif words := _STATEFUL_WORDS.search(str(tool.get("description"))):
            yield f"{name} speaks of {quoted(words[0])}, and takes no id."
        elif not _STATEFUL_NAMES.isdisjoint(parts):
            yield f"{name} is named for something that lasts, and takes no id."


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
