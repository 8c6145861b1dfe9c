"""Adds up the results of parts, and gives the verdict."""

import json
from collections import Counter, defaultdict

from benchmarks.soak.replicated.ledger import DECLINED, RESULT, UNKNOWN
from benchmarks.soak.report import table

VERSION = 1
FAULTS = ("Replica killed", "Replica frozen", "Store failed over", "Cut from the store", "Cut from the servers")
# A gateway that fails most calls of a feature breaks no promise, and proves nothing. A few calls may all meet a fault.
_LEAST_SERVED_SHARE = 0.5
_ENOUGH_CALLS = 50


def read_parts(paths):
    parts = {}
    for path in paths:
        try:
            part = json.loads(path.read_text())
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot read {path}: {error}") from None
        if not isinstance(part, dict) or part.get("version") != VERSION:
            raise ValueError(f"{path} is not a soak's result of version {VERSION}")
        if parts.setdefault(part["seed"], part) is not part:
            raise ValueError(f"{path} repeats the seed {part['seed']}")
    return list(parts.values())


def _total(parts, member):
    total = Counter()
    for part in parts:
        total.update(part[member])
    return total


def _endings(parts):
    by_feature = defaultdict(Counter)
    for part in parts:
        for feature, endings in part["endings"].items():
            by_feature[feature].update(endings)
    return by_feature


def problems(parts):
    found = []
    for part in parts:
        own = [f"{label}: {part['violations'][label]}, such as {cases[0]}" for label, cases in part["cases"].items()]
        own += [f"No call met the fault: {fault}" for fault in FAULTS if fault not in part["faults"]]
        for feature, endings in _endings([part]).items():
            served = endings[RESULT] + endings[DECLINED]
            if endings.total() >= _ENOUGH_CALLS and served < _LEAST_SERVED_SHARE * endings.total():
                own.append(f"Too many {feature} calls failed: {dict(endings)}")
        found += [f"{problem} (seed {part['seed']})" for problem in own]
    return found


def summary(parts):
    by_feature, met = _endings(parts), _total(parts, "calls_met")
    endings, seconds = sum(by_feature.values(), Counter()), sum(part["seconds"] for part in parts)
    seeds = ", ".join(map(str, sorted(part["seed"] for part in parts)))
    machines = "; ".join(sorted({part["machine"] for part in parts}))
    features = [(name, own.total(), sum(own[ending] for ending in UNKNOWN)) for name, own in by_feature.items()]
    faults = [(fault, count, met[fault]) for fault, count in sorted(_total(parts, "faults").items())]
    return "\n\n".join(
        [
            f"{endings.total():,} calls through replicas took {seconds:.0f} s (seeds: {seeds}; {machines}).",
            table(["Must be 0", "Count"], _total(parts, "violations").items()),
            table(["Feature", "Calls", "Unknown outcomes"], sorted(features, key=lambda row: -row[1])),
            table(["Ending", "Calls"], endings.most_common()),
            table(["Fault", "Times", "Calls in flight"], faults),
            table(["Also seen", "Count"], _total(parts, "observations").items()),
        ]
    )
