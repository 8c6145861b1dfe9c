"""Drives mixed calls through one gateway, or through replicas, with faults. docs/soak.md has the method."""

import argparse
import asyncio
import contextlib
import json
import os
import platform
import shutil
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.soak import report
from benchmarks.soak.ledger import Ledger
from benchmarks.soak.levels import levels_at_rest, track_peaks
from benchmarks.soak.replicated import results
from benchmarks.soak.replicated.part import run_part
from benchmarks.soak.tool import Tool
from benchmarks.soak.worker import Worker
from tests.support.gateways import Gateway
from tests.support.processes import unwind_on_signals
from tests.support.tools import SEARCH_PATH
from tests.system.faults.servers import UPSTREAMS, start_server

WORKERS = 24
WARM_UP_SHARE = 0.1
# Short, so that whatever is abandoned expires during the run.
SETTINGS = {
    "timeouts": {"park": 3, "repeat": 2, "silence": 5, "idle_connection": 1},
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


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000, help="how many, warm-up included (default: 100000)")
    parser.add_argument("--seed", type=int, default=1, help="chooses the calls and their faults (default: 1)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--replicas", action="store_true", help="kill, freeze and cut off three replicas, and fail their store over"
    )
    mode.add_argument("--add-up", type=Path, nargs="+", metavar="FILE", help="run nothing, and add up these results")
    parser.add_argument("--result", type=Path, metavar="FILE", help="with --replicas, write the result here")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="with --replicas, keep the logs in this new folder")
    options = parser.parse_args()
    if options.add_up:
        try:
            options.parts = results.read_parts(options.add_up)
        except ValueError as error:
            parser.error(str(error))
    elif options.calls < 100:
        parser.error("--calls must be at least 100")
    elif sys.platform != "linux":
        parser.error("the levels are read from /proc, so it needs Linux")
    if (options.result or options.logs) and not options.replicas:
        parser.error("--result and --logs need --replicas")
    if options.logs and options.logs.exists():
        parser.error(f"--logs needs a new folder, and {options.logs} exists")
    if options.replicas and shutil.which("redis-server", path=SEARCH_PATH) is None:
        parser.error("--replicas needs redis-server")
    return options


def soak_replicas(options):
    if options.result:
        options.result.parent.mkdir(parents=True, exist_ok=True)
    part = uvloop.run(run_part(options.calls, options.seed, options.logs))
    if options.result:
        options.result.write_text(json.dumps(part, indent=2) + "\n")
    return part


def main():
    options = parse_options()
    unwind_on_signals()
    if options.replicas or options.add_up:
        parts = [soak_replicas(options)] if options.replicas else options.parts
        print(results.summary(parts))
        problems = results.problems(parts)
    else:
        problems = asyncio.run(soak(options.calls, options.seed))
    for problem in problems:
        print(f"FAILED: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
