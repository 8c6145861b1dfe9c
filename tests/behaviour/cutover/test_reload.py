"""A changed configuration takes effect without harm to what is under way."""

import asyncio
import json
import os
import signal
import sys

import pytest
from structlog.testing import capture_logs

from gateway.app import Gateway
from gateway.config.watching import POLL_SECONDS
from tests.behaviour.cutover.helpers import (
    LEGACY,
    Deployment,
    begin_deploy,
    call_after_move,
    client_of,
    named_server,
    was_told_of_loss,
)
from tests.support.processes import process_exists
from tests.support.scripted_clients import until
from tests.support.scripted_server import MODERN, text

either_client = pytest.mark.parametrize("era", ["modern", "legacy"])
either_server = pytest.mark.parametrize("revision", [LEGACY, MODERN])
KEYS = {name: f"{name}-0123456789abcdef" for name in ("ann", "bob")}
CHANGED = "notifications/tools/list_changed"


def bearer(name):
    return {"Authorization": f"Bearer {KEYS[name]}"}


@either_client
@either_server
async def test_calls_finish_where_they_began_and_new_ones_go_to_the_new_server(rig, tmp_path, era, revision):
    old, new = await named_server(rig, "old", revision), await named_server(rig, "new", MODERN)
    may_end = asyncio.Event()

    @old.tool
    async def slow(turn):
        await may_end.wait()
        return text("old")

    deployment = await Deployment(rig, tmp_path, upstream=old).start()
    client = await client_of(rig, era)
    approve = await begin_deploy(client)
    running = asyncio.create_task(client.call("slow"))
    await until(lambda: old.runs["slow"])

    deployment.edit(upstream=new)
    assert (await call_after_move(client, "where")).text == "new"
    approve_new = await begin_deploy(client)
    may_end.set()
    assert [(await running).text, (await approve()).text, (await approve_new()).text] == ["old", "old", "new"]
    assert (len(old.deployed), len(new.deployed)) == (1, 1)

    await until(lambda: not old.sessions)
    await rig.clock.advance(601)
    assert len(rig.gateway.routes["default"].pipeline.switch.backends) == 1


@either_client
async def test_an_unchanged_server_keeps_its_state(rig, tmp_path, era):
    server, other = await named_server(rig, "old"), await named_server(rig, "other")
    deployment = await Deployment(rig, tmp_path, upstream=server).start()
    client = await client_of(rig, era)
    await client.call("count")
    deployment.edit(
        upstream={"url": server, "era": "auto"}, limits={"max_calls": 7}, timeouts={"park": 5}, routes={"b": other}
    )
    reply = await client.call("count")
    assert (reply.text, was_told_of_loss(reply), len(server.sessions)) == ("2", False, 1)
    assert (await rig.modern(url=rig.gateway.url_of("b")).call("where")).text == "other"


@either_client
@either_server
@pytest.mark.parametrize("state", ["auto", "kept"])
async def test_a_conversation_whose_server_was_replaced_is_told_once(rig, tmp_path, era, revision, state):
    old, new = await named_server(rig, "old"), await named_server(rig, "new", revision)
    deployment = await Deployment(rig, tmp_path, upstream=old, sessions={"state": state}).start()
    client = await client_of(rig, era)
    await client.call("count")
    deployment.edit(upstream=new)
    told = await client.call("where")
    if state == "kept":
        assert (told.error["data"]["reason"], new.runs) == ("state_lost", {})
    else:
        assert was_told_of_loss(told)
    assert not was_told_of_loss(await client.call("where"))
    assert rig.metric("mcp_gateway_state_lost_total", cause="replaced") == 1


