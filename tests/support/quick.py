"""Which tests `make quick` leaves out. A new test needs no marker unless it waits for real time to pass."""

import functools

# These test through other programs, wait for replicas' leases, or put every fault into every pairing of eras.
SLOW_FOLDERS = {
    "benchmarks",
    "cluster",
    "comparison",
    "conformance",
    "deploy",
    "faults",
    "migration",
    "promises",
    "sdk",
    "transports",
}
# A test module that imports one of these starts other programs.
STARTERS = (
    "playwright",
    "subprocess",
    "tests.support.clients",
    "tests.support.gateways",
    "tests.support.peers",
    "tests.support.processes.Process",
    "tests.support.processes.run",
    "tests.support.tools.require",
)


@functools.cache
def _starts_programs(module):
    names = (f"{getattr(value, '__module__', '')}.{getattr(value, '__name__', '')}" for value in vars(module).values())
    return any(name.lstrip(".").startswith(STARTERS) for name in names)


def is_quick(item):
    is_marked = item.get_closest_marker("slow") or item.get_closest_marker("hypothesis")
    return not (is_marked or {"processes", "page"} & {*item.fixturenames} or _starts_programs(item.module))
