"""The report of `replay`. Each format streams."""

import difflib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from click import style

from gateway.core.wire import codec
from gateway.core.wire.codec import Json
from gateway.migration.probes.advice import CHECKS, FIXES
from gateway.migration.replay.entries import common_start
from gateway.migration.replay.results import PROBE_STATUSES, ProbeResult, Results
from gateway.migration.reports.markup import render
from gateway.migration.text import count, printable, quoted, shorten
from gateway_rules import is_modern

# For people. JSON and JUnit have every call.
MOST_SHOWN = 200
MOST_SHOWN_OF_ONE = 5
MOST_SAFE_SHOWN = 15
_MOST_LINES = 40
_WIDTH = 300
_COLOURS = {"-": "red", "+": "green"}
_GRADES = {"breaking": "red", "accepted": "yellow", "safe": "green"}
_STATUSES = {"failed": "red", "accepted": "yellow", "passed": "green", "unknown": "yellow"}
_ELSEWHERE = "--format json has them all."


def report(results: Results, form: str) -> Iterator[str]:
    if form == "text":
        return (f"{line}\n" for line in _as_text(results))
    if form == "json":
        return _as_json(results)
    template = {"html": "replay.html", "junit": "replay.xml"}[form]
    return render(
        template,
        results=results,
        verdict=results.stopped if _nothing_ran(results) else _verdict(results),
        facts=_facts(results),
        notes=[*results.warnings, *_notes(results), *filter(None, [not _nothing_ran(results) and results.stopped])],
        shown=_shown(results),
        subjects=_subjects(results),
        definitions=_definitions(results),
        probes=_probes(results),
        checks=CHECKS,
        fixes=FIXES,
        diff_lines=diff_lines,
    )


