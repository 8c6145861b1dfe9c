"""How often a stdio server is launched before its first reply. Each launch that follows another costs a whole start."""

import asyncio
import contextlib
import json
import os
import shlex

import pytest

from tests.support.gateways import gateway_command
from tests.support.peers import server_command
from tests.support.scripted_clients import until
from tests.support.scripted_server import MODERN
from tests.system.faults.pairs import STDIO_UPSTREAMS, across, check_readiness

VERSION = "io.modelcontextprotocol/protocolVersion"
ENVELOPE = {"_meta": {VERSION: MODERN, "io.modelcontextprotocol/clientCapabilities": {}}}
HANDSHAKE = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "host", "version": "1"}}


@pytest.fixture(autouse=True)
def notes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".mcp-era-gateway" / "eras"


class SlowCommand:
    """It counts its launches, and each reads nothing until `finish_starting`."""

    def __init__(self, folder, command, *, runs_once=False):
        self._log, self._gate = folder / "launches", folder / "gate"
        self._log.touch()
        lock = "mkdir lock 2>/dev/null || exit 125; trap 'rmdir lock' EXIT;" if runs_once else ""
        wait = "until [ -e gate ]; do sleep 0.02; done"
        self.words = [
            "sh",
            "-c",
            f"cd {shlex.quote(str(folder))}; echo >> launches; {lock} {wait}; {shlex.join(command)}",
        ]

    @property
    def launches(self):
        return len(self._log.read_text())

    def finish_starting(self):
        self._gate.touch()


async def first_call(pair):
    return await (await pair.client()).call("echo")


@across(STDIO_UPSTREAMS)
@pytest.mark.parametrize("settings", [{}, {"sessions.spare": False}, {"sessions.state": "shared"}], ids=str)
async def test_a_slow_server_is_launched_once(pair, tmp_path, settings):
    command = SlowCommand(tmp_path, pair.server.command, runs_once=True)
    await pair.rig.serve(command.words, settings)
    call = asyncio.create_task(first_call(pair))
    await pair.wait_for_timer(60)
    await until(lambda: command.launches)
    await asyncio.sleep(0.4)  # a probe that took this for silence would now be about to start a second process
    await pair.rig.clock.advance(30)
    command.finish_starting()
    assert ((await call).text, command.launches) == ("hello", 1)


@across(STDIO_UPSTREAMS)
async def test_clients_of_both_eras_share_the_start_of_a_server_that_runs_once(pair, tmp_path):
    command = SlowCommand(tmp_path, pair.server.command, runs_once=True)
    await pair.rig.serve(command.words, {"sessions.state": "shared"})
    first = asyncio.create_task(first_call(pair))
    await until(lambda: command.launches)
    pair.era = "legacy" if pair.era == "modern" else "modern"
    second = asyncio.create_task(first_call(pair))
    await until(lambda: pair.rig.metric("mcp_gateway_calls_in_flight") == 2)
    command.finish_starting()
    assert ((await first).text, (await second).text, command.launches) == ("hello", "hello", 1)


@across(["legacy-stdio", "modern-stdio"], ["modern"])
async def test_the_process_that_answered_a_readiness_check_serves_the_first_call(pair):
    await pair.rig.serve(pair.server.target)
    await check_readiness(pair)
    assert ((await first_call(pair)).text, len(pair.server.pids)) == ("hello", 1)


@across(["legacy-stdio"], ["modern"])
@pytest.mark.parametrize(
    ("habit", "launches"),
    [("ignores it", 1), ("exits", 2), ("hangs", 2), ("refuses", 2), ("exits later", 2), ("hangs later", 2)],
)
async def test_a_server_that_takes_the_probe_badly_is_launched_twice_at_most(pair, habit, launches):
    probed = []

    async def screen(pipe, message):
        is_probe = message["method"] == "server/discover"
        if is_probe:
            probed.append(pipe)
        if pipe not in probed or (habit == "ignores it" and not is_probe) or (habit.endswith("later") and is_probe):
            return False
        if habit.startswith("exits"):
            pipe.drop()
        elif habit == "refuses":
            await pipe.send({"id": message["id"], "error": {"code": -32600, "message": "initialize must come first"}})
        return True

    pair.server.screen = screen
    await pair.rig.serve(pair.server.target, {"timeouts.startup": 4})
    call = asyncio.create_task(first_call(pair))
    if habit == "hangs":
        await pair.wait_for_timer(3)
        await pair.rig.clock.advance(3)
    assert ((await call).text, len(pair.server.pids), len(probed)) == ("hello", launches, 1)
    assert pair.server.got("initialize")[-1].message["params"]["capabilities"] != {}  # the client's own


@across(STDIO_UPSTREAMS)
async def test_a_second_process_that_collides_names_the_setting(pair, tmp_path):
    (command := SlowCommand(tmp_path, pair.server.command, runs_once=True)).finish_starting()
    await pair.rig.serve(command.words)
    reply, turn = await pair.stall(await pair.client("first"))
    second = await pair.client("second")
    failed = await second.call("echo") if pair.era == "modern" else second.greeting
    assert "exited with status 125" in failed.error["message"] and "sessions.state: shared" in failed.error["message"]
    turn.go.set()
    assert (await reply.end()).text == "done"


