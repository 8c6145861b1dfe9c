"""Results, as data for `--json` and as the Markdown that docs/performance.md holds."""

import statistics
from dataclasses import dataclass, field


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

    def text(self, unit=""):
        return f"{number(self.median)}{unit} ({number(self.least)} to {number(self.most)})"


@dataclass
class Target:
    work: str
    target: str
    measured: str
    reached: bool


@dataclass
class Section:
    """`rows` are dicts from a column's heading to its cell."""

    title: str
    rows: list = field(default_factory=list)
    targets: list = field(default_factory=list)
    notes: list = field(default_factory=list)

    def at_most(self, work, figure, limit, unit):
        value, text = (
            (figure.median, figure.text(unit)) if isinstance(figure, Figure) else (figure, f"{number(figure)}{unit}")
        )
        self.targets.append(Target(work, f"At most {limit:g}{unit}", text, value <= limit))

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


def markdown(machine, sections):
    targets = [
        {
            "Work": one.work,
            "Target": one.target,
            "Measured": one.measured,
            "Reached": "yes" if one.reached else "**no**",
        }
        for section in sections
        for one in section.targets
    ]
    about = "; ".join(f"{name}: {value}" for name, value in machine.items()) + "."
    parts = [about, targets and f"### Targets\n\n{_table(targets)}", *(section.markdown() for section in sections)]
    return "\n\n".join(filter(None, parts))
