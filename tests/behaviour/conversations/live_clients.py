"""The official TypeScript client, kept connected, so that a test can interleave the calls of two."""

import asyncio
import json

from tests.support.peers import node_script


class TypeScriptClient:
    def __init__(self, process):
        self._process = process

    @classmethod
    async def connect(cls, rig, address, headers=None, name="script"):
        """`address` is a URL or a command. The client ends with the test."""
        options = {"name": name, "headers": headers or {}, "url" if isinstance(address, str) else "command": address}
        command = [*node_script("ts2_live_client.mjs"), json.dumps(options)]
        pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
        client = cls(await asyncio.create_subprocess_exec(*command, limit=2**24, **pipes))
        rig.stack.push_async_callback(client._close)
        client.revision = await client._read()
        return client

    async def _read(self):
        return json.loads(await asyncio.wait_for(self._process.stdout.readline(), 90))

    async def _send(self, method, params):
        self._process.stdin.write(json.dumps([method, params]).encode() + b"\n")
        return await self._read()

    async def tools(self):
        return (await self._send("listTools", {}))["tools"]

    async def call(self, tool, meta=None, **arguments):
        return await self._send("callTool", {"name": tool, "arguments": arguments, "_meta": meta or {}})

    async def _close(self):
        self._process.stdin.close()
        await self._process.wait()


class Model:
    """It knows only the listed schemas. For a required argument that it lacks, it calls the tool that returns one."""

    def __init__(self, client):
        self._client = client
        self._known = {}

    async def call(self, name, **arguments):
        tools = {tool["name"]: tool for tool in await self._client.tools()}
        for needed in tools[name]["inputSchema"].get("required", ()):
            if needed not in arguments | self._known:
                (source,) = (
                    tool for tool in tools if needed in tools[tool].get("outputSchema", {}).get("required", ())
                )
                self._known |= (await self._client.call(source))["structuredContent"]
        return await self._client.call(name, **self._known, **arguments)


def texts(result):
    return [block["text"] for block in result["content"]]