@either_client
@either_server
@pytest.mark.parametrize("new_revision", [LEGACY, MODERN])
async def test_a_stream_stays_open_and_follows_the_new_server(rig, tmp_path, era, revision, new_revision):
    old, new = await named_server(rig, "old", revision), await named_server(rig, "new", new_revision)
    deployment = await Deployment(rig, tmp_path, upstream=old).start()
    client = await client_of(rig, era)
    if era == "modern":
        stream = await client.open("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
        await stream.next()
    else:
        stream = await client.stream()
    deployment.edit(upstream=new)
    assert (await stream.next())["method"] == CHANGED
    await until(lambda: not old.listens and not old.sessions)
    await new.publish(CHANGED, {"from": "new"})
    while (await stream.next()).get("params", {}).get("from") != "new":
        pass
    assert len(stream.notified("notifications/subscriptions/acknowledged")) == (era == "modern")


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ({"limits": {"max_cals": 1}}, "max_cals"),
        ({"rules": "absent.yaml"}, "absent.yaml"),
        ({"candidate": {"command": "no-such-program"}}, "no-such-program"),
        ({"auth": {"mode": "keys", "keys": {"ann": "short"}}}, "auth.keys.ann"),
        ({"candidate": {"url": "http://127.0.0.1:1/mcp", "credentials": {"X-Key": {"file": "absent"}}}}, "X-Key"),
        ({"candidate": "http://127.0.0.1:1/mcp", "shadow": {"baseline": "absent.yaml"}}, "absent.yaml"),
    ],
)
async def test_a_wrong_file_changes_nothing(rig, tmp_path, mistake, named):
    old, new = await named_server(rig, "old"), await named_server(rig, "new")
    deployment = await Deployment(rig, tmp_path, upstream=old).start()
    before = rig.gateway.settings.model_dump()
    with capture_logs() as logs:
        deployment.edit(upstream=new, timeouts={"park": 1}, routes={"b": new}, **mistake)
    assert (await rig.modern().call("where")).text == "old"
    assert (rig.gateway.settings.model_dump(), list(rig.gateway.routes)) == (before, ["default"])
    assert rig.metric("mcp_gateway_reloads_total", result="rejected") == 1
    assert named in next(line for line in logs if line["event"] == "config_rejected")["problems"][0]


async def test_settings_that_need_a_restart_are_named_and_the_rest_applies(rig, tmp_path):
    old, new = await named_server(rig, "old"), await named_server(rig, "new")
    deployment = await Deployment(rig, tmp_path, upstream=old).start()
    with capture_logs() as logs:
        deployment.edit(upstream=new, admin_listen="127.0.0.1:1", sessions={"state": "none"}, log={"format": "auto"})
    assert [line["settings"] for line in logs if line["event"] == "restart_needed"] == [
        ["sessions.state", "admin_listen"]
    ]
    assert [(await rig.modern().call("count")).text for _ in range(2)] == ["1", "2"]
    assert (old.runs, rig.gateway.settings.routes["default"].sessions.state) == ({}, "auto")


async def test_a_revoked_key_stops_working_and_loses_its_streams(rig, tmp_path):
    server = await named_server(rig, "old")
    deployment = await Deployment(rig, tmp_path, upstream=server, auth={"mode": "keys", "keys": KEYS}).start()
    sessions = {name: await rig.legacy(headers=bearer(name)) for name in KEYS}
    streams = {name: await session.stream() for name, session in sessions.items()}
    listen = await rig.modern(headers=bearer("bob")).open(
        "subscriptions/listen", {"notifications": {"toolsListChanged": True}}
    )
    old_stream = await rig.http.get(rig.gateway.url.replace("/mcp", "/sse"), headers=bearer("bob"))
    approve = await begin_deploy(rig.modern(headers=bearer("bob")))

    deployment.edit(auth={"mode": "keys", "keys": {"ann": KEYS["ann"]}})
    assert [(await sessions["bob"].call("where")).status, (await approve()).status] == [401, 401]
    await asyncio.gather(streams["bob"].end(), listen.end(), old_stream.read())
    assert ((await sessions["ann"].call("where")).text, server.deployed) == ("old", [])
    await server.publish(CHANGED)
    assert (await streams["ann"].next())["method"] == CHANGED


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"limits": {"max_calls": 1}}, "call_limit"),
        ({"limits": {"max_parked": 1}}, "parked_limit"),
        ({"limits": {"max_message_bytes": 100}}, "message_too_large"),
        ({"limits": {"requests_per_second": 0.001, "request_burst": 1}}, "rate_limit"),
        ({"sessions": {"max_total": 1, "wait": 0}}, "session_cap"),
    ],
)
async def test_a_new_limit_holds_for_one_route_and_can_be_lifted(rig, tmp_path, change, reason):
    server = await named_server(rig, "old")
    route = {"upstream": server, "sessions": {"wait": 0}}
    deployment = await Deployment(rig, tmp_path, routes={"default": route, "b": server}).start()
    approve, other = await begin_deploy(rig.modern()), rig.modern(headers={"Authorization": "Bearer other"})
    deployment.edit(routes={"default": route | change, "b": server})
    await other.request("tools/list")
    assert (await other.call("deploy")).error["data"]["reason"] == reason
    for _ in range(2):
        await begin_deploy(rig.modern(url=rig.gateway.url_of("b")))
    deployment.edit(routes={"default": route, "b": server})
    assert (await approve()).text == (await (await begin_deploy(other))()).text == "old"


