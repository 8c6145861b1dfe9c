"""Whether the cost of one conversation's parallel calls stays in proportion to their number."""

import resource

from benchmarks.bench.accounting import processor_seconds
from benchmarks.bench.clients import ModernClient, expect
from benchmarks.bench.report import Figure, Section
from benchmarks.bench.stage import CannotRun, Stage, program
from benchmarks.bench.targets import Target
from benchmarks.bench.turns import together

_SPARE_DESCRIPTORS = 1024


async def _processor_seconds(options, count, *, asks):
    """The gateway's own time for a crowd of calls, which all are running before the first asks or ends."""
    with Stage(options) as stage:
        gateway = stage.gateway("--", *program("crowd_backend", count))
        clients = []
        for _ in range(count):
            clients.append(await ModernClient(gateway.port).connect())
            stage.callback(clients[-1].close)
        await clients[0].list_tools()  # starts the server, and loads the gateway's code
        before = processor_seconds([gateway.pid])
        asked = await together(client.confirm_any() if asks else client.echo() for client in clients)
        seconds = processor_seconds([gateway.pid]) - before
        questions = [text for texts in asked for text in texts or ()]
        expect("the questions, and the different ones", (len(questions), len(set(questions))), (asks * count,) * 2)
        expect("the server's processes", gateway.metric("mcp_gateway_upstream_sessions"), 1)
    return seconds


async def parallel(options):
    few, many = options.parallel // 10, options.parallel
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < many + _SPARE_DESCRIPTORS:
        raise CannotRun(f"the limit on descriptors is too low for {many} parallel calls: raise `ulimit -n`")
    section = Section("Parallel calls in one conversation, on stdio")
    for asks in (False, True):
        seconds = {few: [], many: []}
        for _ in range(min(options.turns, 3)):
            for count, measured in seconds.items():
                measured.append(await _processor_seconds(options, count, asks=asks))
        case, ratio = "with questions" if asks else "without questions", Figure.ratio(seconds[many], seconds[few])
        figures = {f"Processor s for {count:,}": Figure.of(measured) for count, measured in seconds.items()}
        section.rows.append({"Calls": case} | figures | {"Times": ratio})
        section.at_most(Target.PARALLEL_CALLS, ratio, 12, f"{{}} times {case}")
    return section
