"""Runs every check."""

from gateway.migration.addresses import address_of
from gateway.migration.check.findings import MAX_FINDINGS, CheckResult, Findings
from gateway.migration.check.live import KIND_OF_LIST, LiveChecks, items_of
from gateway.migration.check.survey import LINGER_SECONDS, Surveyor
from gateway.migration.check.traffic import TrafficChecks
from gateway.migration.driver import Driver
from gateway.migration.recording.reader import Recording
from gateway.wire import jsonrpc, mcp


async def inspect(
    driver: Driver, target: str, recording: Recording | None, timeout: float, linger: float = LINGER_SECONDS
) -> CheckResult:
    survey = await Surveyor(driver, target, timeout, linger).survey()
    server, findings = survey.fullest.server, Findings()
    LiveChecks(survey, target, findings).run()
    traffic = TrafficChecks(server, target, findings)
    if recording is not None:
        traffic.run(recording)
    notes = traffic.notes
    if (era := driver.pipeline.upstream.pinned) is not None:
        notes.append(f"The era is pinned to {era}, so the other one was not tried.")
    if recording is None and server.revision != target:
        notes.append("No tool was called. Add --recording to see which tools ask questions, and what they return.")
    if findings.overflowed:
        notes.append(f"Only the first {MAX_FINDINGS:,} findings are kept.")
    info = server.info or jsonrpc.object_at(jsonrpc.object_at(server.description, "_meta"), mcp.META_SERVER_INFO)
    return CheckResult(
        address=address_of(driver.settings.upstream),
        target=target,
        server=" ".join(str(info[name])[:200] for name in ("name", "version") if info.get(name)) or None,
        revisions=survey.revisions,
        transports=survey.transports,
        inspected=server.revision,
        listed={kind: sum(1 for _ in items_of(survey.fullest, method)) for method, kind in KIND_OF_LIST.items()},
        findings=findings.in_order(),
        clients=traffic.clients,
        notes=notes,
    )
