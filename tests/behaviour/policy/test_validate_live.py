"""`validate --live` says who can do what, and it and the running gateway report a guard that matches nothing."""

import asyncio
import json
import sys

import pytest
from aiohttp import web
from structlog.testing import capture_logs

from tests.behaviour.policy.helpers import LEGACY, MODERN, every_server, rule_file, shop, tool_pages
from tests.support.gateways import gateway_command
from tests.support.processes import free_port

KEYS = {"ci": {"env": "NOT_AT_HAND"}, "admin": {"env": "NOT_AT_HAND", "scopes": ["write"]}}
RULES = [
    "{id: never, match: {tool: drop_*}, hide: true}",
    "{match: {tool: deploy}, confirm: true, scopes: write}",
    "{match: {tool: srch}, rename: find}",
]


def config_file(folder, *rules, **settings):
    settings |= {"rules": str(rule_file(folder, *rules))} if rules else {}
    (config := folder / "gateway.yaml").write_text(json.dumps(settings, default=lambda server: server.url))
    return config


async def validate(config, *flags):
    command = gateway_command("validate", "--live", "--config", str(config), *flags)
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    return process.returncode, json.loads(output) if "json" in flags else output.decode().splitlines()


@pytest.mark.slow
@every_server
async def test_it_prints_who_can_do_what_and_calls_no_tool(rig, tmp_path, revision):
    server = await shop(rig, revision)
    config = config_file(tmp_path, *RULES, upstream=server, auth={"keys": KEYS}, hidden_tools=["delete_repo"])
    known = "era modern; state none" if revision == MODERN else "era legacy; state auto"
    assert await validate(config) == (
        0,
        [
            f"route default, upstream: lets in the keys ci, admin; {known}",
            "  get_issue      open; keys: ci, admin",
            "  delete_repo    hidden (hidden_tools)",
            "  drop_database  hidden (never)",
            "  srch           open; shown as find; keys: ci, admin",
            "  search         open; keys: ci, admin",
            "  deploy         confirmed (line 3); needs write (line 3); keys: admin",
            "  rollback       open; keys: ci, admin",
            f"{tmp_path / 'rules.yaml'}: 3 rules, no mistakes",
        ],
    )
    assert (server.runs, server.sessions) == ({}, {})


@pytest.mark.slow
async def test_each_kind_of_guard_that_matches_nothing_is_a_mistake(rig, tmp_path):
    rules = [
        "{match: {tool: [deploy, drop_databse]}, hide: true}",
        "{match: {tool: find}, confirm: true}",
        "{match: {prompt: [review, dump*]}, scopes: a}",
        "{match: {resource: ['file:///srv/unlisted/*', 'docs://guide', 'doc://*']}, hide: true}",
        "{match: {tool: search, destructiveHint: false}, decline: always}",
        "{match: {tool: only_on_b, route: a}, review: always}",
        "{match: {tool: [only_on_b, only_on_candidate]}, hide: true}",
        "{match: {tool: no_guard}, replayable: true}",
        "{match: {tool: srch}, rename: find}",
    ]
    a, b, candidate = await shop(rig), await rig.server(), await rig.server(MODERN)
    b.tools, candidate.tools = {"only_on_b": None}, {"only_on_candidate": None}
    routes = {"a": a, "b": {"upstream": b, "candidate": candidate}}
    config = config_file(tmp_path, *rules, routes=routes, hidden_tools=["rollback", "zzz"])
    status, report = await validate(config, "--format", "json")
    assert (status, report["not_checked"]) == (1, [])
    assert report["mistakes"] == [
        "line 2: 'drop_databse' matches no tool; the nearest is 'drop_database'",
        "line 3: 'find' matches no tool",
        "line 4: 'dump*' matches no prompt",
        "line 5: 'doc://*' matches no resource",
        "line 6: 'search' matches no tool; the nearest is 'srch'",
        "line 7: 'only_on_b' matches no tool",
        "hidden_tools: 'zzz' matches no tool",
    ]
    assert [(each["route"], each["server"], each["lets_in"]) for each in report["servers"]] == [
        ("a", "upstream", "anyone"),
        ("b", "upstream", "anyone"),
        ("b", "candidate", "anyone"),
    ]


