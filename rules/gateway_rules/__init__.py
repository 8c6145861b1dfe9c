"""Pure translation rules between MCP revisions: the standard library only, and no I/O."""

from gateway_rules.catalogue import LATEST, LATEST_LEGACY, REVISIONS, RULES, accepts_batches, is_modern, rules_between
from gateway_rules.model import Rule, Untranslatable
from gateway_rules.questions import answer_problem, missing_capability
from gateway_rules.translation import Translation

__all__ = [
    "LATEST",
    "LATEST_LEGACY",
    "REVISIONS",
    "RULES",
    "Rule",
    "Translation",
    "Untranslatable",
    "accepts_batches",
    "answer_problem",
    "is_modern",
    "missing_capability",
    "rules_between",
]
