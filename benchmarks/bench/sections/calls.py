"""Small calls, elicitations and large results, beside the relay and a direct call to the same server."""

from operator import methodcaller

from benchmarks.bench.clients import CLIENTS
from benchmarks.bench.report import Figure, Section
from benchmarks.bench.stage import Stage
from benchmarks.bench.turns import IN_FLIGHT, Contender, alternate, alternate_in_slices, warm_up

ECHO, CONFIRM = methodcaller("echo"), methodcaller("confirm")
OTHER_ERA = {"legacy": "modern", "modern": "legacy"}
MEGABYTE = 1_000_000
_LARGE_IN_FLIGHT = 2


def contender(name, era, server, work=ECHO, in_flight=IN_FLIGHT, *, measured=True):
    clients = [CLIENTS[era](server.port) for _ in range(in_flight)]
    return Contender(name, clients, work, [server] if measured else [])


def direction(server_era):
    return f"{OTHER_ERA[server_era]} to {server_era}"


def row(case, one, relay, direct):
    between = one is not direct
    return {
        "Case": case,
        "Through": one.name,
        "Processor µs": one.processor,
        "Times the relay": one.times(relay) if between and one is not relay else None,
        "Calls/s": Figure.of(one.rates).median,
        "Added p50 ms": one.latency(50) - direct.latency(50) if between else None,
        "Added p99 ms": one.latency(99) - direct.latency(99) if between else None,
        "MiB": one.memory(),
    }


class Paths:
    """A server, with a relay and a gateway in front of it. Only the gateway's clients are of the other era."""

    def __init__(self, stage, era, replies):
        self._era, self.backend = era, stage.backend(era, replies)
        self._relay, self._gateway = stage.relay(self.backend), stage.gateway("--upstream", self.backend.url)

    def contenders(self, work=ECHO, in_flight=IN_FLIGHT):
        return (
            contender("direct", self._era, self.backend, work, in_flight, measured=False),
            contender("relay", self._era, self._relay, work, in_flight),
            contender("gateway", OTHER_ERA[self._era], self._gateway, work, in_flight),
        )


async def small(options):
    section = Section(f"Small calls, {IN_FLIGHT} in flight")
    for era in options.servers:
        for replies in options.replies:
            with Stage(options) as stage:
                direct, relay, gateway = everyone = Paths(stage, era, replies).contenders()
                await alternate_in_slices(everyone, options.turns, 2 * options.calls, options.calls // 4 + 1)
                case = f"{direction(era)}, {replies.upper()}"
                section.rows += [row(case, one, relay, direct) for one in everyone]
                section.at_most(f"Small call, {case}", gateway.times(relay), 1.3, "x the relay")
    return section


async def elicitation(options):
    section = Section(f"A whole elicitation, {IN_FLIGHT} in flight")
    section.notes.append("Here the ratio is to one small call through the relay, with a JSON reply.")
    for era in options.servers:
        with Stage(options) as stage:
            paths = Paths(stage, era, "json")
            _, small_call, _ = paths.contenders()
            direct, _, gateway = everyone = paths.contenders(CONFIRM)
            await alternate_in_slices([*everyone, small_call], options.turns, options.calls, options.calls // 20 + 1)
            section.rows += [row(direction(era), one, small_call, direct) for one in everyone]
            section.at_most(f"Elicitation, {direction(era)}", gateway.times(small_call), 3.5, "x one relayed call")
    return section


async def large(options):
    section = Section(f"Large structured results, {_LARGE_IN_FLIGHT} in flight")
    section.notes.append("Here memory is the peak.")
    for era in options.servers:
        for replies in options.replies:
            with Stage(options) as stage:
                await _large(section, f"{direction(era)}, {replies.upper()}", Paths(stage, era, replies), options)
    return section


async def _large(section, case, paths, options):
    one, ten = (paths.contenders(methodcaller("table", size * MEGABYTE), _LARGE_IN_FLIGHT) for size in (1, 10))
    calls, peaks = options.calls // 40 + 1, []
    for megabytes, everyone in ((1, one), (10, ten)):
        for each in everyone:
            each.share = 1 / megabytes
        # The smaller size warms up first, so that its peak of memory is its own.
        await warm_up(everyone, calls)
        peaks.append([each.memory(peak=True) for each in everyone])
    await alternate([*one, *ten], options.turns, calls, calls // 4 + 1)
    for megabytes, (direct, relay, gateway), (_, *memory) in zip((1, 10), (one, ten), peaks, strict=True):
        for each, peak in zip((relay, gateway), memory, strict=True):
            section.rows.append(row(f"{megabytes} MB, {case}", each, relay, direct) | {"MiB": peak})
    section.at_most(f"1 MB result, {case}", one[2].times(one[1]), 3, "x the relay")
    section.at_most(f"10 MB result, {case}", ten[2].times(one[2]), 12, "x the 1 MB result")