@either_client
@either_server
async def test_a_removed_route_finishes_its_calls_and_can_come_back(rig, tmp_path, era, revision):
    kept, removed = await named_server(rig, "kept"), await named_server(rig, "removed", revision)
    deployment = await Deployment(rig, tmp_path, routes={"a": kept, "b": removed}).start()
    client = await client_of(rig, era, url=(url := rig.gateway.url_of("b")))
    approve = await begin_deploy(client)
    deployment.edit(routes={"a": kept})
    assert (await client.call("where")).error["data"]["reason"] == "route_removed"
    assert (await approve()).text == "removed"
    await rig.clock.advance(602)
    assert (list(rig.gateway.routes), (await client.call("where")).status) == (["a"], 404)
    await until(lambda: not removed.sessions)
    deployment.edit(routes={"a": kept, "b": removed})
    assert (await rig.modern(url=url).call("where")).text == "removed"


async def test_a_reload_can_bring_the_first_rules_and_take_them_away(rig, tmp_path):
    deployment = await Deployment(rig, tmp_path, upstream=await named_server(rig, "old")).start()
    client = await rig.legacy()
    deployment.set_rules({"match": {"tool": "where"}, "hide": True})
    assert "Unknown tool" in (await client.call("where")).error["message"]
    deployment.set_rules().edit(hidden_tools=["look"])
    assert (await client.call("where")).text == "old"
    assert "Unknown tool" in (await client.call("look")).error["message"]


@pytest.mark.parametrize("is_watched", [True, False])
async def test_a_mounted_file_that_is_swapped_by_its_link_is_noticed(rig, tmp_path, is_watched):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        Deployment(rig, tmp_path / name, upstream=await named_server(rig, name), watch_config=is_watched)
    (mount := tmp_path / "mount").mkdir()
    deployment = Deployment(rig, mount)
    (mount / "..data").symlink_to(tmp_path / "old")
    deployment.config_file.unlink()
    deployment.config_file.symlink_to("..data/gateway.yaml")
    await deployment.start()
    await rig.clock.advance(3 * POLL_SECONDS)

    (mount / "..data_tmp").symlink_to(tmp_path / "new")
    (mount / "..data_tmp").replace(mount / "..data")
    await rig.clock.advance(POLL_SECONDS)
    assert (await rig.modern().call("where")).text == "old"  # it might still be being written
    await rig.clock.advance(5 * POLL_SECONDS)
    assert (await call_after_move(rig.modern(), "where")).text == ("new" if is_watched else "old")
    assert rig.metric("mcp_gateway_reloads_total") == is_watched


