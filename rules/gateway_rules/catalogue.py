"""The revisions and the rules, found from the modules in `steps`."""

import importlib
import itertools
import pkgutil
from typing import Final

from gateway_rules import steps
from gateway_rules.model import Rule, Step
from gateway_rules.repairs import REPAIRS


def _find_steps() -> tuple[Step, ...]:
    modules = (
        importlib.import_module(f"{steps.__name__}.{info.name}") for info in pkgutil.iter_modules(steps.__path__)
    )
    found: list[Step] = sorted((module.STEP for module in modules), key=lambda step: step.newer)
    for earlier, later in itertools.pairwise(found):
        if earlier.newer != later.older:
            raise ImportError(f"the step to {later.newer} starts at {later.older}, but must start at {earlier.newer}")
    return tuple(found)


STEPS: Final = _find_steps()
REVISIONS: Final = (STEPS[0].older, *(step.newer for step in STEPS))
LATEST: Final = REVISIONS[-1]
LATEST_LEGACY: Final = next(step.older for step in STEPS if step.modern)
RULES: Final = tuple(rule for rule_set in (*STEPS, REPAIRS) for rule in rule_set.rules)

_WITH_BATCHES: Final = tuple(step.newer for step in STEPS if step.batches)


def is_modern(revision: str) -> bool:
    """Revisions are dates, so this also places one that has no step yet."""
    return revision > LATEST_LEGACY


def accepts_batches(revision: str) -> bool:
    return revision in _WITH_BATCHES


def require_revision(revision: str) -> None:
    if revision not in REVISIONS:
        raise ValueError(f"unknown MCP revision {revision!r}; the known ones are {', '.join(REVISIONS)}")


def rules_between(client: str, server: str) -> tuple[Rule, ...]:
    """The rules that a message between these peers can meet, described ones included."""
    require_revision(client)
    require_revision(server)
    return tuple(rule for rule in RULES if any(rule.applies(kind, client, server) for kind, _ in rule.on))
