"""A guard ends only when the watched file says so, and the console follows the file."""

import json

import pytest
from structlog.testing import capture_logs

from gateway.config.watching import POLL_SECONDS
from tests.behaviour.cutover.helpers import Deployment, named_server, rejections

TOKEN = "a-long-enough-token"
CONFIRM = {"match": {"destructiveHint": True}, "confirm": True}
JWT = {"issuer": "http://127.0.0.1:1", "audience": "gateway"}


async def console(rig, token=None, path="/console"):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with rig.http.get(rig.gateway.admin_url + path, headers=headers) as response:
        return response.status, await response.text()


@pytest.mark.parametrize("left", ["", "rules:\n"], ids=["the line is lost", "its value is lost"])
async def test_a_delete_is_still_confirmed_after_the_rules_line_is_lost(rig, tmp_path, left):
    server = await named_server(rig, "old")
    deployment = await Deployment(rig, tmp_path, upstream=server).set_rules(CONFIRM).start()
    deployment.config_file.write_text(f"listen: 127.0.0.1:0\nupstream: {server.url}\n{left}")
    with capture_logs() as logs:
        rig.gateway.reload()
    assert "`rules: []`" in rejections(logs)[0]
    assert ((await rig.modern().call("where")).result["resultType"], server.runs) == ("input_required", {})
    deployment.set_rules().edit()
    assert (await rig.modern().call("where")).text == "old"


@pytest.mark.parametrize(
    ("path", "guarded", "lost", "ended"),
    [
        ("hidden_tools", ["where"], None, []),
        ("only_tools", ["look"], None, ["*"]),
        ("only_tools", [], None, ["*"]),
        ("http.allowed_hosts", {"allowed_hosts": ["mcp.example"]}, {}, {"allowed_hosts": []}),
        ("console.token", {"token": TOKEN}, None, {"enabled": False}),
        ("console.token", {"token": TOKEN}, {"token": None}, {"token": TOKEN[::-1]}),
        ("console.enabled", {"enabled": False}, None, {"enabled": True}),
        ("auth.jwt", {"mode": "forward", "jwt": JWT}, {"mode": "forward"}, {"allow_unauthenticated": True}),
        (
            "auth.jwt.required_scopes",
            {"jwt": JWT | {"required_scopes": ["mcp"]}},
            {"jwt": JWT},
            {"jwt": JWT | {"required_scopes": []}},
        ),
        ("sessions.anonymous", {"anonymous": "isolated"}, None, {"anonymous": "auto"}),
        ("sessions.conversation_header", {"conversation_header": "X-A"}, None, {"conversation_header": "X-B"}),
    ],
)
async def test_a_guard_ends_only_when_the_file_says_so(rig, tmp_path, path, guarded, lost, ended):
    section = path.partition(".")[0]
    deployment = await Deployment(rig, tmp_path, upstream=await rig.server(), **{section: guarded}).start()
    before = rig.gateway.settings.model_dump()
    with capture_logs() as logs:
        deployment.edit(**{section: lost})
        assert rig.gateway.settings.model_dump() == before
        deployment.edit(**{section: ended})
    [problem] = rejections(logs)
    assert f"{path} is in force" in problem
    assert rig.gateway.settings.model_dump() != before


async def test_a_renamed_route_keeps_its_guards(rig, tmp_path):
    server = await named_server(rig, "old")
    deployment = Deployment(rig, tmp_path, routes={"a": {"upstream": server, "hidden_tools": ["where"]}})
    await deployment.start()
    with capture_logs() as logs:
        deployment.edit(routes={"b": server})
    assert "route b: hidden_tools" in rejections(logs)[0]
    assert list(rig.gateway.routes) == ["a"]


async def test_a_reload_logs_what_it_changed_and_no_value(rig, tmp_path):
    a, b, c = [await rig.server() for _ in range(3)]
    deployment = await Deployment(rig, tmp_path, routes={"a": a, "b": b}).start()
    with capture_logs() as logs:
        deployment.edit(routes={"a": {"upstream": a, "timeouts": {"park": 5}}, "c": c}, console={"token": TOKEN})
        deployment.edit(routes={"a": {"upstream": a, "timeouts": {"park": 5}}, "b": b, "c": c})
    changed = [line["changed"] for line in logs if line["event"] == "config_reloaded"]
    assert changed[0] == ["console.token (added)", "routes.a.timeouts.park", "routes.b (removed)", "routes.c (added)"]
    assert TOKEN not in str(logs)


async def test_the_consoles_token_applies_at_once_and_is_a_secret(rig, tmp_path):
    deployment = await Deployment(rig, tmp_path, upstream=await named_server(rig, "old")).start()
    await rig.modern().call("where")
    assert (await console(rig))[0] == 200
    deployment.edit(console={"token": TOKEN, "payloads": True})
    await rig.modern().call("look", {"note": f"visible {TOKEN}"})
    status, page = await console(rig, TOKEN)
    assert ((await console(rig))[0], status) == (401, 200)
    assert ("where" in page, "visible" in page, TOKEN in page) == (True, True, False)


async def test_the_consoles_other_settings_apply_too(rig, tmp_path):
    server = await named_server(rig, "old")
    deployment = await Deployment(rig, tmp_path, upstream=server, console={"enabled": False}).start()
    deployment.edit(console={"enabled": True, "payloads": True})
    for note in ("first-note", "second-note"):
        await rig.modern().call("look", {"note": note})
    assert "first-note" in (await console(rig))[1]
    deployment.edit(console={"payloads": True, "max_calls": 1})
    page = (await console(rig))[1]
    assert ("first-note" in page, "second-note" in page) == (False, True)
    deployment.edit(console={})
    await rig.modern().call("look", {"note": "third-note"})
    assert "-note" not in (await console(rig))[1]
    deployment.edit(console={"enabled": False})
    assert (await console(rig))[0] == 404


async def test_a_renamed_route_waits_for_the_rules_that_name_it(rig, tmp_path):
    server = await named_server(rig, "old")
    deployment = Deployment(rig, tmp_path, routes={"a": server})
    await deployment.set_rules({"match": {"route": "a", "tool": "where"}, "hide": True}).start()
    with capture_logs() as logs:
        deployment.edit(routes={"b": server})
    assert ("match.route" in rejections(logs)[0], list(rig.gateway.routes)) == (True, ["a"])
    deployment.rules_file.write_text("rules: [{match: {route: [a, b], tool: where}, hide: true}]")
    for _ in range(5):
        await rig.clock.advance(POLL_SECONDS)
    assert "Unknown tool" in (await rig.modern(url=rig.gateway.url_of("b")).call("where")).error["message"]


async def test_a_rule_file_that_is_cut_short_is_rejected_until_it_is_put_right(rig, tmp_path):
    def rejected():
        return [rig.metric("mcp_gateway_reload_rejected", file=file) for file in ("config", "rules")]

    deployment = await Deployment(rig, tmp_path, upstream=await named_server(rig, "old")).set_rules(CONFIRM).start()
    deployment.rules_file.write_text("version: 1\nrules:\n")
    deployment.edit()
    assert (rejected(), (await rig.modern().call("where")).result["resultType"]) == ([0, 1], "input_required")
    with capture_logs() as logs:
        deployment.set_rules({"decline": "always"})
    [change] = [line for line in logs if line["event"] == "rules_reloaded"]
    assert [[json.loads(rule) for rule in change[side]] for side in ("removed", "added")] == [
        [CONFIRM],
        [{"decline": "always"}],
    ]
    deployment.edit(rules=None)
    assert rejected() == [1, 0]
    deployment.set_rules()
    assert rejected() == [0, 0]
