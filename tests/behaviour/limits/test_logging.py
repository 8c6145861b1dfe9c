"""Whatever becomes of standard error, calls go on."""

import asyncio
import json
import os
import signal
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.telemetry import logs
from tests.support.gateways import gateway_command
from tests.support.processes import environment, free_port, is_listening
from tests.support.scripted_clients import until
from tests.support.scripted_server import text

pytestmark = pytest.mark.slow


@pytest.fixture
async def start(rig):
    server, started = await rig.server(), []

    @server.tool
    async def echo(turn):
        return text("echo")

    async def start_with(stderr, log_format):
        port, admin = free_port(), free_port()
        flags = ["--listen", f"127.0.0.1:{port}", "--admin-listen", f"127.0.0.1:{admin}", "--log-format", log_format]
        command = gateway_command("serve", "--upstream", server.url, *flags)
        started.append(process := subprocess.Popen(command, stderr=stderr, env=environment()))  # noqa: ASYNC220
        await until(lambda: is_listening(port) and is_listening(admin))
        return process, rig.modern(url=f"http://127.0.0.1:{port}/mcp"), f"http://127.0.0.1:{admin}"

    yield start_with
    for process in started:
        process.kill()
        process.communicate()


async def test_a_log_that_nobody_reads_stops_neither_calls_nor_health_nor_signals(rig, start):
    process, client, admin = await start(subprocess.PIPE, "json")
    for _ in range(50):  # far more than a pipe holds
        replies = await asyncio.gather(*(client.call("echo") for _ in range(10)))
        assert [reply.text for reply in replies] == ["echo"] * 10
    assert (await rig.http.get(f"{admin}/healthz")).status == 200
    process.send_signal(signal.SIGINT)
    await until(lambda: process.poll() is not None)
    assert json.loads(process.stderr.readline())["event"]


@pytest.mark.parametrize("trouble", ["closed pipe", "full disk"])
async def test_a_broken_text_log_fails_no_call_and_its_lines_are_counted(rig, start, trouble):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as pipe, os.fdopen(os.open("/dev/full", os.O_WRONLY), "wb") as full:
        _, client, admin = await start(pipe if trouble == "closed pipe" else full, "text")
    dropped = 0
    while dropped < 4:
        assert (await client.call("echo")).text == "echo"
        families = text_string_to_metric_families(await (await rig.http.get(f"{admin}/metrics")).text())
        dropped = next(family.samples[0].value for family in families if family.name == "mcp_gateway_dropped_log_lines")


@pytest.mark.parametrize("is_blocking", [True, False])
async def test_what_waits_is_bounded_and_every_line_is_written_whole_or_counted(is_blocking):
    reading, writing = os.pipe()
    os.set_blocking(writing, is_blocking)
    gaps, count = [], 3 * logs.MAX_WAITING_BYTES // 1000
    writer = logs.LogWriter(writing, gaps.append)
    for _ in range(count):
        writer.append(b"x" * 1000)
    with os.fdopen(reading, "rb") as pipe:
        lines = asyncio.create_task(asyncio.to_thread(pipe.readlines))
        await until(lambda: gaps)
        await asyncio.to_thread(writer.close)
        os.close(writing)
        assert set(await lines) == {b"x" * 1000 + b"\n"}
    assert len(await lines) + sum(gaps) == count
