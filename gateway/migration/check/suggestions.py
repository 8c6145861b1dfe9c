"""A rule file to start from."""

import json
from collections.abc import Iterator

from gateway.migration.check.findings import CheckResult, Finding
from gateway.migration.text import printable

# A template is matched by its text, like a resource.
_MATCHED_BY = {"tool": "tool", "prompt": "prompt", "resource": "resource", "template": "resource"}
_ERA_RULES = {"needs-legacy-era": "legacy", "modern-path-untested": "legacy", "needs-modern-era": "modern"}


def suggested_rules(result: CheckResult) -> str:
    lines = [
        f"# A start for `serve --rules`, from `check --target {result.target}`. Read each rule before you use it.",
        "version: 1",
        "rules:",
    ]
    if result.state is not None and result.state.setting != "auto":
        lines.insert(
            1, f"# The server seems to keep state. That needs a setting: --session-state {result.state.setting}"
        )
    suggested = set()
    for finding in result.findings:
        for rule in _rules_for(finding):
            if rule not in suggested:
                suggested.add(rule)
                lines += [f"  # {finding.check.id}: {printable(finding.message)}", *rule, ""]
    return "\n".join(lines).rstrip() + "\n"


def _rules_for(finding: Finding) -> Iterator[tuple[str, ...]]:
    """A rule that would take a choice away from the operator is left as a comment."""
    check, (kind, name) = finding.check, finding.subject
    if check.id == "question-without-carrier" and check.covered:
        yield ("  # Fixed roots serve the clients that have none:", "  # - roots: [/srv/data]")
    if name is None or name == "(unnamed)":
        return
    match = f"match: {{{_MATCHED_BY[kind]}: {json.dumps(name)}}}"
    # Such a name would be read as a glob, or cannot be written in YAML as it is in JSON.
    is_exact = (
        "*" not in name and "?" not in name and name.isprintable() and max(name, default="\U00010000") <= "\uffff"
    )
    start, more = ("  - ", "    ") if is_exact else ("  # - ", "  #   ")
    if check.id in _ERA_RULES:
        # An untested tool may work in both eras.
        start, more = ("  # - ", "  #   ") if check.id == "modern-path-untested" else (start, more)
        yield (start + match, more + f"era: {_ERA_RULES[check.id]}")
    elif check.severity == "error" and not check.covered:
        # One bad definition makes clients reject the whole list, whereas a bad result fails only its own call.
        start, more = (start, more) if finding.source == "live" else ("  # - ", "  #   ")
        yield (start + match, more + "hide: true")
    elif check.id in ("question-as-input-required", "url-elicitation-required") and finding.aspect != "roots":
        yield (start + match, more + "timeouts: {park: 30m}", "    # decline: if_unsupported")
