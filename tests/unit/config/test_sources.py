"""Flags beat variables, which beat the file."""

import json
from pathlib import Path

import pytest

from gateway.config.load import load_settings
from gateway.config.values import ConfigError

URL = "http://127.0.0.1:1/mcp"
ROUTES = f"""
timeouts: {{park: 10, hold: 11}}
routes:
  web: {URL}
  files:
    prefix: /fs
    upstream: {{command: server --root '/my files'}}
    timeouts: {{park: 20}}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, flags=None, name="gateway.yaml", **variables):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        return load_settings(flags or {}, variables, path)

    return load


def test_precedence(load):
    file = f"upstream: {URL}\ntimeouts: {{park: 1, hold: 1, repeat: 1}}"
    variables = {
        "MCP_GATEWAY_PARK_TIMEOUT": "2",
        "MCP_GATEWAY_TIMEOUTS__HOLD": "2s",
        "MCP_GATEWAY_TIMEOUTS__REPEAT": "",
    }
    timeouts = load(file, {"timeouts.park": "3", "timeouts.hold": None}, **variables).routes["default"].timeouts
    assert (timeouts.park, timeouts.hold, timeouts.repeat, timeouts.connect) == (3, 2, 1, 10)


def test_routes_inherit_and_flags_beat_them_all(load):
    settings = load(ROUTES)
    assert [(r.timeouts.park, r.timeouts.hold) for r in settings.routes.values()] == [(10, 11), (20, 11)]
    assert [settings.prefix_of(name) for name in settings.routes] == ["/web", "/fs"]
    assert settings.routes["files"].upstream.command == ["server", "--root", "/my files"]
    routes = load(ROUTES, {"timeouts.park": 5, "upstream.era": "legacy", "upstream.env": {"A": "1"}}).routes.values()
    assert [(r.timeouts.park, r.upstream.era, r.upstream.env) for r in routes] == [
        (5, "legacy", {}),
        (5, "legacy", {"A": "1"}),
    ]


def test_a_target_on_the_command_line_is_the_default_route(load):
    routes = load(ROUTES, {"upstream.command": ["other"], "upstream.era": "modern"}).routes
    assert {name: route.upstream.era for name, route in routes.items()} == {
        "default": "modern",
        "web": "auto",
        "files": "auto",
    }


@pytest.mark.parametrize("file", ["upstream: {}", "routes: {{default: {{upstream: {}}}}}"])
def test_a_target_replaces_one_of_the_other_kind(load, file):
    upstream = f"{{url: '{URL}', headers: {{A: b}}, credentials: {{B: {{env: B}}}}, era: legacy}}"
    loaded = load(file.format(upstream), {"upstream.command": ["server"]}).routes["default"].upstream
    assert (loaded.command, loaded.url, loaded.credentials, loaded.era) == (["server"], None, {}, "legacy")


def test_a_credential_is_not_handed_to_every_route(load):
    with pytest.raises(ConfigError, match="would go to every server"):
        load(ROUTES, MCP_GATEWAY_UPSTREAM__HEADERS__Authorization="secret")


def test_variables(load):
    settings = load(
        "store: redis://127.0.0.1\nupstream: {command: server}",
        MCP_GATEWAY_STORE__PASSWORD="123",
        MCP_GATEWAY_UPSTREAM__ENV__API_KEY="k",
        MCP_GATEWAY_SESSIONS__MULTIPLEX="true",
        MCP_GATEWAY_LOG_LEVEL="DEBUG",
        MCP_GATEWAY_PORT="tcp://127.0.0.1:80",
    )
    route = settings.routes["default"]
    assert (settings.store.url, settings.store.password, settings.log.level) == ("redis://127.0.0.1", "123", "debug")
    assert (route.upstream.env, route.sessions.multiplex) == ({"API_KEY": "k"}, True)


@pytest.mark.parametrize(
    ("flags", "variables", "start"),
    [
        ({"timeouts.park": "soon"}, {"MCP_GATEWAY_PARK_TIMEOUT": "1"}, "command line: timeouts.park: expected a"),
        ({}, {"MCP_GATEWAY_PARK_TIMEOUT": "soon"}, "MCP_GATEWAY_PARK_TIMEOUT: timeouts.park: expected a duration"),
        ({}, {"MCP_GATEWAY_TIMEOUTS__PRAK": "1"}, "MCP_GATEWAY_TIMEOUTS__PRAK: timeouts.prak: unknown setting"),
        ({}, {"MCP_GATEWAY_TIMEOUT__PARK": "1"}, "MCP_GATEWAY_TIMEOUT__PARK: there is no section named 'timeout'"),
    ],
)
def test_a_mistake_names_its_source(load, flags, variables, start):
    with pytest.raises(ConfigError) as raised:
        load(ROUTES, flags, **variables)
    assert str(raised.value).startswith(start)


def test_paths_in_a_file_are_relative_to_it(load, tmp_path):
    file = """
    rules: rules.yaml
    record: logs/calls.jsonl
    auth: {keys: {ci: {file: /run/key}}}
    routes:
      a: {upstream: {command: [bin/server, ./data], credentials: {TOKEN: {file: ../token}}}}
      b: {upstream: {command: ./server, cwd: work}}
      c: {upstream: {command: python server.py, cwd: ~/work}}
    """
    settings = load(file)
    a, b, c = (route.upstream for route in settings.routes.values())
    assert (settings.rules, settings.record.file) == (tmp_path / "rules.yaml", tmp_path / "logs/calls.jsonl")
    assert settings.routes["a"].auth.keys["ci"].file == Path("/run/key")
    assert (a.command, a.credentials["TOKEN"].file) == ([f"{tmp_path}/bin/server", "./data"], tmp_path / "../token")
    assert (b.command, b.cwd) == ([f"{tmp_path}/work/server"], tmp_path / "work")
    assert (c.command, c.cwd) == (["python", "server.py"], Path.home() / "work")
    assert (
        load(file, {"rules": "mine.yaml"}).rules == load(file, MCP_GATEWAY_RULES="mine.yaml").rules == Path("mine.yaml")
    )


def test_a_desktop_hosts_file(load):
    servers = {
        "files": {"command": "npx", "args": ["-y", "server", 8], "env": {"MOOD": "😀", "ON": True}, "autoApprove": []},
        "old": {"type": "sse", "url": URL, "headers": {"Authorization": "Bearer ${TOKEN}", "X-Team": "${TEAM:-a}"}},
        "off": {"command": "x", "disabled": True},
    }
    routes = load(json.dumps({"mcpServers": servers, "globalShortcut": ""}, indent="\t"), TOKEN="t").routes
    files, old = (route.upstream for route in routes.values())
    assert (files.command, files.env) == (["npx", "-y", "server", "8"], {"MOOD": "😀", "ON": "true"})
    assert (old.url, old.transport, old.headers) == (URL, "sse", {"Authorization": "Bearer t", "X-Team": "a"})


def test_an_editors_file_with_comments(load, tmp_path):
    file = """// Servers for this project
    {"inputs": [], /* it's "local" */ "servers": {
      "files": {"command":"server", "args": ["${workspaceFolder}/a", "${env:B}", "c // d",],}, // "old": {}
    }}"""
    settings = load(file, name=".vscode/mcp.json", B="b")
    assert settings.routes["files"].upstream.command == ["server", f"{tmp_path}/a", "b", "c // d"]


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        ({"command": "a", "env": {"A": "${UNSET}"}}, "the variable UNSET is not set"),
        ({"command": "a", "env": {"A": "${input:key}"}}, "only the host can fill in"),
        ({"command": "a", "args": "b"}, "args must be a list"),
        ({"url": "nowhere"}, "expected a URL"),
        ({}, "no command or url"),
    ],
)
def test_a_mistake_in_a_hosts_file(load, server, cause):
    with pytest.raises(ConfigError, match=rf"gateway\.yaml:2: .*{cause}"):
        load(f'{{"mcpServers": {{\n"a": {json.dumps(server)}}}}}')
