"""Start-up, idle memory, and a stdio server's first call."""

import asyncio
import time

from benchmarks.bench.accounting import resident_mib
from benchmarks.bench.clients import CLIENTS
from benchmarks.bench.report import Figure, Section, Target
from benchmarks.bench.stage import Stage, program
from benchmarks.bench.turns import together
from tests.support.processes import wait_until

_REST_SECONDS = 0.5
_SERVER_START_SECONDS = 0.5


async def _first_call(era, server):
    """Seconds from connecting to the result, a legacy client's handshake included."""
    client, started = CLIENTS[era](server.port), time.perf_counter()

    async def call():
        await (await client.connect()).echo()

    try:
        await together([call()])
        return time.perf_counter() - started
    finally:
        client.close()


async def idle(options):
    section = Section("Start-up and idle memory")
    seconds, memory = {"relay": [], "gateway": []}, {"relay": [], "gateway": []}
    with Stage(options) as outer:
        backend = outer.backend("legacy")
        # The first start is not measured: it compiles the modules.
        for turn in range(1 + options.turns):
            for name, era in (("relay", "legacy"), ("gateway", "modern")):
                with Stage(options) as stage:
                    server = stage.relay(backend) if name == "relay" else stage.gateway("--upstream", backend.url)
                    await _first_call(era, server)
                    if turn:
                        await asyncio.sleep(_REST_SECONDS)
                        seconds[name].append(server.start_seconds)
                        memory[name].append(resident_mib([server.pid]))
    for name in seconds:
        figures = {"Listening after, s": Figure.of(seconds[name]), "MiB after one call": Figure.of(memory[name])}
        section.rows.append({"Process": name} | figures)
    section.at_most("Idle memory", Figure.of(memory["gateway"]), 70, " MiB")
    section.at_most("Time until listening", Figure.of(seconds["gateway"]), 1, " s")
    return section


async def stdio(options):
    section = Section("A stdio server's first call")
    section.notes.append(f"The server sleeps for {_SERVER_START_SECONDS} s when it starts.")
    command = program("stdio_backend", _SERVER_START_SECONDS)
    settings = {"spare": {}, "none": {"MCP_GATEWAY_SESSIONS__SPARE": "false"}}
    milliseconds = {(era, kind): [] for era in CLIENTS for kind in settings}
    for _ in range(min(options.turns, 3)):
        with Stage(options) as stage:
            gateways = {case: stage.gateway("--", *command, env=settings[case[1]]) for case in milliseconds}
            for gateway in gateways.values():
                await asyncio.to_thread(wait_until, gateway.is_ready, "the gateway to be ready")
            # The gateway starts one process to find the era, and then the spare.
            await asyncio.sleep(5 * _SERVER_START_SECONDS)
            for case, gateway in gateways.items():
                milliseconds[case].append(1000 * await _first_call(case[0], gateway))
    for era in CLIENTS:
        spare, none = (Figure.of(milliseconds[era, kind]) for kind in settings)
        section.rows.append({"Client": era, "With a spare, ms": spare, "With `sessions.spare` off, ms": none})
        section.targets.append(
            Target(
                f"A stdio server's first call, {era} client",
                "No wait for a process start",
                f"{spare.text(' ms')}; without a spare {none.text(' ms')}",
                spare.median < 1000 * _SERVER_START_SECONDS / 4,
            )
        )
    return section
