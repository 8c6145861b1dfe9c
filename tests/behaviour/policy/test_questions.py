"""Fixed roots, and declining for clients that nobody attends."""

import pytest

from tests.behaviour.policy.helpers import (
    answers_in,
    connect,
    converse,
    declared,
    every_pairing,
    every_server,
    rule_file,
    serve,
    tool_pages,
)
from tests.support.scripted_clients import META, accept, until
from tests.support.scripted_server import MODERN, form, text

ROOTS = {"roots": [{"uri": "file:///srv/docs"}, {"uri": "file:///srv/data", "name": "Data"}]}
DECLINED = {"action": "decline"}
YES = accept(answer="yes")
FORMS = {"elicitation": {"form": {}}}


@every_pairing
@pytest.mark.parametrize("capabilities", [{}, {"roots": {}}])
async def test_roots_are_supplied(rig, era, revision, capabilities):
    server = await serve(rig, "roots", revision)
    client = await connect(rig, era, capabilities)
    await tool_pages(client)
    reply, questions = await converse(client, "search", ["roots"])
    assert (answers_in(reply), questions) == ([ROOTS], [])
    assert declared(server) == [{"roots": {}}]
    assert len(server.sessions) <= 1


@every_pairing
async def test_roots_are_supplied_after_a_round(rig, era, revision):
    await serve(rig, "roots", revision)
    reply, questions = await converse(await connect(rig, era, FORMS), "deploy", ["form", "roots"], YES)
    assert (answers_in(reply), len(questions)) == ([YES, ROOTS], 1)


async def test_roots_are_supplied_outside_a_call(rig):
    server = await serve(rig, "roots")
    await rig.legacy(capabilities={})
    [session] = server.sessions.values()
    await until(lambda: session.stream)
    assert (await session.ask("roots/list"))["result"] == ROOTS


async def test_a_client_cannot_give_its_own_roots_past_the_rule(rig):
    server = await serve(rig, "roots", MODERN)
    client = rig.modern({"roots": {}})
    own = {"name": "search", "arguments": {"ask": ["roots"]}, "inputResponses": {"answer": {"roots": []}}}
    assert (await client.request("tools/call", own | {"requestState": "[]"})).status == 400
    assert not server.got("tools/call")
    assert answers_in(await client.request("tools/call", own)) == [ROOTS]


@every_pairing
async def test_what_a_client_cannot_show_is_declined(rig, era, revision):
    server = await serve(rig, "unattended", revision)
    reply, questions = await converse(await connect(rig, era, {}), "deploy", ["form", "form"])
    assert (answers_in(reply), questions) == ([DECLINED, DECLINED], [])
    assert declared(server) == [FORMS]


@every_pairing
async def test_an_attended_client_is_still_asked(rig, era, revision):
    await serve(rig, "unattended", revision)
    reply, _ = await converse(await connect(rig, era, FORMS), "deploy", ["form"], YES)
    assert answers_in(reply) == [YES]


@every_server
async def test_a_named_client_is_never_asked(rig, revision):
    await serve(rig, "unattended", revision)
    meta = {f"{META}clientInfo": {"name": "nightly-build", "version": "1"}}
    reply, questions = await converse(rig.modern(), "deploy", ["form", "url"], YES, meta=meta)
    assert (answers_in(reply), questions) == ([DECLINED, DECLINED], [])


@every_pairing
async def test_sampling_is_declined_with_an_error(rig, tmp_path, era, revision):
    await serve(rig, rule_file(tmp_path, "decline: always"), revision)
    reply, questions = await converse(await connect(rig, era), "deploy", ["sample"])
    error = reply.error if revision == MODERN else answers_in(reply)[0]
    assert "declines sampling" in error["message"]
    assert questions == []


@every_pairing
async def test_a_lent_capability_never_brings_a_client_a_form(rig, tmp_path, era, revision):
    await serve(rig, rule_file(tmp_path, "{match: {tool: deploy}, decline: always}"), revision)
    reply, questions = await converse(await connect(rig, era, {}), "rollback", ["form"])
    assert questions == []
    if era == "modern" or revision == MODERN:
        assert (reply.error["code"], reply.error["data"]["requiredCapabilities"]) == (-32021, FORMS)
    else:
        assert "did not declare" in answers_in(reply)[0]["message"]


async def test_a_later_rule_undoes_a_decline(rig, tmp_path):
    await serve(rig, rule_file(tmp_path, "decline: true", "{match: {tool: deploy}, decline: never}"))
    assert answers_in((await converse(rig.modern(), "deploy", ["form"], YES))[0]) == [YES]
    assert answers_in((await converse(rig.modern(), "rollback", ["form"], YES))[0]) == [DECLINED]


async def test_a_modern_servers_task_cannot_ask_past_a_rule(rig, tmp_path):
    server = await serve(rig, rule_file(tmp_path, "decline: always"), MODERN)
    extensions = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
    server.capabilities = server.capabilities | extensions
    now = "2026-01-01T00:00:00Z"
    task = {"taskId": "t", "createdAt": now, "lastUpdatedAt": now, "ttlMs": None, "pollIntervalMs": 1000}

    async def create(turn):
        return task | {"resultType": "task", "status": "working"}

    async def get(turn):
        if server.got("tasks/update"):
            return task | {"status": "completed", "result": text("done")}
        requests = {"answer": {"method": "elicitation/create", "params": form()}}
        return task | {"status": "input_required", "inputRequests": requests}

    async def update(turn):
        return {}

    server.tools["deploy"] = create
    server.methods |= {"tasks/get": get, "tasks/update": update}
    client = rig.modern(extensions)
    created = (await client.call("deploy")).result
    assert "inputRequests" not in (await client.request("tasks/get", {"taskId": created["taskId"]})).result
    [sent] = await until(lambda: server.got("tasks/update"))
    assert sent.message["params"]["inputResponses"] == {"answer": DECLINED}
