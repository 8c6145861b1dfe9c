"""Whether calls with an agent's pauses between them pay for a TLS handshake each."""

import asyncio

from benchmarks.bench.clients import CLIENTS
from benchmarks.bench.report import Section
from benchmarks.bench.sections.calls import OTHER_ERA, direction
from benchmarks.bench.stage import Stage
from benchmarks.bench.targets import Target
from benchmarks.bench.turns import together

_PAUSE_SECONDS = 5


async def _call_now_and_then(client, calls):
    for number in range(calls):
        await asyncio.sleep(_PAUSE_SECONDS if number else 0)
        try:
            await (await client.connect()).echo()
        finally:
            client.close()


async def https(options):
    calls = 1 + min(options.turns, 3)
    section = Section(f"{calls} calls {_PAUSE_SECONDS} s apart to an HTTPS server")
    with Stage(options) as stage:
        cases = []
        for era in options.servers:
            relayed, bridged = stage.backend(era, tls=True), stage.backend(era, tls=True)
            cases.append((era, "relay", relayed, CLIENTS[era](stage.relay(relayed).port)))
            gateway = stage.gateway("--upstream", bridged.url)
            cases.append((era, "gateway", bridged, CLIENTS[OTHER_ERA[era]](gateway.port)))
        await together(_call_now_and_then(client, calls) for *_, client in cases)
        for era, name, backend, _ in cases:
            used = (await backend.control(b"/connections"))["with_calls"]
            section.rows.append({"Case": direction(era), "Through": name, "Connections that carried calls": used})
            if name == "gateway":
                section.at_most(Target.HTTPS_CONNECTIONS, used, 1, "{}")
    return section
