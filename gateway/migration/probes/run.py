"""Probes each question that the recording shows being approved."""

from collections.abc import Callable
from dataclasses import replace

from gateway.core.wire import mcp
from gateway.migration.probes.advice import ONE_PROCESS_WARNING
from gateway.migration.probes.approval import ApprovalProbes
from gateway.migration.probes.targets import targets_in
from gateway.migration.replay.baseline import ProbeKind
from gateway.migration.replay.calls import CallReplayer
from gateway.migration.replay.clients import RecordedClients
from gateway.migration.replay.definitions import only_reads
from gateway.migration.replay.reset import Reset
from gateway.migration.replay.results import ProbeResult, Results
from gateway.migration.replay.selection import Selection


async def probe_approvals(
    selection: Selection,
    replayer: CallReplayer,
    second: RecordedClients | None,
    reset: Reset | None,
    results: Results,
    on_progress: Callable[[], object],
) -> None:
    clients, accepts = replayer.clients, replayer.criteria.accepts
    tools = await clients.read_list(clients.of(next(iter(selection))[1]), mcp.LIST_TOOLS)
    read_tools = {tool["name"] for tool in tools if only_reads(tool)} if isinstance(tools, list) else set()
    is_stdio = clients.driver.settings.upstream.command is not None
    for targets in targets_in(selection, read_tools):
        found: dict[ProbeKind, ProbeResult] = {}
        for target in targets:
            for kind, status, summary in await ApprovalProbes(replayer, second, reset, target).run():
                if is_stdio and kind == "state_in_one_process" and status in ("failed", "unknown"):
                    status, summary = "warning" if status == "failed" else "skipped", f"{summary} {ONE_PROCESS_WARNING}"
                if kind not in found or (found[kind].status == "unknown" and status != "unknown"):
                    found[kind] = ProbeResult(target.recorded.subject, target.line, kind, status, summary)
            if all(probe.status != "unknown" for probe in found.values()):
                break
        for probe in found.values():
            if probe.is_failure and accepts(probe.name, probe.kind if probe.status == "failed" else "not_tested"):
                probe = replace(probe, status="accepted")
            results.add_probe(probe)
        on_progress()
