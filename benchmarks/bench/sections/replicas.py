"""One replica against two, for modern clients of a legacy server that keeps no state, with a real Redis."""

import base64
import secrets

from benchmarks.bench.clients import ModernClient, expect
from benchmarks.bench.report import Figure, Section
from benchmarks.bench.sections.calls import CONFIRM, ECHO
from benchmarks.bench.stage import Stage, find_tool
from benchmarks.bench.turns import IN_FLIGHT, Contender, alternate, warm_up
from tests.support.processes import free_port


def _contender(name, work, gateways, store, *, relayed=False):
    """Clients are spread evenly. With `relayed`, each sends its retries to the replica that did not get the call."""
    ports = [gateways[number % len(gateways)].port for number in range(IN_FLIGHT + 1)]
    clients = [ModernClient(ports[number], ports[number + relayed]) for number in range(IN_FLIGHT)]
    return Contender(name, clients, work, gateways, store, share=1 if work is ECHO else 0.25)


def _relayed_requests(gateways):
    return sum(gateway.metric("mcp_gateway_relayed_requests_total") for gateway in gateways)


async def replicas(options):
    redis = find_tool("redis-server", "Debian's redis-server")
    section = Section(f"One replica against two, {IN_FLIGHT} in flight")
    section.notes.append("Processor time and memory are the sum over the replicas.")
    with Stage(options) as stage:
        port = free_port()
        store = stage.start([redis, "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", stage.folder], port)
        upstream = "--upstream", stage.backend("legacy").url
        # With state, the clients would be one conversation, and so all be served by one replica.
        env = {"MCP_GATEWAY_SESSIONS__STATE": "none"}
        alone = stage.gateway(*upstream, env=env)
        env["MCP_GATEWAY_STATE_KEYS"] = base64.b64encode(secrets.token_bytes(32)).decode()
        stored, *pair = (stage.gateway(*upstream, "--store", f"redis://127.0.0.1:{port}", env=env) for _ in range(3))
        setups = (("one, no store", [alone], None), ("one, with a store", [stored], store), ("two", pair, store))
        cases = {
            case: [_contender(name, work, gateways, used) for name, gateways, used in setups]
            for case, work in (("Small call", ECHO), ("Elicitation", CONFIRM))
        }
        unrelayed = [one for group in cases.values() for one in group]
        await warm_up(unrelayed, options.calls)
        expect("relayed requests, with retries sent to their owner", _relayed_requests(pair), 0)
        relayed = _contender("two, every retry relayed", CONFIRM, pair, store, relayed=True)
        cases["Elicitation"].append(relayed)
        await alternate([*unrelayed, relayed], options.turns, options.calls, options.calls // 20 + 1)
        expect("whether retries were relayed", _relayed_requests(pair) >= IN_FLIGHT * options.turns, True)
        section.rows = [_row(case, one, group[0]) for case, group in cases.items() for one in group]
    return section


def _row(case, one, alone):
    return {
        "Work": case,
        "Replicas": one.name,
        "Processor µs": one.processor,
        "Times one replica": None if one is alone else one.times(alone),
        "Redis µs": Figure.of(one.store_microseconds).median if one.store else None,
        "Calls/s": Figure.of(one.rates).median,
        "p50 ms": one.latency(50),
        "p99 ms": one.latency(99),
        "MiB": one.memory(),
    }
