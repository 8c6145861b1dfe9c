"""The report of `replay`. Each format streams."""

import difflib
import itertools
from collections.abc import Iterator
from typing import Any

from click import style

from gateway.migration.replay.comparison import common_start
from gateway.migration.replay.results import Results
from gateway.migration.reports.markup import render
from gateway.migration.text import count, printable, quoted, shorten
from gateway.wire import codec
from gateway.wire.codec import Json

# For people. JSON and JUnit have every call.
MOST_SHOWN = 200
MOST_SHOWN_OF_ONE = 5
_MOST_LINES = 40
_WIDTH = 300
_COLOURS = {"-": "red", "+": "green"}


def report(results: Results, form: str) -> Iterator[str]:
    if form == "text":
        return (f"{line}\n" for line in _as_text(results))
    if form == "json":
        return _as_json(results)
    template = {"html": "replay.html", "junit": "replay.xml"}[form]
    return render(
        template,
        results=results,
        verdict=_verdict(results),
        facts=_facts(results),
        shown=_shown(results),
        subjects=_subjects(results),
        diff_lines=diff_lines,
        most_of_one=MOST_SHOWN_OF_ONE,
    )


def diff_lines(difference: Json) -> list[tuple[str, str]]:
    """Each line with its sign: `-` as recorded, `+` as replayed, or a space."""
    old, new = difference.get("recorded"), difference.get("replayed")
    if isinstance(old, str) and isinstance(new, str):
        if "\n" in old or "\n" in new:
            lines = itertools.islice(difflib.unified_diff(old.split("\n"), new.split("\n"), n=2), 3, 3 + _MOST_LINES)
            if signed := [(" ", "…") if line[0] == "@" else (line[0], shorten(line[1:], _WIDTH)) for line in lines]:
                return signed
        if (start := common_start(old, new) - _WIDTH // 3) > 0:
            difference = {"recorded": "…" + old[start:], "replayed": "…" + new[start:]}
    sides = (("-", "recorded"), ("+", "replayed"))
    return [(sign, quoted(difference[side], _WIDTH)) for sign, side in sides if side in difference]


def _facts(results: Results) -> dict[str, str]:
    spoken = f", spoken to in {', '.join(sorted(results.revisions))}" if results.revisions else ""
    return {"Recording": results.recording, "Server": results.address + spoken}


def _verdict(results: Results) -> str:
    totals = results.totals
    counts = "{same:,} same, {different:,} different, {skipped:,} skipped".format_map(totals)
    return f"{count(totals.total(), 'call')}: {counts}."


def _subjects(results: Results) -> list[tuple[str, Any]]:
    return sorted(results.by_subject.items(), key=lambda item: (not item[1]["different"], item[0]))


def _shown(results: Results) -> Iterator[Json]:
    """A few of each name, so that one noisy tool does not hide the others."""
    shown: dict[str, int] = {}
    for call in results.calls("different"):
        if sum(shown.values()) >= MOST_SHOWN:
            return
        if shown.setdefault(call["name"], 0) < MOST_SHOWN_OF_ONE:
            shown[call["name"]] += 1
            yield call


def _as_json(results: Results) -> Iterator[str]:
    head = {
        "version": 1,
        "recording": results.recording,
        "server": {"address": results.address, "revisions": sorted(results.revisions)},
        "summary": dict(results.totals),
        "stopped": results.stopped,
        "notes": results.notes,
    }
    yield codec.dumps_text(head).removesuffix("}") + ',"calls":['
    for index, call in enumerate(results.calls()):
        yield ("," if index else "") + "\n" + codec.dumps_text(call)
    yield "\n]}\n"


def _as_text(results: Results) -> Iterator[str]:
    for label, fact in _facts(results).items():
        yield f"{style(label, bold=True)}{' ' * (11 - len(label))}{printable(fact)}"
    shown = 0
    for call in _shown(results):
        shown += 1
        arguments = "" if call["arguments"] == "{}" else f" {call['arguments']}"
        yield f"\n{style(printable(call['name']), bold=True)}{printable(arguments)} (line {call['line']})"
        for difference in call["differences"]:
            yield printable(f"  {difference['summary']}") + style(printable(f"  [{difference['path']}]"), dim=True)
            for sign, line in diff_lines(difference):
                yield style(printable(f"    {sign} {line}"), fg=_COLOURS.get(sign))
    if (more := results.totals["different"] - shown) > 0:
        yield f"\n{more:,} more differ. --format json has them all."
    if results.by_subject:
        yield style(f"\n{'same':>8} {'different':>10} {'skipped':>8}  name", bold=True)
    for name, counts in _subjects(results):
        row = f"{counts['same']:>8,} {counts['different']:>10,} {counts['skipped']:>8,}  {printable(name)}"
        yield style(row, fg="red" if counts["different"] else None)
    yield ""
    for reason, number in results.skip_reasons.most_common():
        yield printable(f"Skipped {number:,}: {reason}.")
    yield from map(printable, [*results.notes, *filter(None, [results.stopped])])
    yield style(_verdict(results), bold=True)
