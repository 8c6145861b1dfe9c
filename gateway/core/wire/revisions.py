"""The protocol's revisions, by era and oldest first, and the rules between them."""

from gateway_rules import REVISIONS, RULES, is_modern

MODERN_REVISIONS = [revision for revision in REVISIONS if is_modern(revision)]
LEGACY_REVISIONS = [revision for revision in REVISIONS if not is_modern(revision)]
RULES_BY_ID = {rule.id: rule for rule in RULES}