@pytest.mark.slow
async def test_a_server_that_cannot_be_read_is_a_mistake_and_the_others_are_still_reported(rig, tmp_path):
    routes = {"a": await shop(rig), "b": {"upstream": {"command": "no-such-program"}}}
    routes["c"] = f"http://127.0.0.1:{free_port()}/mcp?key=hunter2"
    status, lines = await validate(config_file(tmp_path, "{match: {tool: elsewhere}, hide: true}", routes=routes))
    assert (status, lines[1]) == (1, "  get_issue      open")
    assert "Not checked: line 2: 'elsewhere' matches no tool of the servers that were read" in lines
    assert any(line.startswith("route b, upstream: Cannot start 'no-such-program'") for line in lines)
    assert any(line.startswith("route c, upstream: Cannot reach") for line in lines)
    assert "hunter2" not in str(lines)


@pytest.mark.slow
async def test_a_server_that_checks_its_clients_is_read_with_a_header(rig, tmp_path):
    async def demand_token(request, message):
        return None if "Authorization" in request.headers else web.Response(status=401)

    server = await shop(rig)
    server.intercept = demand_token
    config = config_file(tmp_path, "{match: {tool: typo, route: a}, hide: true}", routes={"a": server, "b": server})
    status, report = await validate(config, "--format", "json")
    assert (status, len(report["not_checked"]), report["servers"][0]["tools"]) == (0, 3, None)
    status, report = await validate(config, "--format", "json", "--route", "a", "--header", "Authorization: Bearer t")
    assert (status, [each["lets_in"] for each in report["servers"]]) == (1, ["those whom the server accepts"])
    assert await validate(config, "--header", "Authorization: Bearer t") == (2, [])


def events(logs, name, *fields):
    return [tuple(line[field] for field in fields) for line in logs if line["event"] == name]


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
async def test_the_running_gateway_warns_once_every_route_of_the_rule_has_listed(rig, tmp_path, revision):
    a, b = await shop(rig, revision), await rig.server()
    b.tools = {"only_on_b": None}
    rules = [
        "{match: {tool: [only_on_b, rollback, delet_repo]}, hide: true}",
        "{match: {tool: x, route: a}, confirm: on}",
    ]
    gateway = await rig.serve(config=config_file(tmp_path, *rules, routes={"a": a, "b": b}))
    warned = []
    for route in "abab":
        with capture_logs() as logs:
            await tool_pages(rig.modern(url=gateway.url_of(route)))
        warned.append(events(logs, "guard_matches_nothing", "rule", "pattern"))
    assert warned == [[("line 3", "x")], [("line 2", "delet_repo")], [], []]


async def test_the_running_gateway_warns_of_a_typo_though_another_route_is_never_used(rig, tmp_path):
    routes = {"a": await shop(rig, MODERN), "unused": await rig.server()}
    rule = "{match: {tool: [elsewhere, delet_repo]}, hide: true}"
    gateway = await rig.serve(config=config_file(tmp_path, rule, routes=routes))
    with capture_logs() as logs:
        await tool_pages(rig.modern(url=gateway.url_of("a")))
    assert events(logs, "guard_nearly_matches", "pattern", "server_name") == [("delet_repo", "delete_repo")]


async def test_the_running_gateway_warns_of_a_missing_program_though_it_starts_no_spare(rig, tmp_path):
    routes = {"no-such-program": {"upstream": {"command": "no-such-program"}}}
    routes["fine"] = {"upstream": {"command": [sys.executable]}}
    with capture_logs() as logs:
        await rig.serve(None, {"sessions.spare": False}, config=config_file(tmp_path, routes=routes))
    assert events(logs, "program_missing", "route") == [("no-such-program",)]