@across(["modern-stdio"], ["modern"])
async def test_a_refusal_of_initialize_ends_no_other_process(pair):
    client = await pair.start()
    await client.call("echo")
    [first] = pair.server.sessions.values()
    assert (await (await pair.rig.legacy()).call("echo")).text == "hello"
    assert first in pair.server.sessions.values()


@contextlib.asynccontextmanager
async def stdio_host(command):
    """Yields functions that send a request, and that read the next response."""
    pipe = asyncio.subprocess.PIPE
    gateway = await asyncio.create_subprocess_exec(*gateway_command("stdio", "--", *command), stdin=pipe, stdout=pipe)

    def send(request_id, method, params):
        message = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
        gateway.stdin.write(json.dumps(message).encode() + b"\n")

    async def read():
        return json.loads(await gateway.stdout.readline())

    try:
        yield send, read
    finally:
        gateway.stdin.close()
        await gateway.wait()


async def run_host(command, client, tool="echo"):
    """Returns the text of the tool's result, and how many launches this run took."""
    earlier, envelope = command.launches, ENVELOPE if client == "modern" else {}
    async with stdio_host(command.words) as (send, read):
        send(1, *(("server/discover", ENVELOPE) if client == "modern" else ("initialize", HANDSHAKE)))
        assert "result" in await read()
        send(2, "tools/call", {"name": tool, **envelope})
        return (await read())["result"]["content"][0]["text"], command.launches - earlier


@pytest.mark.parametrize("server", ["legacy", "modern", "dual"])
@pytest.mark.parametrize("client", ["legacy", "modern"])
async def test_a_server_on_an_official_sdk_is_launched_once_for_a_host(tmp_path, notes, client, server):
    (command := SlowCommand(tmp_path, server_command(server))).finish_starting()
    text, launches = await run_host(command, client, "whoami")
    assert (json.loads(text)["revision"] == MODERN) == ((client if server == "dual" else server) == "modern")
    if (client, server) == ("legacy", "modern"):
        # A process on the Python SDK keeps to the era of its first request, even one that it has refused.
        assert (launches, (await run_host(command, client, "whoami"))[1]) == (2, 1)
    else:
        assert (launches, notes.exists()) == (1, False)


@across(["legacy-stdio"], ["modern"])
@pytest.mark.parametrize("change", ["a week passes", "another revision", "another era", "no home"])
async def test_a_probe_that_killed_a_server_is_not_repeated_until_something_changes(pair, tmp_path, notes, change):
    async def screen(pipe, message):
        if kills := message["method"] == "server/discover":
            pipe.drop()
        return kills

    pair.server.screen = screen
    (command := SlowCommand(tmp_path, pair.server.command, runs_once=True)).finish_starting()
    assert [await run_host(command, "modern") for _ in range(2)] == [("hello", 2), ("hello", 1)]
    [note] = notes.iterdir()
    if change == "a week passes":
        os.utime(note, (0, note.stat().st_mtime - 7 * 24 * 3600))
    elif change == "no home":
        notes.parent.rename(tmp_path / "elsewhere")
        notes.parent.touch()
    elif change == "another revision":
        pair.server.revision = "2025-06-18"
    else:
        pair.server.revision, pair.server.screen = MODERN, None
    is_still_needed = change in ("a week passes", "no home")
    assert await run_host(command, "modern") == ("hello", 2 if is_still_needed else 1)
    assert note.exists() == (change == "a week passes")


@across(["legacy-stdio"], ["modern"])
async def test_a_host_that_does_not_wait_for_the_second_launch_needs_none_next_time(pair, tmp_path):
    async def screen(pipe, message):
        if message["method"] == "server/discover":
            pipe.drop()
        return True

    pair.server.screen = screen
    (command := SlowCommand(tmp_path, pair.server.command)).finish_starting()
    async with stdio_host(command.words) as (send, _):
        send(1, "server/discover", ENVELOPE)
        await until(lambda: command.launches == 2)
    pair.server.screen = None
    probes = len(pair.server.got("server/discover"))
    assert await run_host(command, "modern") == ("hello", 1)
    assert len(pair.server.got("server/discover")) == probes


async def test_a_command_that_fails_in_both_eras_leaves_no_note(notes):
    async with stdio_host(["sh", "-c", "read line; exit 1"]) as (send, read):
        send(1, "initialize", HANDSHAKE)
        assert "error" in await read()
    assert list(notes.iterdir()) == []


@across(["legacy-stdio"], ["legacy"])
async def test_a_host_that_gives_up_on_discover_gets_the_process_that_is_starting(pair, tmp_path):
    command = SlowCommand(tmp_path, pair.server.command)
    async with stdio_host(command.words) as (send, read):
        send(1, "server/discover", ENVELOPE)
        await until(lambda: command.launches)
        send(2, "initialize", HANDSHAKE)
        await asyncio.sleep(0.2)
        command.finish_starting()
        assert (await read())["result"]["protocolVersion"] == "2025-11-25"
        send(3, "tools/call", {"name": "echo"})
        assert (await read())["result"]["content"][0]["text"] == "hello"
    assert command.launches == 1
