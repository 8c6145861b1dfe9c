"""What the gateway holds open for modern clients of a legacy server: parked calls and listen streams."""

import resource
import time
from functools import partial

from benchmarks.bench.accounting import processor_seconds, resident_mib
from benchmarks.bench.clients import ModernClient, expect
from benchmarks.bench.payloads import RESOURCE
from benchmarks.bench.report import Figure, Section
from benchmarks.bench.sections.calls import contender
from benchmarks.bench.stage import CannotRun, Stage
from benchmarks.bench.targets import Target
from benchmarks.bench.turns import IN_FLIGHT, alternate, together

# For everything but the parked calls: plain calls, files, and the gateway's reserve.
_SPARE_DESCRIPTORS = 1024
_CAPS = ("sessions.max_per_caller", "sessions.max_total", "limits.max_parked", "limits.max_parked_per_caller")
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
    count, descriptors = options.parked, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptors < 2 * count + _SPARE_DESCRIPTORS:
        raise CannotRun(f"a limit of {descriptors} descriptors is too low for {count} parked calls: raise `ulimit -n`")
    section = Section(f"{count:,} parked calls of one caller")
    section.notes.append(
        "A session each means `sessions.state: none`. The caps on sessions and calls are raised to fit."
    )
    caps = {f"MCP_GATEWAY_{name.upper().replace('.', '__')}": str(count + 4 * IN_FLIGHT) for name in _CAPS}
    own = caps | {"MCP_GATEWAY_SESSIONS__STATE": "none"}
    kib = {}
    for over, is_shared in (("HTTP", False), ("HTTPS", False), ("HTTP", True), ("HTTPS", True)):
        with Stage(options) as stage:
            backend = stage.backend("legacy", tls=over == "HTTPS")
            gateway = partial(stage.gateway, "--upstream", backend.url, env=caps if is_shared else own)
            figures = await _park(count, gateway(), gateway() if over == "HTTP" else None, options)
        section.rows.append({"Sessions": "one conversation" if is_shared else "one each", "Over": over} | figures)
        kib[over, is_shared] = figures["KiB each"]
    section.at_most(Target.PARKED_CALL, kib["HTTP", False], 64, "{} KiB")
    section.at_most(Target.PARKED_CALL, kib["HTTPS", False], None, "{} over HTTPS")
    section.at_most(Target.PARKED_CALL, kib["HTTP", True], kib["HTTP", False], "{} in a conversation")
    return section


async def _park(count, busy, free, options):
    """`free` is a gateway that holds no calls, if plain calls are to be compared."""
    # Only enough to load the code: what a long warm-up frees would hide what the parked calls take.
    await _for_each(busy, lambda client, _: client.confirm(), range(1))
    before = resident_mib([busy.pid])
    waiting = await _for_each(busy, lambda client, _: client.ask(), range(count))
    kib_each, slowdown = 1024 * (resident_mib([busy.pid]) - before) / count, None
    if free is not None:
        plain = contender("with parked calls", "modern", busy), contender("with none", "modern", free)
        await alternate(plain, options.turns, options.calls // 2)
        slowdown = plain[0].times(plain[1])
    expect("parked calls", busy.metric("mcp_gateway_parked_calls"), count)
    await _for_each(busy, ModernClient.answer, waiting)
    return {"KiB each": kib_each, "Processor time of plain calls, times that with none parked": slowdown}


async def _publish(backend, number):
    """Returns how many subscriptions the server has ever received."""
    event = {"jsonrpc": "2.0", "method": _UPDATED, "params": {"uri": RESOURCE, "_meta": {"bench/number": number}}}
    return (await backend.control(b"/publish", event))["subscriptions"]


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
    return section
