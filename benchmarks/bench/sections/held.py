"""What the gateway holds open for modern clients of a legacy server: parked calls and listen streams."""

import resource
import time

import orjson

from benchmarks.bench.accounting import processor_seconds, resident_mib
from benchmarks.bench.clients import ModernClient, expect
from benchmarks.bench.http import Connection
from benchmarks.bench.payloads import RESOURCE
from benchmarks.bench.report import Figure, Section, Target
from benchmarks.bench.sections.calls import contender
from benchmarks.bench.stage import CannotRun, Stage
from benchmarks.bench.turns import IN_FLIGHT, alternate_in_slices, together

# For everything but the parked calls: plain calls, listeners and files.
_SPARE_DESCRIPTORS = 256
_BATCH = 500
_EVENTS = 20
_UPDATED = "notifications/resources/updated"


async def _for_each(gateway, work, items):
    """Returns `work(client, item)` for every item, in any order."""
    results = []

    async def drive(batch):
        client = await ModernClient(gateway.port).connect()
        try:
            while batch:
                results.append(await work(client, batch.pop()))
        finally:
            client.close()

    # In batches, because `together` has a time limit.
    for start in range(0, len(items), _BATCH):
        batch = list(items[start : start + _BATCH])
        await together(drive(batch) for _ in range(IN_FLIGHT))
    return results


async def parked(options):
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    most = min(options.parked, (descriptors - _SPARE_DESCRIPTORS) // 2)
    if most < 1:
        raise CannotRun(f"a limit of {descriptors} descriptors leaves none for parked calls: raise `ulimit -n`")
    cap = most + 4 * IN_FLIGHT
    caps = ("sessions.max_per_caller", "sessions.max_total", "limits.max_parked", "limits.max_parked_per_caller")
    env = {f"MCP_GATEWAY_{name.upper().replace('.', '__')}": str(cap) for name in caps}
    section = Section("Parked calls")
    section.notes.append(f"One caller parks them all, with {', '.join(f'`{name}`' for name in caps)} set to {cap:,}.")
    if most < options.parked:
        section.notes.append(f"Each holds two sockets, and the limit of {descriptors:,} descriptors allows {most:,}.")
    with Stage(options) as stage:
        backend = stage.backend("legacy")
        busy, free = (stage.gateway("--upstream", backend.url, env=env) for _ in range(2))
        # Only enough to load the code: what a long warm-up frees would hide what the first parked calls take.
        await _for_each(busy, lambda client, _: client.confirm(), range(1))
        waiting, grown = [], 0
        for count in sorted({min(1000, most), most}):
            before = resident_mib([busy.pid])
            waiting += await _for_each(busy, lambda client, _: client.ask(), range(count - len(waiting)))
            grown += resident_mib([busy.pid]) - before
            plain = contender("with parked calls", "modern", busy), contender("with none", "modern", free)
            await alternate_in_slices(plain, options.turns, 2 * options.calls)
            expect("parked calls", busy.metric("mcp_gateway_parked_calls"), count)
            _report_parked(section, count, 1024 * grown / count, *plain)
        await _for_each(busy, ModernClient.answer, waiting)
    return section


def _report_parked(section, count, kib_each, busy, free):
    slowdown = Figure.ratio(free.rates, busy.rates)
    if section.rows:
        first = section.rows[0]
        limit = round(min(64, first["KiB each"]), 1)
        work = f"Memory of each of {count:,} parked calls, against each of {first['Parked']:,}"
        section.at_most(work, round(kib_each, 1), limit, " KiB")
    else:
        section.at_most(f"Memory of each of {count:,} parked calls", kib_each, 64, " KiB")
    section.at_most(f"Plain calls beside {count:,} parked", slowdown, 1.2, "x as long")
    section.rows.append(
        {
            "Parked": count,
            "KiB each": kib_each,
            "MiB": busy.memory(),
            "Plain calls/s": Figure.of(busy.rates).median,
            "With none parked": Figure.of(free.rates).median,
            "Processor µs": busy.processor,
            "Times that with none": busy.times(free),
        }
    )


async def _publish(backend, number):
    """Returns how many subscriptions the server has ever received."""
    event = {"jsonrpc": "2.0", "method": _UPDATED, "params": {"uri": RESOURCE, "_meta": {"bench/number": number}}}
    connection = await Connection.open(backend.port)
    connection.post(b"", orjson.dumps(event), b"/publish")
    (counts,) = await connection.rest()
    connection.close()
    return orjson.loads(counts)["subscriptions"]


async def _receive(client, number):
    params = await client.notification(_UPDATED)
    expect("the event", (params.get("uri"), params.get("_meta", {}).get("bench/number")), (RESOURCE, number))


async def listen(options):
    section = Section("Listen streams")
    with Stage(options) as stage:
        backend = stage.backend("legacy")
        gateway = stage.gateway("--upstream", backend.url)
        await _for_each(gateway, lambda client, _: client.echo(), range(IN_FLIGHT))
        memory, clients = resident_mib([gateway.pid]), []
        for _ in range(options.streams):
            clients.append(await ModernClient(gateway.port).connect())
            stage.callback(clients[-1].close)
        await together(client.listen() for client in clients)
        memory = resident_mib([gateway.pid]) - memory
        processor, milliseconds, delivered = processor_seconds([gateway.pid]), [], 0
        for number in range(_EVENTS):
            started = time.perf_counter()
            (subscriptions,) = await together([_publish(backend, number)])
            delivered += len(await together(_receive(client, number) for client in clients))
            milliseconds.append(1000 * (time.perf_counter() - started))
        processor = processor_seconds([gateway.pid]) - processor
    section.rows.append(
        {
            "Streams": options.streams,
            "Upstream subscriptions": subscriptions,
            "Events delivered": delivered,
            "KiB each stream": 1024 * memory / options.streams,
            "Processor µs a delivery": 1e6 * processor / delivered,
            "ms to reach all streams": Figure.of(milliseconds),
        }
    )
    section.targets.append(
        Target(
            f"{options.streams:,} listen streams of one caller",
            "One upstream subscription, and every event delivered",
            f"{subscriptions} upstream, {delivered:,} of {_EVENTS * options.streams:,} events",
            subscriptions == 1,
        )
    )
    return section
