"""What one route's shadows have shown, for the metrics, the log and the console."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gateway.core.exchange.call import Call
from gateway.core.log import log
from gateway.telemetry.metrics import Metrics

ShadowResult = Literal["same", "different", "failed", "skipped", "dropped"]

_MAX_TOOLS = 200
_MAX_FINDINGS = 10
_MAX_CALLS_KEPT = 20
_LONGEST_TEXT = 200


class ShadowFinding(NamedTuple):
    call_id: str
    result: ShadowResult
    texts: list[str]


@dataclass(slots=True)
class ShadowRow:
    route: str
    # None for the tools beyond the limit.
    tool: str | None
    counts: Counter[str] = field(default_factory=Counter)
    # The latest calls that differed, and apart from them those that failed, so that an outage hides no difference.
    findings: dict[ShadowResult, deque[ShadowFinding]] = field(default_factory=dict)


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
            texts = [text[:_LONGEST_TEXT] for text in findings[:_MAX_FINDINGS]]
            if len(findings) > _MAX_FINDINGS:
                texts.append(f"and {len(findings) - _MAX_FINDINGS} more")
            row.findings.setdefault(result, deque(maxlen=_MAX_CALLS_KEPT)).append(ShadowFinding(call.id, result, texts))
            log.warning("shadow", about=call, route=self._route, name=tool, result=result, findings=texts)

    def rows(self) -> list[ShadowRow]:
        """The tools that need attention come first."""
        return sorted(self._rows.values(), key=lambda row: (not row.findings, row.tool or ""))
