"""`check` on the official reference servers. Each finding must be borne out by the server's own bytes."""

import asyncio
import contextlib
import json

import pytest

from tests.support.peers import everything_command, filesystem_command, memory_command
from tests.support.processes import PATIENCE_SECONDS, environment
from tests.support.scripted_server import MODERN
from tests.system.migration.helpers import LEGACY, check, found

ALL_CAPABILITIES = {
    "elicitation": {"form": {}, "url": {}},
    "sampling": {},
    "roots": {},
    "tasks": {"requests": {"sampling": {"createMessage": {}}, "elicitation": {"create": {}}}},
}
IN_ALL = {
    ("handshake-for-server", None, "error"),
    ("result-type-added", None, "error"),
    ("cache-hints-added", None, "error"),
    ("subscriptions", None, "warning"),
    ("schema-dialect", None, "info"),
}
ASKS_FOR_ROOTS = {("question-without-carrier", None, "error"), ("deprecated-roots", None, "info")}
SUBSCRIBES = ("subscriptions", None, "error")
CONDITIONAL_TOOLS = (
    "get-roots-list",
    "trigger-elicitation-request",
    "trigger-elicitation-request-async",
    "trigger-sampling-request",
    "trigger-sampling-request-async",
    "trigger-url-elicitation",
)
EXPECTED = {
    "everything": {
        *IN_ALL,
        *ASKS_FOR_ROOTS,
        ("deprecated-logging", None, "info"),
        SUBSCRIBES,
        ("log-level", None, "warning"),
        ("tasks-capability-across-eras", None, "warning"),
        ("tool-execution", "simulate-research-query", "error"),
        *(("list-varies-by-client", name, "error") for name in CONDITIONAL_TOOLS),
    },
    "filesystem": {*IN_ALL, *ASKS_FOR_ROOTS},
    "memory": {*IN_ALL, SUBSCRIBES},
}


class Raw:
    """A stdio client that shares no code with the gateway."""

    def __init__(self, process):
        self._process, self._id, self.asked = process, 0, []

    def send(self, **message):
        self._process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    async def read(self):
        message = json.loads(await asyncio.wait_for(self._process.stdout.readline(), PATIENCE_SECONDS))
        if "id" in message and "method" in message:
            self.asked.append(message["method"])
        return message

    async def request(self, method, **params):
        self._id += 1
        self.send(id=self._id, method=method, params=params)
        while "method" in (message := await self.read()):
            pass
        return message

    async def initialize(self, capabilities, revision=LEGACY):
        info = {"name": "raw", "version": "1"}
        reply = await self.request("initialize", protocolVersion=revision, capabilities=capabilities, clientInfo=info)
        self.send(method="notifications/initialized")
        await self.request("ping")
        return reply["result"]


@contextlib.asynccontextmanager
async def raw(command):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, env=environment(), limit=2**22)
    try:
        yield Raw(process)
    finally:
        process.kill()
        await process.communicate()


@pytest.mark.parametrize("name", EXPECTED)
async def test_each_finding_is_true(name, tmp_path):
    command = {
        "everything": everything_command,
        "filesystem": lambda: filesystem_command(tmp_path),
        "memory": lambda: ["env", f"MEMORY_FILE_PATH={tmp_path / 'memory.jsonl'}", *memory_command()],
    }[name]()
    result = await check(command, linger=PATIENCE_SECONDS if EXPECTED[name] >= ASKS_FOR_ROOTS else 1)
    findings = found(result)
    assert findings == EXPECTED[name]
    assert result.state is None  # no tool was called, so nothing is known of it
    assert (result.transports, result.uncovered) == (["stdio"], 0)

    async with raw(command) as bare, raw(command) as capable:
        envelope = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
        assert (await bare.request("server/discover", _meta=envelope))["error"]["code"] == -32601
        assert (await bare.initialize({}, MODERN))["protocolVersion"] == LEGACY
        capabilities = (await capable.initialize(ALL_CAPABILITIES))["capabilities"]
        few, listing = [(await client.request("tools/list"))["result"] for client in (bare, capable)]
        tools = {tool["name"]: tool for tool in listing["tools"]}

        assert listing.keys().isdisjoint({"resultType", "ttlMs", "cacheScope"})
        assert capabilities["tools"]["listChanged"] is True
        assert all("draft-07" in tool["inputSchema"]["$schema"] for tool in tools.values())
        assert result.listed["tool"] == len(tools)
        conditional = tools.keys() - {tool["name"] for tool in few["tools"]}
        assert conditional == {tool for rule, tool, _ in findings if rule == "list-varies-by-client"}
        needing_tasks = {key for key, tool in tools.items() if tool["execution"]["taskSupport"] != "forbidden"}
        assert needing_tasks == {tool for rule, tool, _ in findings if rule == "tool-execution"}
        for tool in needing_tasks:
            refusal = (await capable.request("tools/call", name=tool, arguments={"topic": "rivers"}))["result"]
            assert refusal["isError"] and "task" in refusal["content"][0]["text"]
        assert ("tasks" in capabilities) == (("tasks-capability-across-eras", None, "warning") in findings)
        sets_level = "result" in await capable.request("logging/setLevel", level="error")
        assert sets_level == (("log-level", None, "warning") in findings)
        assert ("logging" in capabilities) == (("deprecated-logging", None, "info") in findings)
        resources = (await capable.request("resources/list")).get("result", {"resources": [{"uri": "x://y"}]})
        subscribes = "result" in await capable.request("resources/subscribe", uri=resources["resources"][0]["uri"])
        assert subscribes == (SUBSCRIBES in findings)
        while findings >= ASKS_FOR_ROOTS and not capable.asked:
            await capable.read()
        assert capable.asked == (["roots/list"] if findings >= ASKS_FOR_ROOTS else [])

    for revision in result.revisions:
        async with raw(command) as client:
            assert (await client.initialize({}, revision))["protocolVersion"] == revision
    assert len(result.revisions) == 4
