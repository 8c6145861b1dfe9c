"""Drives mixed calls through a gateway process, with faults on both sides. docs/soak.md has the method."""

import argparse
import asyncio
import contextlib
import json
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks.soak import report
from benchmarks.soak.ledger import Ledger
from benchmarks.soak.levels import levels_at_rest, track_peaks
from benchmarks.soak.tool import Tool
from benchmarks.soak.worker import Worker
from tests.faults.servers import UPSTREAMS, start_server
from tests.support.gateways import Gateway
from tests.support.processes import unwind_on_signals

WORKERS = 24
WARM_UP_SHARE = 0.1
# Short, so that whatever is abandoned expires during the run.
SETTINGS = {
    "timeouts": {"park": 3, "repeat": 2, "silence": 5},
    "sessions": {"idle_timeout": 6, "client_idle_timeout": 8, "max_per_caller": 64, "max_total": 256},
}


async def start_gateway(stack, ledger):
    routes = {}
    for upstream in UPSTREAMS:
        server = await start_server(upstream)
        stack.push_async_callback(server.close)
        Tool(server, ledger)
        routes[upstream] = {"upstream": {"command" if server.transport == "stdio" else "url": server.target}}
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    (config := folder / "gateway.yaml").write_text(json.dumps(SETTINGS | {"routes": routes}))
    gateway = Gateway(["--config", config], folder / "gateway.log")
    stack.push_async_callback(asyncio.to_thread, gateway.stop)
    await asyncio.to_thread(gateway.wait_listening, gateway.port, gateway.admin_port)
    return gateway


async def drive(gateway, ledger, seed, numbers):
    """Returns the seconds that the calls took."""
    started, shared = time.monotonic(), iter(numbers)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        workers = [Worker(number, http, gateway.base_url, ledger) for number in range(WORKERS)]
        await asyncio.gather(*(worker.work(seed, shared) for worker in workers))
    return time.monotonic() - started


async def soak(calls, seed):
    ledger, peaks, warm_up = Ledger(), {}, int(calls * WARM_UP_SHARE)
    async with contextlib.AsyncExitStack() as stack:
        gateway = await start_gateway(stack, ledger)
        stack.callback(asyncio.create_task(track_peaks(gateway, peaks)).cancel)
        seconds = await drive(gateway, ledger, seed, range(warm_up))
        before = await levels_at_rest(gateway)
        print(f"Warmed up with {warm_up:,} calls in {seconds:.0f} s.", file=sys.stderr)
        seconds += await drive(gateway, ledger, seed, range(warm_up, calls))
        after = await levels_at_rest(gateway)
        log = gateway.logs()
    machine = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"{ledger.endings.total():,} calls with seed {seed} took {seconds:.0f} s ({machine}).\n")
    print(report.tables(ledger, log, before, peaks, after))
    return report.problems(ledger, log, before, after)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000, help="how many, warm-up included (default: 100000)")
    parser.add_argument("--seed", type=int, default=1, help="chooses the calls and their faults (default: 1)")
    options = parser.parse_args()
    if options.calls < 100:
        parser.error("--calls must be at least 100")
    if sys.platform != "linux":
        parser.error("the levels are read from /proc, so it needs Linux")
    unwind_on_signals()
    problems = asyncio.run(soak(options.calls, options.seed))
    for problem in problems:
        print(f"FAILED: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
