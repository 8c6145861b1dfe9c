"""The verdict, and the tables as docs/soak.md has them."""

from benchmarks.soak.ledger import SECRET
from benchmarks.soak.levels import not_returned

# A sound call may share a process or a session with one that kills it. A gateway that fails more proves nothing.
LEAST_SOUND_SHARE = 0.95


def log_violations(lines):
    secrets, errors = [], []
    for line in lines:
        if SECRET in line or "meg1." in line:
            secrets.append(line)
        if "internal_error" in line or "Traceback" in line:
            errors.append(line)
    return {"Log lines with a secret": secrets, "Internal errors in the log": errors}


def violations(ledger, log):
    return ledger.violations() | log_violations(log.splitlines())


def problems(ledger, log, before, after):
    found = [f"{label}: {len(cases)}, such as {cases[0]}" for label, cases in violations(ledger, log).items() if cases]
    if ledger.sound_endings["result"] < LEAST_SOUND_SHARE * ledger.sound_endings.total():
        found.append(f"Too many calls with no fault failed: {dict(ledger.sound_endings)}")
    return found + not_returned(before, after)


def table(heads, rows):
    lines = [heads, ["---", *["---:"] * (len(heads) - 1)], *([row[0], *(f"{n:,}" for n in row[1:])] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables(ledger, log, before, peaks, after):
    endings = [(name, count, ledger.sound_endings[name]) for name, count in ledger.endings.most_common()]
    levels = [(label, before[label], max(peaks.get(label, 0), after[label]), after[label]) for label in before]
    return "\n\n".join(
        [
            table(["Must be 0", "Count"], [(label, len(cases)) for label, cases in violations(ledger, log).items()]),
            table(["Level", "After warm-up", "Peak", "At the end"], levels),
            table(["Ending", "Calls", "With no fault of their own"], endings),
            table(["Planned fault", "Calls"], sorted(ledger.faults.items())),
        ]
    )
