"""Results, as data for `--json` and as the Markdown that docs/performance.md holds."""

import statistics
from dataclasses import dataclass, field

from benchmarks.bench.targets import Target


@dataclass
class Figure:
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values):
        return cls(statistics.median(values), min(values), max(values))

    @classmethod
    def ratio(cls, values, bases):
        return cls.of([value / base for value, base in zip(values, bases, strict=True)])

    def text(self):
        return f"{number(self.median)} ({number(self.least)} to {number(self.most)})"


@dataclass
class Check:
    """One case of a target. `wording` has a `{}` for the value. A value with no limit is only reported."""

    target: str
    value: float
    limit: float | None
    wording: str

    @property
    def is_reached(self):
        return self.limit is None or self.value <= self.limit


@dataclass
class Section:
    """`rows` are dicts from a column's heading to its cell."""

    title: str
    rows: list = field(default_factory=list)
    checks: list = field(default_factory=list)
    notes: list = field(default_factory=list)

    def at_most(self, target, figure, limit, wording):
        self.checks.append(Check(target.name, figure.median if isinstance(figure, Figure) else figure, limit, wording))

    def markdown(self):
        parts = [f"### {self.title}", _table(self.rows), " ".join(self.notes)]
        return "\n\n".join(filter(None, parts))


def number(value):
    digits = 0 if isinstance(value, int) or abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:,.{digits}f}"


def _cell(value):
    if isinstance(value, Figure):
        return value.text()
    return "" if value is None else value if isinstance(value, str) else number(value)


def _table(rows):
    if not rows:
        return ""
    columns = list(rows[0])
    lines = [columns, *([_cell(row.get(column)) for column in columns] for row in rows)]
    lines = [f"| {' | '.join(cells)} |" for cells in lines]
    return "\n".join([lines[0], "|" + "---|" * len(columns), *lines[1:]])


def _target_row(target, checks):
    """The cases of one quantity are given as a range, and every one of them must be within its limit."""
    measured = []
    for wording in dict.fromkeys(check.wording for check in checks):
        values = [check.value for check in checks if check.wording == wording]
        measured.append(wording.format(" to ".join(dict.fromkeys([number(min(values)), number(max(values))]))))
    return {
        "Work": target.work,
        "Must reach": target.must_reach,
        "Measured": "; ".join(measured),
        "Reached": "yes" if all(check.is_reached for check in checks) else "**no**",
    }


def markdown(machine, sections):
    checks = [check for section in sections for check in section.checks]
    targets = [
        _target_row(target, own) for target in Target if (own := [one for one in checks if one.target == target.name])
    ]
    about = "; ".join(f"{name}: {value}" for name, value in machine.items()) + "."
    parts = [about, *(section.markdown() for section in sections), targets and f"### Targets\n\n{_table(targets)}"]
    return "\n\n".join(filter(None, parts))
