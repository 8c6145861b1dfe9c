"""Compares a call's log lines and progress. A new log line is no more a failure than a new tool is."""

from collections.abc import Iterator
from dataclasses import replace

from gateway.core.wire import mcp
from gateway.core.wire.codec import Json, without_none
from gateway.migration.recording.conversation import Notifications
from gateway.migration.replay.diff import ABSENT, Change, Differ


def log_level_for(recorded: Notifications) -> str | None:
    """The level to ask for, so that every recorded line can come again."""
    return next((level for level in mcp.LOG_LEVELS if any(log.get("level") == level for log in recorded.logs)), None)


def notification_changes(recorded: Notifications, heard: Notifications, differ: Differ) -> Iterator[tuple[str, Change]]:
    yield from _in_logs(recorded, heard, differ)
    if recorded.progress is not None:
        progress = ABSENT if heard.progress is None else without_none(heard.progress)
        summary = "Progress is no longer reported" if progress is ABSENT else "The last progress report changed"
        for change in differ.changes(without_none(recorded.progress), progress, ("notifications", "progress")):
            yield summary, change


def _normal_log(log: Json) -> Json:
    """FastMCP wraps the text of each line."""
    data = log.get("data")
    is_wrapped = isinstance(data, dict) and without_none(data).keys() == {"msg"}
    return without_none(log | {"data": log["data"]["msg"]} if is_wrapped else log)


def _in_logs(recorded: Notifications, heard: Notifications, differ: Differ) -> Iterator[tuple[str, Change]]:
    strict = replace(differ, learned=None)
    places = [("notifications", "logs", str(index)) for index in range(len(recorded.logs))]
    expected, others = list(map(_normal_log, recorded.logs)), list(map(_normal_log, heard.logs))
    missing = []
    for log, place in zip(expected, places, strict=True):
        if (same := next((other for other in others if strict.is_same(log, other, place)), None)) is None:
            missing.append((log, place))
        else:
            others.remove(same)
    for log, place in zip(expected, places, strict=True):
        repeats = [other for other in others if strict.is_same(log, other, place)]
        others = [other for other in others if other not in repeats]
        if repeats and not recorded.omitted and differ.ignores.path_around(place) is None:
            summary = "A log line comes more often than it did, so the work before a question may be done again"
            yield summary, Change(place, ABSENT, repeats[0])
    for log, place in missing:
        if differ.ignores.path_around(place) is not None:
            continue
        like = next((other for other in others if other.get("level") == log.get("level")), None)
        if like is None:
            yield "A log line is no longer sent", Change(place, log, ABSENT)
        else:
            others.remove(like)
            yield from (("A log line changed", change) for change in differ.changes(log, like, place))
