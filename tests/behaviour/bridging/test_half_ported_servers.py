"""A server that was only moved to mcp 2.x or FastMCP 4 speaks both eras, but each tool works in just one."""

import json
import sys

import pytest
import structlog

from tests.behaviour.policy.helpers import EXAMPLES, rule_file
from tests.support.clients import call, run_client
from tests.support.peers import PEERS, peer_program
from tests.support.processes import free_port
from tests.support.scripted_clients import accept
from tests.support.scripted_server import MODERN, RpcError, text

pytestmark = pytest.mark.slow

OFFLINE = ["env", "FASTMCP_CHECK_FOR_UPDATES=off", "FASTMCP_SHOW_SERVER_BANNER=false"]
YES = {"approved": True}


@pytest.fixture
def runs(tmp_path):
    (path := tmp_path / "runs").touch()
    return path


@pytest.fixture
def half_ported(start_process, runs):
    def start(sdk, transport="http", *options):
        python = sys.executable if sdk == "mcp" else peer_program("fastmcp")
        command = [*OFFLINE, python, PEERS / "half_ported_server.py", sdk, runs, *options]
        if transport == "stdio":
            return command
        start_process([*command, "--port", port := free_port()], port=port)
        return f"http://127.0.0.1:{port}/mcp"

    return start


async def approve(client, tool):
    """Calls the tool as a scripted client of either era, and accepts its one question."""
    reply = await client.open("tools/call", {"name": tool, "arguments": {}})
    message = await reply.next()
    if "method" in message:
        await client.answer(message, accept(**YES))
        return (await reply.end()).text
    [key] = reply.result["inputRequests"]
    state = {name: value for name, value in reply.result.items() if name == "requestState"}
    return (await client.request("tools/call", reply.params | state | {"inputResponses": {key: accept(**YES)}})).text


def said(reply):
    assert "error" in reply.messages[-1] or reply.result["isError"]
    return json.dumps(reply.messages[-1])


@pytest.mark.parametrize("sdk", ["mcp", "fastmcp"])
async def test_the_failure_names_its_fix_and_the_fix_works(rig, half_ported, runs, sdk):
    url = half_ported(sdk)
    await rig.serve(url)
    with structlog.testing.capture_logs() as lines:
        old_way = said(await rig.modern().call("deploy"))
        new_way = said(await (await rig.legacy()).call("refund"))
    assert "`era: legacy`" in old_way and "--upstream-era prefer-legacy" in old_way
    assert {"mcp": "no back-channel", "fastmcp": "unavailable on 2026-07-28"}[sdk] in old_way
    assert "`era: modern`" in new_way and "--upstream-era prefer-modern" in new_way
    warned = [(line["name"], line["fix"]) for line in lines if line["event"] == "wrong_era"]
    assert [name for name, _ in warned] == ["deploy", "refund"]
    assert warned[0][1] in old_way and warned[1][1] in new_way
    assert runs.read_text().split() == ["deploy", "refund"]

    await rig.serve(url, {"upstream.era": "prefer-legacy"})
    assert await approve(rig.modern(), "deploy") == "deployed"
    await rig.serve(url, {"upstream.era": "prefer-modern"})
    assert await approve(await rig.legacy(), "refund") == "refunded"

    for era in ("auto", "legacy", "modern", "prefer-legacy", "prefer-modern"):
        runs.write_text("")
        await rig.serve(url, {"upstream.era": era, "rules": EXAMPLES / "era.yaml"})
        for client in (rig.modern(), await rig.legacy()):
            done = [await approve(client, tool) for tool in ("deploy", "refund", "deploy")]
            assert done == ["deployed", "refunded", "deployed"], era
        assert runs.read_text().split() == ["deploy", "refund", "deploy"] * 2


