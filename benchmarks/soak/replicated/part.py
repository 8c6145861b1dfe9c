"""One bounded run, with its own processes and seed."""

import asyncio
import contextlib
import itertools
import os
import platform
import random
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks.bench.programs.backend import Requests
from benchmarks.soak.replicated.balancer import Balancer
from benchmarks.soak.replicated.clients import LegacySoakClient, ModernSoakClient
from benchmarks.soak.replicated.fleet import LEASE_SECONDS, FailingStore, Fleet, Network
from benchmarks.soak.replicated.ledger import HUNG, ReplicaLedger
from benchmarks.soak.replicated.mix import plan_calls
from benchmarks.soak.replicated.results import FAULTS, VERSION
from benchmarks.soak.replicated.servers import LegacySoakServer, ModernSoakServer
from benchmarks.soak.replicated.trace import write_trace_to
from benchmarks.soak.report import log_violations

WORKERS = 64
USERS = 8
HUNG_SECONDS = 45
CALLS_PER_FAULT = 5000
_CALLS_PER_CONVERSATION = 100
_CALLS_WITHIN_A_PAIR = 500
_MOST_CASES = 20


class Load:
    """Workers that make one call after another. A fault begins with a certain call."""

    def __init__(self, fleet, balancer, ledger, calls, seed):
        self._balancer, self._ledger, self._rng = balancer, ledger, random.Random(seed)
        self._calls, self._names, self._in_flight = enumerate(plan_calls(seed, calls)), itertools.count(1), 0
        count = max(len(FAULTS), calls // CALLS_PER_FAULT)
        commits = fleet.kill, fleet.freeze, fleet.fail_over, fleet.cut_from_store, fleet.cut_from_servers
        kinds = list(zip(FAULTS, commits, strict=True))
        order = itertools.chain.from_iterable(self._rng.sample(kinds, len(kinds)) for _ in itertools.count())
        self._schedule, gap = {}, calls // (count + 1)
        for step in range(count):
            # Every second fault comes soon after another, so that the two often overlap.
            after = self._rng.randint(1, min(gap, _CALLS_WITHIN_A_PAIR)) if step % 2 else gap
            self._schedule[step * gap + after] = next(order)
        self.faults, self.calls_met = Counter(), Counter()

    async def run(self):
        async with asyncio.TaskGroup() as group:
            for number in range(WORKERS):
                group.create_task(self._work(f"user{number % USERS}", group))

    def _struck(self, fault):
        if self._in_flight:
            self.faults[fault] += 1
            self.calls_met[fault] += self._in_flight

    async def _work(self, user, group):
        clients = {}
        for number, call in self._calls:
            if number in self._schedule:
                fault, commit = self._schedule[number]
                group.create_task(commit(partial(self._struck, fault)))
            kind = call.kind
            # Clients of tasks and of reviews declare other capabilities.
            key = kind.era, kind.route, kind.feature in ("task", "review") and kind.feature
            if key not in clients or self._rng.random() < 1 / _CALLS_PER_CONVERSATION:
                client_class = ModernSoakClient if kind.era == "modern" else LegacySoakClient
                name = f"{kind.era}-{kind.route}-{next(self._names)}"
                clients[key] = client_class(self._balancer, self._ledger, kind, user, name)
            self._in_flight += 1
            try:
                async with asyncio.timeout(HUNG_SECONDS):
                    ending = await clients[key].run(call)
            except TimeoutError:
                ending = HUNG
            self._in_flight -= 1
            self._ledger.ended(call.tag, kind.feature, ending, clients[key].conversation)


async def _start_servers(stack, ledger):
    urls = {}
    for era, serve in (("legacy", LegacySoakServer(ledger)), ("modern", ModernSoakServer(ledger))):
        protocol = partial(Requests, serve, False)
        server = await asyncio.get_running_loop().create_server(protocol, "127.0.0.1", 0, backlog=1024)
        stack.callback(server.close)
        urls[era] = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/mcp"
    return urls


async def run_part(calls, seed, logs=None):
    """Returns the part's result. `logs` is a new folder in which to keep a trace, and what the processes wrote."""
    ledger = ReplicaLedger()
    with contextlib.ExitStack() as stack:
        folder = (logs or Path(stack.enter_context(tempfile.TemporaryDirectory()))).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        if logs:
            write_trace_to(folder / "trace.log")
        servers, store = await _start_servers(stack, ledger), FailingStore(stack, folder)
        network = await Network().start(stack, store, servers)
        # In a thread, because the distant replica starts through this loop's relays.
        fleet = await asyncio.to_thread(Fleet, stack, folder, servers, store, network, ledger, seed)
        stack.callback((balancer := Balancer(fleet.ports, fleet.trust, seed)).close)
        load, started = Load(fleet, balancer, ledger, calls, seed), time.monotonic()
        await load.run()
        seconds = time.monotonic() - started
        await asyncio.sleep(LEASE_SECONDS)  # a replica that has just thawed may still send something
        violations = (
            ledger.violations() | log_violations(fleet.log_lines()) | {"Replicas that crashed": fleet.crashed()}
        )
    return {
        "version": VERSION,
        "seed": seed,
        "machine": f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores",
        "seconds": seconds,
        "violations": {label: len(cases) for label, cases in violations.items()},
        "cases": {label: cases[:_MOST_CASES] for label, cases in violations.items() if cases},
        "endings": ledger.by_feature,
        "observations": ledger.observations(),
        "faults": load.faults,
        "calls_met": load.calls_met,
    }
