"""How long a client waits for the first reply of a stdio server that is slow to start."""

import asyncio
import shlex
import sys
import time

import aiohttp
import orjson

from benchmarks.bench.clients import INITIALIZE, expect
from benchmarks.bench.programs.tools import encode
from benchmarks.bench.report import Section
from benchmarks.bench.stage import Stage, program
from benchmarks.bench.targets import Target
from tests.support.peers import PEERS
from tests.support.tools import ROOT

_DELAY_SECONDS = 5
# Codex waits 10 s for `server/discover`. This is as much too short for the server here as that is for a slower one.
_PATIENCE_SECONDS = 3
_MODERN = "2026-07-28"
_META = {"io.modelcontextprotocol/protocolVersion": _MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
_OPENINGS = {
    "legacy": encode(id=1, method="initialize", params=INITIALIZE),
    "modern": encode(id=2, method="server/discover", params={"_meta": _META}),
}
_SERVERS = {
    "legacy": program("stdio_backend", 0, 0),
    "modern only": program("modern_stdio_backend"),
    "modern only, Python SDK": [sys.executable, str(PEERS / "modern_server.py")],
    "both eras, Python SDK": [sys.executable, str(PEERS / "modern_server.py"), "--dual"],
}


async def _over_stdio(command, client):
    started, pipe = time.perf_counter(), asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL, cwd=ROOT
    )
    try:
        if client == "impatient":
            process.stdin.write(_OPENINGS["modern"] + b"\n")
            await asyncio.sleep(_PATIENCE_SECONDS)
        process.stdin.write(_OPENINGS.get(client, _OPENINGS["legacy"]) + b"\n")
        expect("a result", "result" in orjson.loads(await process.stdout.readline()), True)
        return time.perf_counter() - started
    finally:
        process.stdin.close()
        await process.wait()


async def _over_http(options, command, client):
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    if client == "modern":
        headers |= {"MCP-Protocol-Version": _MODERN, "Mcp-Method": "server/discover"}
    with Stage(options) as stage:
        started = time.perf_counter()
        url = stage.gateway("--", *command).url
        async with aiohttp.ClientSession() as http, http.post(url, data=_OPENINGS[client], headers=headers) as response:
            expect("a result", b'"result"' in await response.read(), True)
        return time.perf_counter() - started


async def first_reply(options):
    section = Section(f"The first reply of a stdio server that sleeps {_DELAY_SECONDS} s before it starts")
    section.notes.append("The impatient client gives up on `server/discover`, as Codex does, and sends `initialize`.")

    def through(mode, command, client):
        if mode == "serve":
            return _over_http(options, command, client)
        return _over_stdio([*options.gateway, "stdio", "--", *command], client)

    # With a server that starts at once, the wait is the gateway's own.
    own = {mode: await through(mode, _SERVERS["legacy"], "legacy") for mode in ("stdio", "serve")}
    with Stage(options) as stage:
        log = stage.folder / "launches"
        for name, words in _SERVERS.items():
            command = ["sh", "-c", f"echo >> {shlex.quote(str(log))}; sleep {_DELAY_SECONDS}; exec {shlex.join(words)}"]
            direct = await _over_stdio(command, "legacy" if name == "legacy" else "modern")
            cases = [(mode, client) for mode in own for client in _OPENINGS]
            for mode, client in [*cases, ("stdio", "impatient")] if name == "legacy" else cases:
                log.write_text("")
                seconds = await through(mode, command, client)
                ratio = (seconds - own[mode]) / direct
                figures = {"Launches": len(log.read_text()), "Seconds": seconds, "Direct, s": direct}
                section.rows.append({"Server": name, "Client": client, "Command": mode} | figures)
                section.at_most(Target.FIRST_REPLY, ratio, 1.2, "{} times")
    return section
