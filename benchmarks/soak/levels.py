"""What the gateway's process holds, read from /proc and from its metrics."""

import asyncio
import contextlib
from collections import Counter
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

MEMORY = "Resident memory (MiB)"
# The allocator keeps some of what was freed. Over 100,000 calls this is about 100 bytes a call.
MEMORY_ALLOWANCE_MIB = 10
_HELD = {
    "Calls in flight": "mcp_gateway_calls_in_flight",
    "Client sessions": "mcp_gateway_client_sessions",
    "Upstream sessions": "mcp_gateway_upstream_sessions",
}
_REST_SECONDS = 60
# Longer than the gateway keeps an outcome or an idle connection.
_STEADY_SECONDS = 3


def read_levels(gateway):
    samples = Counter()
    for family in text_string_to_metric_families(gateway.metrics()):
        for sample in family.samples:
            samples[sample.name] += sample.value
    process, targets, children = Path(f"/proc/{gateway.pid}"), [], 0
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(OSError):
            targets.append(str(descriptor.readlink()))
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            children += int(stat.read_text().rpartition(")")[2].split()[1]) == gateway.pid
    if "mcp_gateway_asyncio_tasks" not in samples:
        raise RuntimeError("the gateway has no mcp_gateway_asyncio_tasks metric")
    sockets = sum(target.startswith("socket:") for target in targets)
    return {
        MEMORY: round(samples["process_resident_memory_bytes"] / 2**20, 1),
        "Sockets": sockets,
        "Other open files": len(targets) - sockets,
        "asyncio tasks": int(samples["mcp_gateway_asyncio_tasks"]),
        "Child processes": children,
    } | {label: int(samples[name]) for label, name in _HELD.items()}


async def levels_at_rest(gateway):
    """Waits for everything that was abandoned to expire. The least of several readings leaves out the reading's own."""
    loop = asyncio.get_running_loop()
    deadline, readings = loop.time() + _REST_SECONDS, []
    while len(readings) < 2 * _STEADY_SECONDS + 1:
        await asyncio.sleep(0.5)
        readings.append(levels := await asyncio.to_thread(read_levels, gateway))
        if any(levels[label] for label in _HELD) and loop.time() < deadline:
            readings.clear()
    return {label: min(reading[label] for reading in readings) for label in readings[0]}


async def track_peaks(gateway, peaks):
    while True:
        for label, value in (await asyncio.to_thread(read_levels, gateway)).items():
            peaks[label] = max(peaks.get(label, 0), value)
        await asyncio.sleep(1)


def not_returned(before, after):
    allowed = before | dict.fromkeys(_HELD, 0) | {MEMORY: before[MEMORY] + MEMORY_ALLOWANCE_MIB}
    return [f"{label} went from {before[label]} to {after[label]}" for label in before if after[label] > allowed[label]]