async def test_a_new_servers_credentials_stay_out_of_recordings_and_the_console(rig, tmp_path):
    old, new = await named_server(rig, "old"), await named_server(rig, "new")

    @new.tool
    async def echo(turn):
        return text(f"got {turn.request.headers['X-Token']}")

    settings = {"record": "calls.jsonl", "console": {"payloads": True}}
    deployment = await Deployment(rig, tmp_path, upstream=old, **settings).start()
    await rig.modern().call("where")
    deployment.edit(upstream={"url": new, "headers": {"X-Token": "a-new-servers-secret"}})
    assert (await call_after_move(rig.modern(), "echo")).text == "got a-new-servers-secret"
    page = await (await rig.http.get(f"{rig.gateway.admin_url}/console")).text()
    await rig.gateway.close()
    for shown in (page, (tmp_path / "calls.jsonl").read_text()):
        assert "got " in shown
        assert "a-new-servers-secret" not in shown


async def test_a_program_reloads_its_gateway(rig, tmp_path):
    old, new = await named_server(rig, "old"), await named_server(rig, "new")
    (config := tmp_path / "gateway.yaml").write_text(f"upstream: {old.url}")
    async with Gateway.open(config=config) as gateway:
        config.write_text(f"upstream: {new.url}")
        gateway.reload()
        assert (await rig.modern(url=gateway.url).call("where")).text == "new"


CHILD = """
import json, os, sys
for line in sys.stdin:
    request = json.loads(line)
    about = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": {"name": "child", "version": "1"}}
    said = {"content": [{"type": "text", "text": f"{sys.argv[1]} {os.getpid()}"}]}
    result = {"initialize": about, "tools/call": said}.get(request["method"])
    response = {"result": result} if result else {"error": {"code": -32601, "message": "Method not found"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **response}), flush=True)
"""


async def test_sighup_replaces_a_child_and_never_stops_the_gateway(rig, tmp_path, start_gateway):
    def write(name):
        upstream = {"command": [sys.executable, "-c", CHILD, name]}
        (tmp_path / "gateway.yaml").write_text(json.dumps({"upstream": upstream, "watch_config": False}))

    async def hang_up(event):
        os.kill(gateway.pid, signal.SIGHUP)
        await until(lambda: event in gateway.logs())

    write("old")
    gateway = start_gateway("--config", tmp_path / "gateway.yaml")
    client = await rig.legacy(url=gateway.url)
    first = (await client.call("where")).text
    (tmp_path / "gateway.yaml").write_text("upstream: [")
    await hang_up("config_rejected")
    assert (await client.call("where")).text == first
    write("new")
    await hang_up("config_reloaded")
    assert (await call_after_move(client, "where")).text.startswith("new ")
    await until(lambda: not process_exists(int(first.split()[1])))


async def test_many_reloads_leave_no_session_server_or_task_behind(rig, tmp_path):
    servers = [await named_server(rig, "same", revision) for revision in (LEGACY, MODERN, LEGACY)]
    deployment = await Deployment(rig, tmp_path, upstream=servers[0]).start()
    clients = [rig.modern(), await rig.legacy()]

    async def tasks_after(rounds):
        for number in range(rounds):
            main, candidate = ({"url": servers[(number + n) % 3], "headers": {"X-N": str(number)}} for n in (0, 1))
            deployment.edit(upstream=main, candidate=candidate, routes={f"r{number}": servers[2]})
            deployment.set_rules({"shadow": "read_only"}, {"candidate": "50%"})
            for client in (*clients, rig.modern(url=rig.gateway.url_of(f"r{number}"))):
                assert (await call_after_move(client, "look")).text == "same"
        deployment.edit(upstream=servers[1], candidate=None, routes=None)
        await rig.clock.advance(602)
        await until(lambda: not any(server.sessions for server in servers))
        assert list(rig.gateway.routes) == ["default"]
        assert len(rig.gateway.routes["default"].pipeline.switch.backends) == 1

    def own_tasks():
        return [task for task in asyncio.all_tasks() if "/gateway/" in task.get_coro().cr_code.co_filename]

    await tasks_after(2)
    few = len(own_tasks())
    await tasks_after(12)
    await until(lambda: len(own_tasks()) <= few)
