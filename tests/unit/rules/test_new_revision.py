"""A new revision is one new module: a running gateway gets `made_up_step.py`, and no other change."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
from aiohttp import web

import gateway_rules
from tests.support.scripted_clients import META, accept
from tests.support.scripted_server import MODERN, ScriptedServer, Turn, form, text

NEXT = "2027-06-01"
LEGACY = "2025-11-25"
RENAMED = {"arguments": "input", "content": "blocks", "message": "prompt", "note": "remark", "total": "outOf"}


def spelt(revision, **members):
    """The members under the names that the revision gives them."""
    return {RENAMED.get(name, name) if revision == NEXT else name: value for name, value in members.items()}


def revision_of(params):
    return params["_meta"][f"{META}protocolVersion"]


class ServerOfRevisions(ScriptedServer):
    def __init__(self, revisions):
        super().__init__(MODERN)
        self.revisions = revisions
        self.intercept = self.serve_modern
        self.methods = {"server/discover": self.discover}
        self.tools = {"deploy": self.deploy}
        self.calls = []

    async def serve_modern(self, request, message):
        if (asked := request.headers.get("MCP-Protocol-Version")) in self.revisions:
            return await self._run(Turn(request, message, None), message["method"])
        error = {"code": -32022, "message": "Unsupported", "data": {"supported": self.revisions, "requested": asked}}
        return web.json_response({"jsonrpc": "2.0", "id": message.get("id"), "error": error}, status=400)

    async def discover(self, turn):
        capabilities = {"tools": {}, "journal" if revision_of(turn.params) == NEXT else "logging": {}}
        return {"supportedVersions": self.revisions, "capabilities": capabilities}

    async def deploy(self, turn):
        self.calls.append(turn.params)
        revision = revision_of(turn.params)
        if "inputResponses" in turn.params:
            return spelt(revision, **text("deployed"))
        token = turn.params["_meta"]["progressToken"]
        await turn.notify("notifications/progress", spelt(revision, progressToken=token, progress=1, total=2))
        question = {"method": "elicitation/create", "params": spelt(revision, **form("Deploy?"))}
        return {"resultType": "input_required", "inputRequests": {"sure": question}, "requestState": "own"}


@pytest.fixture
def upgraded(start_gateway, tmp_path):
    package = shutil.copytree(Path(gateway_rules.__file__).parent, tmp_path / "gateway_rules")
    shutil.copy(Path(__file__).with_name("made_up_step.py"), package / "steps" / "to_2027_06_01.py")
    return lambda *args: asyncio.to_thread(start_gateway, *args, env={"PYTHONPATH": str(tmp_path)})


def speaking(revision):
    return {"meta": {f"{META}protocolVersion": revision}, "headers": {"MCP-Protocol-Version": revision}}


async def deploy(rig, url, revision):
    """Calls the tool, checks that the client sees only its own revision, and returns the state that it was given."""
    params = spelt(revision, name="deploy", arguments={"to": "prod"}, _meta={"progressToken": 1})
    answer = accept(answer="yes") | spelt(revision, note="now")
    if revision == LEGACY:
        client, state = await rig.legacy(url=url), None
        described = client.greeting.result
        asked = done = await client.open("tools/call", params)
        await asked.next()
        question = await asked.next()
        await client.answer(question, answer)
        await done.end()
    else:
        client = rig.modern(url=url)
        asked = await client.request("tools/call", params, **speaking(revision))
        [(key, question)], state = asked.result["inputRequests"].items(), asked.result["requestState"]
        done = await client.retry(asked, {key: answer}, **speaking(revision))
        described = (await client.request("server/discover", **speaking(revision))).result
        assert revision in described["supportedVersions"]
    assert described["capabilities"].keys() == {"tools", "journal" if revision == NEXT else "logging"}
    assert asked.notified("notifications/progress") == [spelt(revision, progressToken=1, progress=1, total=2)]
    assert question["params"] == spelt(revision, **form("Deploy?"))
    assert spelt(revision, **text("deployed")).items() <= done.result.items()
    return state


@pytest.mark.parametrize("era", ["auto", "modern"])
@pytest.mark.parametrize("offered", [[MODERN], [NEXT], [MODERN, NEXT]], ids="+".join)
async def test_each_client_and_the_server_see_only_their_own_shapes(rig, upgraded, era, offered):
    server = await ServerOfRevisions(offered).start()
    rig.stack.push_async_callback(server.close)
    gateway = await upgraded("--upstream-era", era, "--upstream", server.url)
    # The first client is of a revision that the server lacks, if there is one.
    for client in (*sorted([NEXT, MODERN], key=offered.__contains__), LEGACY):
        state = await deploy(rig, gateway.url, client)
        (first, second), server.calls = server.calls, []
        spoken = client if client in offered else offered[0]
        assert revision_of(first) == revision_of(second) == spoken
        assert spelt(spoken, arguments={"to": "prod"}).items() <= first.items()
        assert second["inputResponses"] == {"sure": accept(answer="yes") | spelt(spoken, note="now")}
        assert second["requestState"] == "own"
        assert (state == "own") == (client == spoken), "only peers of one revision stay stateless"


@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_a_pinned_gateway_finds_the_revision_of_the_official_server(rig, upgraded, start_peer, transport):
    peer = start_peer("modern", transport)
    gateway = await upgraded("--upstream-era", "modern", *peer.target)
    params = {"name": "echo", "input": {"text": "hello"}}
    reply = await rig.modern(url=gateway.url).request("tools/call", params, **speaking(NEXT))
    assert "hello" in json.dumps(reply.result["blocks"]) and not reply.result.get("isError")