def test_official_clients_of_both_eras_use_both_tools_of_a_child(start_gateway, half_ported, runs):
    gateway = start_gateway("--rules", EXAMPLES / "era.yaml", "--", *half_ported("mcp", "stdio"))
    for client in ("py2", "py1"):
        assert run_client(client, gateway.url, call("deploy"), call("refund"), answers=YES).texts == [
            "deployed",
            "refunded",
        ]
    assert runs.read_text().split() == ["deploy", "refund"] * 2


async def test_a_server_without_sessions_is_told_that_no_era_will_help(rig, half_ported):
    await rig.serve(half_ported("mcp", "http", "--stateless"), {"upstream.era": "prefer-legacy"})
    failure = said(await rig.modern().call("deploy"))
    assert "stateless_http" in failure and "era: " not in failure


@pytest.mark.parametrize(("preferred", "revision"), [("prefer-legacy", MODERN), ("prefer-modern", "2025-11-25")])
@pytest.mark.parametrize("by_rule", [False, True])
async def test_a_preferred_era_falls_back_to_the_other(rig, tmp_path, preferred, revision, by_rule):
    server = await rig.server(revision)

    @server.tool
    async def work(turn):
        return text("done")

    rules = rule_file(tmp_path, {"match": {"tool": "work"}, "era": preferred})
    await rig.serve(server, {"rules": rules} if by_rule else {"upstream.era": preferred})
    for client in (rig.modern(), await rig.legacy()):
        assert (await client.call("work")).text == "done"
    assert server.runs["work"] == 2


@pytest.mark.parametrize(("era", "revision"), [("legacy", MODERN), ("modern", "2025-11-25")])
async def test_a_rule_for_an_era_that_the_server_lacks_fails_only_its_own_tool(rig, tmp_path, era, revision):
    server = await rig.server(revision)

    @server.tool
    async def work(turn):
        return text("done")

    server.tools["ruled"] = work
    await rig.serve(server, {"rules": rule_file(tmp_path, {"match": {"tool": "ruled"}, "era": era})})
    for client in (rig.modern(), await rig.legacy()):
        assert f"`era: {era}`" in (await client.call("ruled")).error["message"]
        assert (await client.call("work")).text == "done"
    assert server.runs == {"work": 2}


async def test_other_failures_and_successes_cross_unchanged(rig):
    server = await rig.server(MODERN)
    quoted = text("this transport context has no back-channel for server-initiated requests")
    results = {"quotes": quoted, "fails": text("no", isError=True), "odd": {"content": [7], "isError": True}}

    @server.tool
    async def work(turn):
        if turn.arguments["case"] == "error":
            raise RpcError(-32603, "Handler returned an invalid result")
        return results[turn.arguments["case"]]

    await rig.serve(server)
    for case, result in results.items():
        assert (await rig.modern().call("work", {"case": case})).result["content"] == result["content"]
    assert (await rig.modern().call("work", {"case": "error"})).error["message"] == "Handler returned an invalid result"


@pytest.mark.parametrize(
    ("revision", "words", "fix"),
    [
        (MODERN, '"roots/list" cannot be sent while serving a request on protocol version 2026-07-28', "era: legacy"),
        (MODERN, "Elicitation is not supported in stateless mode.", "era: legacy"),
        ("2025-11-25", "Roots are not supported in stateless mode.", "without sessions"),
        ("2025-11-25", "rejected by transport: stateless servers cannot make requests", "without sessions"),
        ("2025-11-25", "InputRequiredResult requires negotiated protocol version 2026-07-28 or newer", "era: modern"),
        ("2025-11-25", "but the server is stateless and the client does not support MRTR.", "era: modern"),
    ],
)
async def test_the_words_of_the_go_csharp_and_rust_sdks_are_known(rig, revision, words, fix):
    server = await rig.server(revision)

    @server.tool
    async def work(turn):
        return text(words, isError=True)

    await rig.serve(server)
    said, advice = (await rig.modern().call("work")).result["content"]
    assert said["text"] == words and fix in advice["text"]