def diff_lines(difference: Json) -> list[tuple[str, str]]:
    """Each line with its sign: `-` as recorded, `+` as replayed, or a space."""
    old, new = difference.get("recorded"), difference.get("replayed")
    if isinstance(old, str) and isinstance(new, str):
        if "\n" in old or "\n" in new:
            lines = itertools.islice(difflib.unified_diff(old.split("\n"), new.split("\n"), n=2), 3, None)
            if signed := [(" ", "…") if line[0] == "@" else (line[0], shorten(line[1:], _WIDTH)) for line in lines]:
                more = len(signed) - _MOST_LINES
                return signed[:_MOST_LINES] + [(" ", f"… {count(more, 'more line')}")] * (more > 0)
        if (start := common_start(old, new) - _WIDTH // 3) > 0:
            difference = {"recorded": "…" + old[start:], "replayed": "…" + new[start:]}
    sides = (("-", "recorded"), ("+", "replayed"))
    return [(sign, quoted(difference[side], _WIDTH)) for sign, side in sides if side in difference]


def difference_lines(difference: Json, indent: str = "  ") -> Iterator[str]:
    yield printable(f"{indent}{difference['summary']}") + style(printable(f"  [{difference['path']}]"), dim=True)
    for sign, line in diff_lines(difference):
        yield style(printable(f"{indent}  {sign} {line}"), fg=_COLOURS.get(sign))


def _nothing_ran(results: Results) -> bool:
    return bool(results.stopped) and not results.totals["same"] + results.totals["different"]


def _paths(results: Results) -> list[str]:
    return sorted({"modern" if is_modern(revision) else "legacy" for revision in results.revisions})


def _facts(results: Results) -> dict[str, str]:
    facts = {"Recording": results.recording, "Server": results.address}
    if (paths := _paths(results)) and not _nothing_ran(results):
        spoken = ", ".join(sorted(results.revisions))
        facts["Tested"] = f"its {' and '.join(paths)} path{'s' * (len(paths) > 1)} ({spoken})"
    if results.definition_sources:
        facts["Lists"] = f"compared with those of {' and '.join(sorted(results.definition_sources))}"
    return facts


def _notes(results: Results) -> list[str]:
    notes = list(results.notes)
    if results.stopped:
        return notes
    if results.followed_ids:
        notes.append(f"Followed {count(results.followed_ids, 'fresh id')}.")
    if results.accepted:
        notes.append(f"The baseline accepts {count(results.accepted, 'difference')} in the calls.")
    if results.learned is not None:
        if loose := sum(variation.kind in ("value", "number") for variation in results.learned):
            notes.append(
                f"Read the {count(loose, 'line')} with `value` or `number`, which let anything of that type pass. "
                "If the server's data was not as it was for the recording, delete them, reset it and learn again."
            )
        if results.totals["different"]:
            notes.append("The differences above are of a sort that cannot be learned. Was the server's data reset?")
        return notes
    if _paths(results) == ["legacy"]:
        notes.append("The modern path was not tested: the server has none, or the era was chosen.")
    if not results.definition_sources:
        notes.append("Tools, prompts and resources were not compared: no list was recorded. Give --baseline or --old.")
    return notes


def _verdict(results: Results) -> str:
    totals = results.totals
    counts = "{same:,} same, {different:,} different, {skipped:,} skipped".format_map(totals)
    sentences = [f"{count(totals.total(), 'call')}: {counts}."]
    if grades := Counter(entry["grade"] for entry in results.definitions.values()):
        graded = ", ".join(f"{grades[grade]:,} {grade}" for grade in _GRADES if grades[grade] or grade == "breaking")
        sentences.append(f"{count(grades.total(), 'change')} in the lists: {graded}.")
    if results.missing_announcements:
        sentences.append(f"{count(len(results.missing_announcements), 'list change')} not announced.")
    if statuses := Counter(probe.status for probe in results.probes.values()):
        listed = (
            f"{statuses[status]:,} {status}"
            for status in PROBE_STATUSES[::-1]
            if statuses[status] or status == "failed"
        )
        sentences.append(f"{count(statuses.total(), 'probe')}: {', '.join(listed)}.")
    return " ".join(sentences)


def _subjects(results: Results) -> list[tuple[str, Any]]:
    return sorted(results.by_subject.items(), key=lambda item: (not item[1]["different"], item[0]))


def _definitions(results: Results) -> list[Json]:
    return sorted(results.definitions.values(), key=lambda entry: list(_GRADES).index(entry["grade"]))


def _probes(results: Results) -> list[ProbeResult]:
    return sorted(results.probes.values(), key=lambda probe: (probe.name, list(CHECKS).index(probe.kind)))


def _shown(results: Results) -> Iterator[Json | int]:
    """A few calls of each name, so that one noisy tool does not hide the others. Last comes the number left out."""
    shown: Counter[str] = Counter()
    left_out = 0
    for call in results.calls("different"):
        if "grade" in call["differences"][0]:
            continue  # a list's changes have a section of their own
        if shown.total() < MOST_SHOWN and shown[call["name"]] < MOST_SHOWN_OF_ONE:
            shown[call["name"]] += 1
            yield call
        else:
            left_out += 1
    yield left_out


def _as_json(results: Results) -> Iterator[str]:
    head = {
        "version": 1,
        "recording": results.recording,
        "server": {"address": results.address, "revisions": sorted(results.revisions)},
        "tested": _paths(results),
        "summary": dict(results.totals),
        "stopped": results.stopped,
        "notes": _notes(results),
        "warnings": results.warnings,
        "definitions": _definitions(results),
        "notifications": results.missing_announcements,
        "probes": [
            asdict(probe) | {"fix": FIXES[probe.kind] if probe.is_finding else None} for probe in _probes(results)
        ],
        "learned": [variation.model_dump(by_alias=True, exclude_none=True) for variation in results.learned or ()],
    }
    yield codec.dumps_text(head).removesuffix("}") + ',"calls":['
    for index, call in enumerate(results.calls()):
        yield ("," if index else "") + "\n" + codec.dumps_text(call)
    yield "\n]}\n"


def _as_text(results: Results) -> Iterator[str]:
    if _nothing_ran(results):
        yield style(printable(f"Nothing was compared. {results.stopped}", lines=True), bold=True) + "\n"
    for label, fact in _facts(results).items():
        yield f"{style(label, bold=True)}{' ' * (11 - len(label))}{printable(fact)}"
    yield from _calls_as_text(results)
    yield from _definitions_as_text(results)
    yield from _probes_as_text(results)
    if results.learned is not None:
        yield style("\nNew in the baseline" if results.learned else "\nNothing new varied.", bold=True)
    for variation in results.learned or ():
        after = f" after {quoted(variation.after)}" if variation.after else ""
        yield printable(f"  {variation.kind:<7}{variation.call}  {variation.path}{after}")
    if results.by_subject:
        yield style(f"\n{'same':>8} {'different':>10} {'skipped':>8}  name", bold=True)
    for name, counts in _subjects(results):
        row = f"{counts['same']:>8,} {counts['different']:>10,} {counts['skipped']:>8,}  {printable(name)}"
        yield style(row, fg="red" if counts["different"] else None)
    yield ""
    for reason, number in results.skip_reasons.most_common():
        yield printable(f"Skipped {number:,}: {reason}.")
    yield from (style(printable(f"Warning: {warning}"), fg="yellow") for warning in results.warnings)
    yield from map(printable, _notes(results))
    if not _nothing_ran(results):
        yield from map(printable, filter(None, [results.stopped]))
        yield style(_verdict(results), bold=True)


def _calls_as_text(results: Results) -> Iterator[str]:
    for call in _shown(results):
        if isinstance(call, int):
            yield from [f"\n{call:,} more differ. {_ELSEWHERE}"] * (call > 0)
            continue
        arguments = "" if call["arguments"] == "{}" else f" {call['arguments']}"
        where = f"line {call['line']}" + (f", {call['era']} path" if "era" in call else "")
        yield f"\n{style(printable(call['name']), bold=True)}{printable(arguments)} ({where})"
        for difference in call["differences"]:
            yield from difference_lines(difference)
        if call["more_differences"]:
            yield f"  … and {count(call['more_differences'], 'more difference')} in this call"
    for entry in results.missing_announcements:
        yield ""
        yield from difference_lines(entry, "")


def _definitions_as_text(results: Results) -> Iterator[str]:
    if results.definitions:
        yield style("\nTools, prompts and resources", bold=True)
    # The same safe change, such as new annotations, is often made to every tool.
    safe: dict[tuple[str, str], list[str]] = {}
    for entry in _definitions(results):
        if entry["grade"] == "safe":
            safe.setdefault((entry["of"], entry["summary"]), []).append(entry["name"])
            continue
        grade = style(f"{entry['grade']:<10}", fg=_GRADES[entry["grade"]])
        lines = difference_lines(entry | {"summary": f"{entry['of']} {entry['name']}: {entry['summary']}"}, "")
        yield f"  {grade}{next(lines)}"
        yield from (f"{' ' * 10}{line}" for line in lines)
    for (kind, summary), names in itertools.islice(safe.items(), MOST_SAFE_SHOWN):
        listed = shorten(", ".join(dict.fromkeys(names)), _WIDTH)
        yield f"  {style('safe      ', fg='green')}{printable(f'{kind} {listed}: {summary}')}"
    if more := sum(map(len, list(safe.values())[MOST_SAFE_SHOWN:])):
        yield f"  {count(more, 'more safe change')}. {_ELSEWHERE}"


def _probes_as_text(results: Results) -> Iterator[str]:
    for name, probes in itertools.groupby(_probes(results), key=lambda probe: probe.name):
        yield style(f"\nProbes of {printable(name)}", bold=True)
        explained = ""
        for probe in probes:
            status = style(f"{probe.status:<10}", fg=_STATUSES[probe.status])
            yield f"  {status}{CHECKS[probe.kind]}" + style(f"  [{probe.kind}]", dim=True) * probe.is_finding
            if probe.status != "passed":
                reason = f"Line {probe.line}: {probe.summary}"
                yield printable(f"{' ' * 12}{'For the same reason.' if reason == explained else reason}")
                explained = reason
            if probe.status == "failed":
                yield f"{' ' * 12}Fix: {FIXES[probe.kind]}"
