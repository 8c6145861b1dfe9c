"""The same faults from clients that have one pipe for everything: stdio and HTTP+SSE."""

import asyncio
import json

import pytest

from tests.support.gateways import gateway_command
from tests.support.processes import environment
from tests.support.scripted_clients import ACCEPT, META, MODERN, PATIENCE_SECONDS, until
from tests.support.texts import AWKWARD
from tests.system.faults.pairs import Pair

LIMIT = 13_000_000  # `echo` gives its 6 MB back twice


class PipeClient:
    def __init__(self, era):
        self.meta = {f"{META}protocolVersion": MODERN, f"{META}clientCapabilities": {}} if era == "modern" else {}

    async def send(self, method, params, **request_id):
        message = {"jsonrpc": "2.0", "method": method, "params": params, **request_id}
        await self.write(json.dumps(message, ensure_ascii=False).encode(errors="backslashreplace"))

    async def call(self, request_id, tool, **arguments):
        meta = self.meta | {"progressToken": request_id}
        await self.send("tools/call", {"name": tool, "arguments": arguments, "_meta": meta}, id=request_id)

    async def response(self):
        async with asyncio.timeout(PATIENCE_SECONDS):
            while "method" in (message := json.loads(await self.read())):
                pass
        return message


class StdioClient(PipeClient):
    async def connect(self, pair):
        flags = ["--max-message-bytes", LIMIT, "--upstream", pair.server.url]
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE, "limit": 2 * LIMIT}
        command = gateway_command("stdio", *flags)
        self.process = await asyncio.create_subprocess_exec(*command, env=environment(), **pipes)
        pair.rig.stack.push_async_callback(self.vanish)

    async def write(self, data):
        self.process.stdin.write(data + b"\r\n")
        await self.process.stdin.drain()

    async def read(self):
        return await self.process.stdout.readline()

    async def vanish(self):
        self.process.stdin.close()
        if self.process.returncode is None:
            self.process.terminate()
        await self.process.wait()


class OldSseClient(PipeClient):
    async def connect(self, pair):
        gateway = await pair.rig.serve(pair.server.url, {"limits.max_message_bytes": LIMIT})
        self._http, self._refusal, base = pair.rig.http, None, f"http://{gateway.address}"
        self._stream = await self._http.get(f"{base}/sse")
        self._url = base + (await self.read()).decode().strip()

    async def write(self, data):
        async with self._http.post(self._url, data=data, headers=ACCEPT) as posted:
            self._refusal = await posted.read() if posted.status == 413 else None

    async def read(self):
        line = b"data: " + self._refusal if self._refusal else b""
        while not line.startswith(b"data: "):
            line = await self._stream.content.readline(max_line_length=2 * LIMIT)
            assert line, "the stream ended"
        return line.removeprefix(b"data: ")

    async def vanish(self):
        self._stream.close()


@pytest.mark.filterwarnings("ignore:Sending a large body")
@pytest.mark.parametrize(
    ("kind", "era", "upstream"),
    [
        (StdioClient, "modern", "legacy-http"),
        (StdioClient, "legacy", "modern-http"),
        (OldSseClient, "legacy", "legacy-http"),
        (OldSseClient, "legacy", "modern-http"),
    ],
)
async def test_awkward_input_cancellation_and_vanishing(rig, kind, era, upstream):
    """One conversation, because a gateway process is slow to start."""
    pair, client = await Pair.create(rig, era, upstream), kind(era)
    await client.connect(pair)
    if era == "legacy":
        await client.send("initialize", {"protocolVersion": "2024-11-05", "capabilities": {}}, id=0)
        assert "result" in await client.response()

    for request_id, say in [(2**53 + 1, AWKWARD), (2**80 + 1, "\ud83d"), ("big", "x" * 6_000_000)]:
        await client.call(request_id, "echo", say=say)
        response = await client.response()
        assert (response["id"], response["result"]["content"][0]["text"] == say) == (request_id, True)

    await client.call(9, "echo", say="x" * LIMIT)
    assert str(LIMIT) in (await client.response())["error"]["message"]

    for count, request_id in enumerate([0, 1, "1"], 1):
        await client.call(request_id, "stall", say=repr(request_id))
        await until(lambda count=count: len(pair.stalled) == count)
    await client.send("notifications/cancelled", {"requestId": 1})
    await until(lambda: pair.stalled[1].request.transport is None)
    pair.stalled[2].go.set()
    response = await client.response()
    assert (response["id"], response["result"]["content"][0]["text"]) == ("1", "'1'")

    await client.vanish()
    await until(lambda: pair.stalled[0].request.transport is None and not pair.server.sessions)
    assert pair.server.runs == {"echo": 3, "stall": 3}
