"""A difference as the reports hold it: redacted, and of bounded size."""

from collections.abc import Iterable

from gateway.core.wire import codec
from gateway.core.wire.codec import Json
from gateway.migration.paths import spell
from gateway.migration.recording.redaction import Redactor
from gateway.migration.replay.diff import ABSENT, Change
from gateway.migration.text import shorten

_LONGEST_VALUE = 20_000


def entry_for(kind: str, summary: str, change: Change, redactor: Redactor, secrets: Iterable[str] = ()) -> Json:
    entry: Json = {"kind": kind, "summary": summary, "path": spell(change.place)}
    for side, value in (("recorded", change.recorded), ("replayed", change.replayed)):
        if value is not ABSENT:
            entry[side] = redactor.value(value, change.place, secrets)
    return _bounded(entry)


def _bounded(entry: Json) -> Json:
    """Shortens long texts to the part where they begin to differ."""
    old, new = entry.get("recorded"), entry.get("replayed")
    if isinstance(old, str) and isinstance(new, str):
        start = common_start(old, new) - 200
        if start > 0 and max(len(old), len(new)) > _LONGEST_VALUE:
            entry |= {"recorded": "…" + old[start:], "replayed": "…" + new[start:]}
    for side in ("recorded", "replayed"):
        if side in entry:
            text = entry[side] if isinstance(entry[side], str) else codec.dumps_text(entry[side])
            if len(text) > _LONGEST_VALUE:
                entry[side] = shorten(text, _LONGEST_VALUE)
    return entry


def common_start(first: str, second: str) -> int:
    unequal = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(unequal, min(len(first), len(second)))
