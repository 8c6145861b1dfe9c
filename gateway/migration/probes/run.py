"""Goes through the recording once more, and probes each approval where it stands, after the calls that it needs."""

from collections.abc import Callable

from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.migration.probes.advice import CHECKS
from gateway.migration.probes.approval import ApprovalProbes
from gateway.migration.probes.witnesses import Witnesses
from gateway.migration.recording.conversation import RecordedCall
from gateway.migration.replay.calls import CallReplayer
from gateway.migration.replay.clients import RecordedClients
from gateway.migration.replay.results import ProbeResult, Results
from gateway.migration.replay.selection import Selection, approvals_in, reason_to_skip


async def probe_approvals(
    selection: Selection,
    replayer: CallReplayer,
    second: RecordedClients | None,
    results: Results,
    on_progress: Callable[[], object],
) -> None:
    witnesses = Witnesses(selection, await _read_only_tools(replayer.clients, next(iter(selection))[1]), replayer)
    latest_arguments: dict[str, Json] = {}
    second_arguments = _second_arguments(selection)
    remaining = selection.approvals
    for line, recorded in selection:
        name, approvals = recorded.subject, [] if reason_to_skip(recorded) else approvals_in(recorded)
        if remaining and not approvals:
            await replayer.replay(recorded)
        # What an earlier call named may be gone by now, so the first approval borrows from a later one.
        other = latest_arguments.get(name, second_arguments.get(name))
        probed = []
        for approval in approvals:
            # A probe that has failed runs the action each time, which would spoil the others.
            failed = {kind for (of, kind), probe in results.probes.items() if of == name and probe.is_finding}
            probes = ApprovalProbes(replayer, second, witnesses, recorded, approval, other)
            for kind, status, summary in await probes.run(CHECKS.keys() - failed):
                if status == "failed" and replayer.criteria.accepts(name, kind):
                    status = "accepted"
                results.add_probe(ProbeResult(name, line, kind, status, summary))
            probed.append(probes)
            remaining -= 1
        for probes in reversed(probed):
            if probes.follow_ids():
                break
        if approvals:
            latest_arguments[name] = jsonrpc.object_at(recorded.params, "arguments")
        on_progress()


def _second_arguments(selection: Selection) -> dict[str, Json]:
    """For each tool, those of the first approval that differs in them from its first one."""
    first: dict[str, Json] = {}
    second: dict[str, Json] = {}
    for _, recorded in selection:
        if approvals_in(recorded) and not reason_to_skip(recorded):
            arguments = jsonrpc.object_at(recorded.params, "arguments")
            if first.setdefault(recorded.subject, arguments) != arguments:
                second.setdefault(recorded.subject, arguments)
    return second


async def _read_only_tools(clients: RecordedClients, recorded: RecordedCall) -> set[str]:
    tools = await clients.read_list(clients.of(recorded), mcp.LIST_TOOLS)
    listed = tools if isinstance(tools, list) else []
    return {tool["name"] for tool in listed if jsonrpc.object_at(tool, "annotations").get("readOnlyHint") is True}
