"""A recording as test cases."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import click
import pytest

from gateway.app import Gateway
from gateway.config.values import ConfigError
from gateway.core.wire.codec import Json
from gateway.migration.addresses import address_of
from gateway.migration.probes.advice import FIXES
from gateway.migration.recording.credentials import own_credentials
from gateway.migration.recording.reader import Recording
from gateway.migration.recording.redaction import Redactor
from gateway.migration.replay.baseline import load_baseline
from gateway.migration.replay.criteria import Criteria
from gateway.migration.replay.ignores import Ignores
from gateway.migration.replay.results import Results
from gateway.migration.replay.runner import Replay, ReplayPlan
from gateway.migration.replay.selection import Selection
from gateway.migration.reports.replay import difference_lines
from gateway.migration.text import printable

_TIMEOUT_SECONDS = 300.0


@dataclass(slots=True, frozen=True)
class RecordedCase:
    # What is wrong, as the report of `replay` words it. Empty if nothing is.
    problem: str = ""
    reason_to_skip: str | None = None

    def verify(self) -> None:
        if self.problem:
            pytest.fail(self.problem, pytrace=False)
        if self.reason_to_skip is not None:
            pytest.skip(self.reason_to_skip)


@dataclass(slots=True, frozen=True)
class MarkedRecording:
    folder: Path
    file: str | Path
    baseline: str | Path | None = None
    probe: bool = False
    route: str | None = None

    @classmethod
    def of(cls, node: pytest.Item) -> Self:
        if (marker := node.get_closest_marker("era_recording")) is None:
            pytest.fail('era_case needs a marker such as @pytest.mark.era_recording("calls.jsonl")', pytrace=False)
        return cls(node.path.parent, *marker.args, **marker.kwargs)

    def _selection(self) -> Selection:
        try:
            return Selection(Recording(self.folder / self.file, self.route, "default"))
        except ConfigError as error:
            pytest.fail(str(error), pytrace=False)

    def case_names(self) -> list[str]:
        calls = [_case_name(line, recorded.subject) for line, recorded in self._selection()]
        return [*calls, "lists", *["probes"] * self.probe]

    async def replay(self, server: dict[str, Any]) -> dict[str, RecordedCase]:
        """`server` has the arguments of `Gateway.open`."""
        gateway = Gateway.open(**server)  # it reads the arguments; the replay has a pipeline of its own
        await gateway.close()
        settings = gateway.settings
        baseline = None if self.baseline is None else load_baseline(self.folder / self.baseline)
        criteria = Criteria(Redactor(settings.record, own_credentials(settings)), Ignores(), baseline)
        plan = ReplayPlan(settings, self._selection(), criteria, _TIMEOUT_SECONDS, probes=self.probe)
        [route] = settings.routes.values()
        with Results(str(self.file), address_of(route.upstream), []) as results:
            await Replay(plan, results).run()
            cases = {_case_name(call["line"], call["name"]): _case_of(call) for call in results.calls()}
            if results.stopped:
                return dict.fromkeys(self.case_names(), RecordedCase(results.stopped)) | {
                    name: case for name, case in cases.items() if case.reason_to_skip is None
                }
            return cases | {"lists": _lists_case(results), "probes": _probes_case(results)}


def _case_name(line: int, subject: str) -> str:
    return f"{line}-{printable(subject[:100])}"


def _described(differences: Iterable[Json]) -> str:
    return click.unstyle("\n".join(line for entry in differences for line in difference_lines(entry, "")))


def _case_of(call: Json) -> RecordedCase:
    more = f"\n… and {call['more_differences']} more" if call.get("more_differences") else ""
    return RecordedCase(_described(call.get("differences", ())) + more, call.get("reason"))


def _lists_case(results: Results) -> RecordedCase:
    unknown = None if results.definition_sources else "no list was recorded, and there is no baseline"
    return RecordedCase(_described([*results.breaking, *results.missing_announcements]), unknown)


def _probes_case(results: Results) -> RecordedCase:
    failed = (f"{probe.name}: {probe.summary}\nFix: {FIXES[probe.kind]}" for probe in results.failed_probes)
    has_told = any(probe.status != "unknown" for probe in results.probes.values())
    return RecordedCase(printable("\n".join(failed), lines=True), None if has_told else "no probe could tell anything")
