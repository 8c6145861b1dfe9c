"""The protocol's revisions, by era, oldest first."""

from gateway_rules import REVISIONS, is_modern

MODERN_REVISIONS = [revision for revision in REVISIONS if is_modern(revision)]
LEGACY_REVISIONS = [revision for revision in REVISIONS if not is_modern(revision)]
