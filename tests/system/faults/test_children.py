"""Child processes that die, babble, or refuse to go."""

import asyncio
import contextlib
import os
import shlex

from structlog.testing import capture_logs

from tests.support.scripted_clients import until
from tests.support.scripted_server import text
from tests.system.faults.pairs import STDIO_UPSTREAMS, across, echo_once_told, forever, reason


def unreaped(pids):
    found = []
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.getpgid(pid)
            found.append(pid)
    return found


@across(STDIO_UPSTREAMS)
async def test_a_stubborn_child_of_a_shell_is_ended_when_its_client_vanishes(pair):
    server = pair.server
    # The shell outlives TERM too, and does not `exec`, so only a signal to the group reaches the server.
    command = ["sh", "-c", f"trap : TERM; {shlex.join(server.command)} stubborn; :"]
    client = await pair.start({"sessions.spare": False, "upstream.era": server.era}, command)
    assert (await client.call("echo")).text == "hello"
    await pair.rig.clock.advance(1801)
    await until(lambda: not server.sessions)
    steps = [item.message["method"] for item in server.received if item.message["method"].startswith("child/")]
    assert (steps[0], steps[-1]) == ("child/eof", "child/term")
    assert steps.count("child/eof") == steps.count("child/term") == len(server.pids)


@across(STDIO_UPSTREAMS)
async def test_every_child_is_reaped_when_the_gateway_stops(pair):
    reply, _ = await pair.stall(await pair.start())
    assert unreaped(pair.server.pids)
    await pair.rig.gateway.close()
    assert unreaped(pair.server.pids) == []
    assert reason(await reply.end()) == "outcome_unknown"


@across(STDIO_UPSTREAMS)
async def test_the_calls_of_a_dead_child_fail_at_once_and_the_next_gets_a_new_one(pair):
    client = await pair.start({"sessions.multiplex": True})
    calls = [await pair.stall(client) for _ in range(3)]
    assert len({turn.session for _, turn in calls}) == 1
    calls[0][1].drop()
    for reply, _ in calls:
        assert reason(await reply.end()) == "outcome_unknown"
        assert "exited with status 3" in reply.error["message"]
    assert (await echo_once_told(client)).text == "hello"
    assert pair.server.runs["stall"] == 3


@across(STDIO_UPSTREAMS, ["modern"])
async def test_a_child_that_keeps_dying_is_started_ever_later(pair, monkeypatch):
    @pair.server.tool
    async def crash(turn):
        turn.drop()
        await forever()

    attempts = []
    monkeypatch.setattr(
        "gateway.proxy.upstream.transports.launcher.back_off", lambda attempt: attempts.append(attempt) or 0
    )
    client = await pair.start({"sessions.spare": False, "sessions.state": "none"})
    await client.call("echo")
    await until(lambda: len(unreaped(pair.server.pids)) == 1)
    for _ in range(5):
        assert reason(await client.call("crash")) == "outcome_unknown"
    assert attempts == [0, 1, 2]


@across(STDIO_UPSTREAMS)
async def test_a_command_that_cannot_start_is_named(pair):
    client = await pair.start(target=["no-such-mcp-server"])
    failed = await client.call("echo") if pair.era == "modern" else client.greeting
    assert (reason(failed), "no-such-mcp-server" in failed.error["message"]) == ("upstream_unreachable", True)


NOISE = [
    b"Server listening on stdio",
    b"",
    b'{"level":"info","msg":"ready"}',
    b'{"level":"debug","id":2,"result":"cached"}',
    b'{"level":"debug","request":{"jsonrpc":"2.0","id":2,"method":"tools/call"}}',
    b'[INFO] got {"jsonrpc":"2.0","id":2,"result":{}}',
    b"{not json",
    b"\xff\xfe\x1b[31m",
    b"42",
]


@across(STDIO_UPSTREAMS)
async def test_noise_is_skipped_and_standard_error_is_drained(pair):
    async def screen(pipe, message):
        await pipe.write(b"\n".join(NOISE) + b"\r\n")

    pair.server.screen = screen
    with capture_logs() as logs:
        client = await pair.start(target=[*pair.server.command, "flood"])
        assert (await (await pair.ask(client))("yes")).text == "yes"
        await pair.rig.gateway.close()  # which ends the line
    logged = {(entry["event"], entry.get("text", "")[:25]) for entry in logs}
    assert {("server_stdout_noise", "Server listening on stdio"), ("server_stderr", "x" * 25)} <= logged


@across(STDIO_UPSTREAMS)
async def test_a_response_after_a_byte_order_mark_is_read(pair):
    @pair.server.tool
    async def untidy(turn):
        await turn.write(b"\xef\xbb\xbf")
        return text("read")

    reply = await asyncio.wait_for((await pair.start()).call("untidy"), 15)
    assert reply.text == "read"
