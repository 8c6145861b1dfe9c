"""What one route's shadows have shown, for the metrics, the log and the console."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from gateway.core.exchange.call import Call
from gateway.core.log import log
from gateway.telemetry.metrics import Metrics

ShadowResult = Literal["same", "different", "failed", "skipped", "dropped"]

_MAX_TOOLS = 200
_MAX_FINDINGS = 10
_LONGEST_TEXT = 200


@dataclass(slots=True)
class ShadowRow:
    route: str
    # None for the tools beyond the limit.
    tool: str | None
    counts: Counter[str] = field(default_factory=Counter)
    # The latest call that differed or failed, and how.
    call_id: str | None = None
    findings: list[str] = field(default_factory=list)


class ShadowTally:
    def __init__(self, route: str, metrics: Metrics) -> None:
        self._route = route
        self._metrics = metrics
        self._rows: dict[str | None, ShadowRow] = {}

    def count(self, call: Call, result: ShadowResult, findings: Sequence[str] = ()) -> None:
        self._metrics.shadows.labels(self._route, result).inc()
        tool = (call.name or "")[:_LONGEST_TEXT]
        key = tool if tool in self._rows or len(self._rows) < _MAX_TOOLS else None
        row = self._rows.setdefault(key, ShadowRow(self._route, key))
        row.counts[result] += 1
        if findings:
            row.call_id, row.findings = call.id, [text[:_LONGEST_TEXT] for text in findings[:_MAX_FINDINGS]]
            if len(findings) > _MAX_FINDINGS:
                row.findings.append(f"and {len(findings) - _MAX_FINDINGS} more")
            log.warning("shadow", about=call, route=self._route, name=tool, result=result, findings=row.findings)

    def rows(self) -> list[ShadowRow]:
        """The tools that need attention come first."""
        return sorted(self._rows.values(), key=lambda row: (not row.findings, row.tool or ""))
