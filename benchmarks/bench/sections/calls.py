"""Small calls and elicitations, beside the relay and a direct call to the same server."""

from operator import methodcaller

from benchmarks.bench.clients import CLIENTS
from benchmarks.bench.report import Figure, Section
from benchmarks.bench.stage import Stage
from benchmarks.bench.targets import Target
from benchmarks.bench.turns import IN_FLIGHT, Contender, alternate, alternate_in_slices

ECHO, CONFIRM = methodcaller("echo"), methodcaller("confirm")
OTHER_ERA = {"legacy": "modern", "modern": "legacy"}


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
                await alternate_in_slices(everyone, options.turns, options.calls, options.calls // 10 + 1)
                section.rows += [row(f"{direction(era)}, {replies.upper()}", one, relay, direct) for one in everyone]
                section.at_most(Target.SMALL_CALL, gateway.times(relay), 1.6, "{} times")
    return section


async def elicitation(options):
    section = Section(f"A whole elicitation, {IN_FLIGHT} in flight")
    section.notes.append("Here the ratio is to one small call through the relay, with a JSON reply.")
    section.notes.append("The last column is the time of a lone elicitation, over that of a small call on its path.")
    for era in options.servers:
        with Stage(options) as stage:
            paths = Paths(stage, era, "json")
            _, small_call, _ = paths.contenders()
            direct, _, gateway = everyone = paths.contenders(CONFIRM)
            calls = options.calls // 2
            await alternate_in_slices([*everyone, small_call], options.turns, calls, calls // 10 + 1)
            for one, echoing, asking in zip(
                everyone, paths.contenders(ECHO, 1), paths.contenders(CONFIRM, 1), strict=True
            ):
                await alternate([echoing, asking], options.turns, calls // 5 + 1)
                alone = Figure.ratio(echoing.rates, asking.rates)
                section.rows.append(row(direction(era), one, small_call, direct) | {"One at a time": alone})
            section.at_most(Target.LONE_ELICITATION, section.rows[-1]["One at a time"], 4, "{} times")
            section.at_most(Target.ELICITATION, gateway.times(small_call), 4, "{} times")
    return section
