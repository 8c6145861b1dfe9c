"""Logs, progress and list changes are recorded and compared."""

import asyncio

import pytest

from gateway.migration.recording.reader import Recording
from tests.support.scripted_clients import until
from tests.support.scripted_server import MODERN, text
from tests.support.tools import ROOT
from tests.system.migration.helpers import LEGACY, line, record, replay, write

LOG = {"level": "info", "data": "Copying"}
CHANGED = "notifications/tools/list_changed"
HEARD = {"logs": [LOG], "progress": {"progress": 2, "total": 2}, "list_changes": [CHANGED]}


def copying(server, logs=(LOG,), total=2, announces=True):
    async def copy(turn):
        for log in logs:
            await turn.notify("notifications/message", log)
        for step in range(total):
            token = turn.params["_meta"]["progressToken"]
            await turn.notify("notifications/progress", {"progressToken": token, "progress": step + 1, "total": total})
        if announces:
            await (server.publish if server.revision == MODERN else turn.notify)(CHANGED)
        return text("ok")

    server.tools["copy"] = copy
    return server


@pytest.mark.parametrize("client", [LEGACY, MODERN])
async def test_they_are_recorded_and_come_again_from_a_port(rig, path, client):
    old = copying(await rig.server(), announces=client == LEGACY)
    [recorded] = await record(rig, old, path, lambda call: call("copy"), revision=client)
    assert {"list_changes": [CHANGED]} | recorded["notifications"] == HEARD
    write(path, recorded | {"notifications": HEARD})
    for port in (await rig.server(MODERN), await rig.server()):
        if client == LEGACY or port.revision == MODERN:
            replayed = await replay(path, copying(port))
            assert replayed.status == 0, replayed.reports["text"]


async def test_what_comes_on_a_sessions_own_stream_goes_to_its_call(rig, path):
    server = await rig.server()

    @server.tool
    async def copy(turn):
        await until(lambda: turn.session.stream)
        await server.publish("notifications/message", LOG | {"data": {"password": "hunter22"}})
        await server.publish(CHANGED)
        await asyncio.sleep(0.1)
        return text("ok")

    [recorded] = await record(rig, server, path, lambda call: call("copy"))
    assert recorded["notifications"] == {
        "logs": [LOG | {"data": {"password": "[redacted]"}}],
        "list_changes": [CHANGED],
    }
    assert (await replay(path, server)).status == 0


async def test_a_flood_of_logs_is_counted(rig, path):
    server = copying(await rig.server(), [LOG] * 130)
    [recorded] = await record(rig, server, path, lambda call: call("copy"))
    assert (len(recorded["notifications"]["logs"]), recorded["notifications"]["omitted"]) == (100, 30)
    assert (await replay(path, server)).status == 0


@pytest.mark.parametrize(
    ("change", "summary"),
    [
        ({"logs": []}, "A log line is no longer sent"),
        ({"logs": [LOG, LOG]}, "A log line comes more often"),
        ({"logs": [LOG | {"data": "Moving"}]}, "A log line changed"),
        ({"total": 0}, "Progress is no longer reported"),
        ({"total": 3}, "The last progress report changed"),
        ({"announces": False}, f"The server never sent {CHANGED}"),
    ],
)
async def test_each_change_is_named_and_can_be_accepted(rig, path, baseline, change, summary):
    server = copying(await rig.server(MODERN), **change)
    replayed = await replay(write(path, line("copy", text("ok"), notifications=HEARD)), server)
    assert replayed.status == 1 and all(summary in report for report in replayed.reports.values())
    baseline.write_text("version: 1\naccepted: [{kind: notification_changed}]")
    assert (await replay(path, server, baseline=baseline)).status == 0


async def test_a_new_log_line_is_no_failure_and_noise_in_one_is_learned(rig, path, baseline):
    write(path, line("copy", text("ok"), notifications={"logs": [LOG | {"data": "Took 5 ms"}]}))
    server = copying(await rig.server(), [LOG | {"data": "Took 6 ms"}], total=0)
    await replay(path, server, baseline=baseline, learn=True)
    copying(server, [LOG, LOG | {"data": "Took 7 ms"}], total=0)
    assert (await replay(path, server, baseline=baseline)).status == 0


async def test_a_recording_without_notifications_expects_none(rig):
    path = ROOT / "tests" / "fixtures" / "recording-v1.jsonl"
    server, (_, status) = await rig.server(MODERN), next(iter(Recording(path, None, "default")))

    @server.tool
    async def chatty(turn):
        await turn.notify("notifications/message", LOG)
        return status.outcome.body

    server.tools["status"] = chatty
    assert (await replay(path, server)).verdicts[0] == "same"
