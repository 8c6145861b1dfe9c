"""The `reviews` command, as a process of its own."""

import asyncio
import json
import socket
import sys
import tempfile
from asyncio.subprocess import PIPE
from pathlib import Path

import pytest

from tests.behaviour.reviews.helpers import (
    LEGACY,
    Webhook,
    asking_server,
    client_of,
    decide,
    fake_browser,
    hitl,
    reviewed,
)
from tests.support.gateways import gateway_command
from tests.support.scripted_clients import until

pytestmark = pytest.mark.slow


@pytest.fixture
def sockets(monkeypatch):
    with tempfile.TemporaryDirectory() as home:  # a socket's path must be short
        monkeypatch.setenv("HOME", home)
        yield Path(home, ".mcp-era-gateway", "reviews")


async def reviews(*arguments):
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", "gateway", "reviews", *arguments, **pipes)
    said, _ = await process.communicate()
    return process.returncode, said.decode()


async def test_it_lists_and_has_the_gateway_open_a_review_but_prints_no_link(sockets, rig, tmp_path, monkeypatch):
    program, opened = fake_browser(tmp_path)
    monkeypatch.setenv("BROWSER", program)
    server = await reviewed(rig, access="browser")
    case = hitl(await (await client_of(rig)).call("deploy", {"ask": ["form"]}))
    await until(opened.read_text)
    _, listed = await reviews()
    short_id, *row = listed.splitlines()[1].split()
    assert row == ["10", "minutes", "default", "-", "deploy"]
    assert sockets.stat().st_mode & 0o077 == 0

    code, said = await reviews(short_id)
    assert (code, [part in listed + said for part in ("megrk_", "http", case["case_id"])]) == (0, [False] * 3)
    await decide(rig, opened.read_text().split()[1], field0="yes")
    assert len(server.answers()) == 1
    assert "is waiting. Run" in (await reviews(short_id))[1]
    await rig.gateway.close()
    assert list(sockets.iterdir()) == []


async def test_under_webhook_it_opens_nothing(sockets, rig, tmp_path, monkeypatch):
    program, opened = fake_browser(tmp_path)
    monkeypatch.setenv("BROWSER", program)
    await reviewed(rig, access="webhook", settings={"review.webhook": (await Webhook().start(rig)).url})
    await (await client_of(rig)).call("deploy", {"ask": ["form"]})
    code, said = await reviews((await reviews())[1].splitlines()[1].split()[0])
    assert (code, "only those who read the webhook's channel" in said, opened.read_text()) == (2, True, "")


async def test_it_says_when_no_gateway_runs_and_clears_away_a_killed_ones_socket(sockets):
    sockets.mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as left_behind:
        left_behind.bind(str(sockets / "old.sock"))
    code, said = await reviews()
    assert (code, "no gateway with --review is running" in said, list(sockets.iterdir())) == (2, True, [])


async def test_it_finds_a_stdio_gateway_which_then_leaves_no_socket(sockets, rig):
    command = gateway_command("stdio", "--review", "link", "--upstream", (await asking_server(rig)).url)
    hello = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "desktop", "version": "1"}}
    call = {"name": "deploy", "arguments": {"ask": ["form"]}}
    gateway = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
    try:
        for method, params in (("initialize", hello), ("tools/call", call)):
            request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
            gateway.stdin.write(json.dumps(request).encode() + b"\n")
            await gateway.stdout.readline()
        assert (await reviews())[1].split()[-3:] == ["default", "-", "deploy"]
    finally:
        gateway.stdin.close()
        await gateway.wait()
    assert list(sockets.iterdir()) == []


@pytest.mark.parametrize("home", ["missing", "file"])
async def test_reviews_work_where_no_socket_can_be_made(rig, tmp_path, monkeypatch, home):
    (tmp_path / "file").touch()  # nothing can be written below it, even by root
    monkeypatch.setenv("HOME", str(tmp_path / home))
    server = await reviewed(rig)
    await decide(rig, hitl(await (await client_of(rig)).call("deploy", {"ask": ["form"]}))["review_url"], field0="yes")
    assert (len(server.answers()), [path.name for path in tmp_path.iterdir()]) == (1, ["file"])
