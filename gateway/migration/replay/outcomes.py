"""Compares two outcomes of one call. There is no I/O here."""

import re
from collections.abc import Iterable
from typing import Any

from gateway.core.exchange.outcome import Outcome
from gateway.core.wire import codec, mcp
from gateway.core.wire.codec import Json
from gateway.migration.paths import spell
from gateway.migration.replay.baseline import Baseline
from gateway.migration.replay.diff import ABSENT, Change, Differ
from gateway.migration.replay.ignores import Ignores
from gateway.migration.replay.normal_form import hides_its_error, normal_outcome, normal_question, refuses_arguments
from gateway.migration.replay.words import as_json
from gateway_rules.edit import without

# The text of Python's KeyError is only the key, so a model loses nothing if an SDK hides it.
_KEY_ERROR = re.compile(r"^Error \w+ tool \S+: (?:'[^' ]*'|\d+)$")


def differing_paths(
    method: str,
    params: Json,
    first: Outcome,
    second: Outcome,
    *,
    baseline: Baseline | None = None,
    ignore: Iterable[str] = (),
) -> list[str]:
    """Where two servers' outcomes of the same request differ, as `replay` judges it. It quotes no value."""
    name = str(params.get(mcp.NAME_PARAMETERS.get(method, ""), method))
    differ = Differ(ignores=Ignores(ignore), variations=baseline.variations_of(name) if baseline else ())
    accepted = baseline.accepted if baseline else ()
    return [
        spell(change.place)
        for change in outcome_changes(method, params, first, second, differ)
        if not any(entry.covers(name, "outcome_changed", change.place) for entry in accepted)
    ]


def differing_question_paths(method: str, first: Json, second: Json) -> list[str]:
    """Where the parameters of two questions differ. Nothing may vary in a question."""
    sides = (normal_question(params, method) for params in (first, second))
    return [spell(change.place) for change in Differ().changes(next(sides), next(sides), ("questions", "0", "params"))]


def outcome_changes(method: str, params: Json, recorded: Outcome, replayed: Outcome, differ: Differ) -> list[Change]:
    if recorded.failed and replayed.failed and (refuses_arguments(recorded) or refuses_arguments(replayed)):
        return []
    if recorded.failed and hides_its_error(replayed) and _KEY_ERROR.search(recorded.failure_text):
        return []
    (kind, old), (new_kind, new) = normal_outcome(method, params, recorded), normal_outcome(method, params, replayed)
    if kind != new_kind or recorded.failed != replayed.failed:
        # What the one says has nothing to do with the other's members.
        return [Change((kind,), _said_once(old), _said_once(new))]
    if "structuredContent" not in old:
        # As safe as a new output schema, and it would otherwise make every call of such a port differ.
        new = without(new, "structuredContent")
    if _repeats_itself(old) and _repeats_itself(new):
        differ.is_same(old["content"], old["content"], (kind, "content"))  # an ignore of the text still matches
        old, new = _said_once(old), _said_once(new)
    changes = differ.changes(old, new, (kind,))
    structured = {_as_text(change) for change in changes if change.place[1:2] == ("structuredContent",)}
    return [change for change in changes if change.place[1:2] != ("content",) or _as_text(change) not in structured]


def _said_once(body: Json) -> Json:
    return {name: value for name, value in body.items() if name != "content"} if _repeats_itself(body) else body


def _as_text(change: Change) -> tuple[str | None, ...]:
    return tuple(
        None if side is ABSENT else side if isinstance(side, str) else codec.dumps_text(side)
        for side in (change.recorded, change.replayed)
    )


def _repeats_itself(result: Json) -> bool:
    """Whether the text blocks only spell out the structured content, as the SDKs make them."""
    blocks, structured = result.get("content"), result.get("structuredContent")
    if structured is None or not isinstance(blocks, list):
        return False
    if not all(
        type(block) is dict and block.keys() == {"type", "text"} and type(block["text"]) is str for block in blocks
    ):
        return False
    inner = next(iter(structured.values())) if isinstance(structured, dict) and len(structured) == 1 else structured
    texts = [block["text"] for block in blocks]
    return any(
        isinstance(values, list) and len(values) == len(texts) and all(map(_spells, texts, values))
        for values in ([structured], [inner], inner)
    )


def _spells(text: str, value: Any) -> bool:
    if isinstance(value, dict | list):
        return bool(as_json(text) == value)
    return text == (value if isinstance(value, str) else codec.dumps_text(value))
