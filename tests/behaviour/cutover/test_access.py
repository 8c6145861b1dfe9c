"""No reload lets in somebody whom the operator meant to keep out, and each server gets the credentials meant for it."""

import sys

import pytest
from structlog.testing import capture_logs

from gateway.app import Gateway
from tests.behaviour.cutover.helpers import Deployment, begin_deploy, call_after_move, named_server, rejections
from tests.support.scripted_server import MODERN

KEYS = {name: f"{name}-0123456789abcdef" for name in ("ann", "bob")}
ONLY_ANN = {"keys": {"ann": KEYS["ann"]}}
CONFIRM = {"match": {"destructiveHint": True}, "confirm": True}


def bearer(name):
    return {"Authorization": f"Bearer {KEYS[name]}"}


@pytest.mark.parametrize("auth", [None, {"keys": {}}], ids=["cut short", "last key revoked"])
async def test_a_reload_opens_a_route_only_if_the_file_says_so(rig, tmp_path, auth):
    deployment = await Deployment(rig, tmp_path, upstream=await named_server(rig, "old"), auth=ONLY_ANN).start()
    with capture_logs() as logs:
        deployment.edit(auth=auth)
    assert (await rig.modern().call("where")).status == 401
    assert "auth.mode: forward" in rejections(logs)[0]
    deployment.edit(auth={"mode": "forward"})
    assert (await rig.modern().call("where")).text == "old"


@pytest.mark.parametrize("content", ["", "\ufeff\r\n", "# The billing server\n"])
async def test_an_emptied_file_changes_nothing_though_flags_name_the_server(rig, tmp_path, content):
    (config := tmp_path / "gateway.yaml").write_text("hidden_tools: [where]")
    async with Gateway.open(upstream=(await named_server(rig, "old")).url, config=config) as gateway:
        config.write_text(content)
        with capture_logs() as logs:
            gateway.reload()
        assert (await rig.modern(url=gateway.url).call("where")).error
        assert "empty" in rejections(logs)[0]
        config.write_text("hidden_tools: []")
        gateway.reload()
        assert (await rig.modern(url=gateway.url).call("where")).text == "old"


@pytest.mark.parametrize("how", ["removed at once", "removed earlier", "renamed"])
async def test_a_revoked_key_cannot_approve_on_a_route_that_is_closing(rig, tmp_path, how):
    kept, removed = await named_server(rig, "kept"), await named_server(rig, "removed")
    before, after = ({}, {"c": removed}) if how == "renamed" else ({"a": kept}, {"a": kept})
    deployment = await Deployment(rig, tmp_path, routes=before | {"b": removed}, auth={"keys": KEYS}).start()
    url = rig.gateway.url_of("b")
    approve = {name: await begin_deploy(rig.modern(url=url, headers=bearer(name))) for name in KEYS}
    if how == "removed earlier":
        deployment.edit(routes=after)
    deployment.edit(routes=after, auth=ONLY_ANN)
    assert ((await approve["bob"]()).status, removed.deployed) == (401, [])
    assert (await approve["ann"]()).text == "removed"


async def test_a_revoked_key_loses_its_stream_though_a_question_is_open(rig, tmp_path):
    server = await named_server(rig, "old")
    deployment = await Deployment(rig, tmp_path, upstream=server, auth={"keys": KEYS}).start()
    client = await rig.legacy(headers=bearer("bob"))
    stream = await client.stream()
    await begin_deploy(client)
    deployment.edit(auth=ONLY_ANN)
    await server.publish("notifications/tools/list_changed")
    assert not (await stream.end()).notified("notifications/tools/list_changed")


async def test_a_new_issuers_tokens_are_never_traded_at_the_old_issuer(rig, tmp_path):
    def auth(issuer):
        return {"mode": "jwt", "jwt": {"issuer": f"{server.url}/{issuer}", "audience": "gateway"}}

    server = await named_server(rig, "old")
    (tmp_path / "secret").write_text("a-secret")
    oauth = {"grant": "token_exchange", "client_id": "gateway", "client_secret": {"file": "secret"}}
    deployment = await Deployment(rig, tmp_path, upstream={"url": server, "oauth": oauth}, auth=auth("a")).start()
    with capture_logs() as logs:
        deployment.edit(auth=auth("b"))
    assert "restart" in rejections(logs)[0]


@pytest.mark.parametrize("has_own", ["upstream", "candidate"])
async def test_only_the_server_without_credentials_of_its_own_gets_the_clients(rig, tmp_path, has_own):
    servers = {role: await named_server(rig, role, MODERN) for role in ("upstream", "candidate")}
    settings = servers | {has_own: servers[has_own].url.replace("//", "//own:pw@")}
    await Deployment(rig, tmp_path, **settings).set_rules({"match": {"tool": "look"}, "candidate": True}).start()
    seen = {}
    for role, server in servers.items():

        async def tool(turn, role=role):
            seen[role] = turn.request.headers.get("Authorization")
            return {"content": []}

        server.tools = {"look": tool, "where": tool}
    for name in ("look", "where"):
        await rig.modern(headers=bearer("ann")).call(name)
    assert seen == dict.fromkeys(servers, bearer("ann")["Authorization"]) | {has_own: "Basic b3duOnB3"}


CHILD = """
import json, os, sys
for line in sys.stdin:
    request = json.loads(line)
    about = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": {"name": "child", "version": "1"}}
    said = {"content": [{"type": "text", "text": os.environ.get("TOKEN", "none")}]}
    if "id" in request:
        result = about if request["method"] == "initialize" else said
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


@pytest.mark.parametrize("roles", [("upstream", "candidate"), ("candidate", "upstream")])
async def test_a_child_and_an_http_server_each_get_the_clients_token(rig, tmp_path, roles):
    server, child = await named_server(rig, "http", MODERN), {"command": [sys.executable, "-c", CHILD], "era": "legacy"}

    @server.tool
    async def look(turn):
        return {"content": [{"type": "text", "text": turn.request.headers.get("Authorization", "none").split()[-1]}]}

    settings = dict(zip(roles, (server, child), strict=True), auth={"header_env": {"Authorization": "TOKEN"}})
    deployment = await Deployment(rig, tmp_path, **settings).start()
    for uses_candidate in (False, True):
        deployment.set_rules({"candidate": uses_candidate})
        assert (await call_after_move(rig.modern(headers=bearer("ann")), "look")).text == KEYS["ann"]


async def test_a_new_servers_destructive_tool_is_confirmed_at_once(rig, tmp_path):
    old, new = await named_server(rig, "old"), await named_server(rig, "new")
    new.read_only = set()
    deployment = await Deployment(rig, tmp_path, upstream=old).set_rules(CONFIRM).start()
    assert (await rig.modern().call("look")).text == "old"
    deployment.edit(upstream=new)
    assert ((await rig.modern().call("look")).result["resultType"], new.runs) == ("input_required", {})


async def test_a_tool_that_only_the_candidate_calls_destructive_is_confirmed_there(rig, tmp_path):
    old, new = await named_server(rig, "old"), await named_server(rig, "new")
    new.read_only = set()
    old.read_only = {"look", "where"}
    deployment = Deployment(rig, tmp_path, upstream=old, candidate=new)
    await deployment.set_rules(CONFIRM, {"match": {"tool": "look"}, "candidate": True}).start()
    assert (await rig.modern().call("where")).text == "old"
    assert ((await rig.modern().call("look")).result["resultType"], new.runs) == ("input_required", {})
