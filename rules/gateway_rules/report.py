"""The rules as data and as Markdown, for the `rules` command."""

import itertools
from collections.abc import Iterable, Iterator

from gateway_rules.model import Json, Rule


def as_json(rule: Rule) -> Json:
    return {
        "id": rule.id,
        "summary": rule.summary,
        "spec": rule.spec,
        "step": None if rule.step is None else {"older": rule.step[0], "newer": rule.step[1]},
        "direction": rule.direction,
        "loses": rule.loses,
        "advice": rule.advice,
        "messages": [{"kind": kind, "method": method} for kind, method in rule.on],
        "stateful": rule.apply is None,
    }


def by_step(rules: Iterable[Rule]) -> Iterator[tuple[str, list[Rule]]]:
    """Each step's heading, with its rules."""
    for step, group in itertools.groupby(rules, lambda rule: rule.step):
        yield "Any two revisions" if step is None else f"Between {step[0]} and {step[1]}", list(group)


def as_markdown(rules: Iterable[Rule]) -> str:
    sections = []
    for heading, group in by_step(rules):
        lines = [f"### {heading}", "", "| Rule | Direction | What happens | What is lost |", "|---|---|---|---|"]
        for rule in group:
            cells = (f"[`{rule.id}`]({rule.spec})", rule.direction, rule.summary, rule.loses or "Nothing.")
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
        sections.append("\n".join(lines) + "\n")
    return "\n".join(sections)
