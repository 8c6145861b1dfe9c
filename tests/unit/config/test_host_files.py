"""The files that desktop hosts and editors write."""

import json

import pytest

from gateway.config.load import load_settings
from gateway.config.values import ConfigError
from tests.support.gateways import gateway_command
from tests.support.processes import run
from tests.support.scripted_server import text

pytestmark = pytest.mark.slow

URL = "http://127.0.0.1:1/mcp"
ENTRY = {"command": "maps", "args": ["--fast"], "env": {"ZOOM": "3"}}


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def load(tmp_path, warnings):
    def load(content, name="mcp.json", **variables):
        (path := tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
        return load_settings({}, variables, path, warnings.append).routes

    return load


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mcp.json", {"maps": ENTRY}),
        ("mcp.json", {"mcpServers": {"maps": ENTRY | {"type": "stdio", "alwaysAllow": ["a"], "timeout": 60}}}),
        ("mcp.json", {"mcpServers": {"maps": {"command": "maps --fast", "env": ENTRY["env"], "disabledTools": []}}}),
        ("mcp.json", {"mcpServers": {"maps": ENTRY, "off": ENTRY | {"disabled": "true"}}}),
        ("settings.json", {"editor.tabSize": 2, "mcp": {"inputs": [], "servers": {"maps": ENTRY}}}),
        ("settings.json", {"theme": "One", "context_servers": {"maps": ENTRY | {"source": "custom"}}}),
        ("settings.json", {"context_servers": {"maps": {"command": {"path": "maps"} | ENTRY | {"command": None}}}}),
        ("settings.json", {"mcp": {"excluded": ["off"]}, "tools": {}, "mcpServers": {"maps": ENTRY, "off": ENTRY}}),
        ("settings.json", {"mcp": {"allowed": ["maps"]}, "mcpServers": {"maps": ENTRY, "off": ENTRY}}),
        (
            "opencode.json",
            {"mcp": {"maps": {"type": "local", "command": ["maps", "--fast"], "environment": {"ZOOM": 3}}}},
        ),
        ("config.yaml", "mcpServers:\n  - {name: maps, command: maps, args: [--fast], env: {ZOOM: 3}}"),
        ("config.yaml", "rules: [Be brief.]\nmcpServers:\n  - {name: maps, command: maps --fast, env: {ZOOM: 3}}"),
        ("config.yaml", "extensions:\n  maps: {type: stdio, cmd: maps, args: [--fast], envs: {ZOOM: 3}, env_keys: []}"),
        ("config.toml", 'model = "a"\n[mcp_servers.maps]\ncommand = "maps"\nargs = ["--fast"]\nenv.ZOOM = "3"'),
    ],
)
def test_each_hosts_form_gives_the_same_route(load, warnings, name, content):
    routes = load(content, name)
    assert [(key, route.upstream.command, route.upstream.env) for key, route in routes.items()] == [
        ("maps", ["maps", "--fast"], {"ZOOM": "3"})
    ]
    assert warnings == []


def test_a_registrys_name_becomes_one_segment(load):
    assert list(load({"servers": {"io.github.acme/maps": ENTRY}})) == ["io.github.acme-maps"]
    with pytest.raises(ConfigError, match="already a route named 'a-b'"):
        load({"servers": {"a/b": ENTRY, "a-b": ENTRY}})


def test_codexs_variables_and_headers(load, warnings):
    file = f"""
    [mcp_servers.maps]
    command = "maps"
    env_vars = ["REGION"]
    enabled_tools = []
    [mcp_servers.wiki]
    url = "{URL}"
    bearer_token_env_var = "WIKI_TOKEN"
    http_headers = {{ X-Team = "a" }}
    env_http_headers = {{ X-Key = "KEY", X-Other = "UNSET" }}
    disabled_tools = ["purge"]
    """
    maps, wiki = load(file, "config.toml", KEY="k").values()
    assert (maps.upstream.env, maps.only_tools, wiki.hidden_tools) == ({"REGION": None}, [], ["purge"])
    secrets = {header: (source.env, source.scheme) for header, source in wiki.upstream.credentials.items()}
    assert secrets == {"Authorization": ("WIKI_TOKEN", "Bearer"), "X-Key": ("KEY", None)}
    assert (wiki.upstream.headers, warnings) == ({"X-Team": "a"}, [])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("$HOME/maps", "/home/a/maps"),
        ("Bearer $HOME", "Bearer /home/a"),
        ("--root=$HOME:$HOME", "--root=/home/a:/home/a"),
        ("{env:HOME}", "/home/a"),
        ("pa$HOME", "pa$HOME"),
        ("$2b$10$abc", "$2b$10$abc"),
        ("$.items", "$.items"),
    ],
)
def test_a_dollar_sign(load, warnings, written, meant):
    upstream = load({"maps": {"command": "maps", "args": [written], "env": {"A": written}}}, HOME="/home/a")[
        "maps"
    ].upstream
    assert (upstream.command[1], upstream.env["A"], warnings) == (meant, meant, [])


def test_what_the_child_fills_in_is_left_to_it(load, warnings):
    script = {"command": "/bin/bash", "args": ["-lc", "cd /srv && exec maps $PWD"]}
    own = {"command": "bridge", "args": ["-c", "$PWD", "Key: $KEY"], "env": {"KEY": "inner"}}
    routes = load({"script": script, "own": own}, PWD="/here", KEY="outer")
    assert routes["script"].upstream.command[2] == "cd /srv && exec maps $PWD"
    assert (routes["own"].upstream.command[2:], warnings) == (["/here", "Key: $KEY"], [])
    braced = {"command": "bridge", "args": ["Key:${KEY}", "${PWD}"], "env": {"KEY": "inner", "PWD": "${PWD}"}}
    assert load({"a": braced}, PWD="/here")["a"].upstream.command[1:] == ["Key:${KEY}", "/here"]
    loop = {"command": "sh", "args": ["-c", "d=${PWD}; maps ${d%/} ${1}"]}
    assert load({"a": loop}, PWD="/here")["a"].upstream.command[2] == "d=/here; maps ${d%/} ${1}"


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"headersHelper": "hunter2"}, "headersHelper has no effect here: the command is not run"),
        ({"sandboxEnabled": True}, "sandboxEnabled has no effect here"),
        ({"serverUrl": URL}, "serverUrl has no effect here"),
        ({"headers": {"X-Key": "$HUNTER2"}}, "headers.X-Key has a $NAME that is not set"),
    ],
)
def test_what_is_not_honoured_is_reported_with_its_line_and_no_value(load, warnings, tmp_path, more, cause):
    load(f'{{"mcpServers": {{\n"wiki": {json.dumps({"url": URL} | more)}}}}}')
    (warning,) = warnings
    assert warning.startswith(f"{tmp_path}/mcp.json:2: {cause}")
    assert "hunter2" not in warning.lower()


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"source": "extension", "settings": {}}, "only its host can run it"),
        ("a note", "no command or url"),
        ({"url": "wss://127.0.0.1/mcp"}, "WebSocket"),
        (ENTRY | {"envFile": ".env"}, "envFile"),
        (ENTRY | {"env": {"KEY": "${input:key}"}}, "${input:key}"),
        ({"command": "sh", "args": ["-c", "maps ${input:key}"]}, "${input:key}"),
        (ENTRY | {"env": {"KEY": "${{ inputs.key }}"}}, "${{ inputs.key }}"),
    ],
)
def test_an_entry_that_only_its_host_can_run_is_left_out(load, warnings, entry, cause):
    assert list(load({"context_servers": {"own": entry, "maps": ENTRY}})) == ["maps"]
    (warning,) = warnings
    assert cause in warning and "mcp.json:3: " in warning and "'own' is left out" in warning
    with pytest.raises(ConfigError, match="'own' is left out"):
        load({"context_servers": {"own": entry}})


@pytest.mark.parametrize(
    ("switches", "hidden", "only"),
    [
        ({"tools": {"my_wiki_delete": False, "write": False, "other_*": False}}, ["delete"], None),
        ({"tools": {"*_delete": False}}, ["*_delete", "delete", "*.delete"], None),
        ({"tools": {"my_wiki_pages_delete": False}}, ["pages?delete"], None),
        ({"tools": {"my_wiki_pages_*": False}}, ["pages_*", "pages.*"], None),
        ({"tools": {"my*": False}}, [], []),
        ({"tools": {"my_wiki_*": False, "my_wiki_read": True}}, [], ["read"]),
        ({"tools": {"my_wiki_delete": False, "*": True}}, [], None),
        ({"permission": {"my_wiki_del*": "deny", "my_wiki_edit": "ask", "bash": {"*": "deny"}}}, ["del*"], None),
    ],
)
def test_opencodes_switches_and_files(load, warnings, tmp_path, switches, hidden, only):
    (tmp_path / "token.txt").write_text("made-up\n")
    entry = {"type": "remote", "url": URL, "oauth": False, "headers": {"X-Key": "{file:./token.txt}"}}
    (route,) = load({"mcp": {"my.wiki": entry}} | switches, "opencode.json").values()
    assert (route.hidden_tools, route.only_tools, warnings) == (hidden, only, [])
    assert (route.upstream.headers, route.upstream.oauth_grant) == ({"X-Key": "made-up"}, "none")


def test_continues_secrets_and_headers(load, warnings):
    file = f"""
    mcpServers:
      - uses: someone/block
      - name: wiki
        url: {URL}
        apiKey: ${{{{ secrets.TOKEN }}}}
        requestOptions: {{headers: {{X-Team: a}}, verifySsl: false}}
    """
    headers = load(file, "config.yaml", TOKEN="made-up")["wiki"].upstream.headers
    assert headers == {"X-Team": "a", "Authorization": "Bearer made-up"}
    assert "requestOptions.verifySsl has no effect" in warnings[0] and "'someone/block' is left out" in warnings[1]
    with pytest.raises(ConfigError, match="the variable TOKEN is not set"):
        load(file, "config.yaml")


def test_gooses_address_takes_the_entrys_variables(load):
    wiki = {"type": "streamable_http", "uri": URL, "headers": {"X-Key": "${KEY}"}, "envs": {"KEY": "made-up"}}
    extensions = {"own": {"type": "builtin"}, "wiki": wiki | {"env_keys": [], "available_tools": ["read"]}}
    (route,) = load({"extensions": extensions}, "config.yaml").values()
    assert (route.upstream.url, route.upstream.headers, route.only_tools) == (URL, {"X-Key": "made-up"}, ["read"])


def test_a_registrys_listing(load, warnings):
    listing = {"name": "io.acme/maps", "repository": {"url": "https://code.example/maps"}}
    headers = [{"name": "X-Key", "isRequired": True}, {"name": "X-Optional"}]
    remote = {
        "type": "sse",
        "url": "http://127.0.0.1:1/{area}",
        "variables": {"area": {"default": "eu"}},
        "headers": headers,
    }
    upstream = load(listing | {"remotes": [remote]}, X_KEY="made-up")["io.acme-maps"].upstream
    assert (upstream.url, upstream.transport, upstream.headers) == (
        "http://127.0.0.1:1/eu",
        "sse",
        {"X-Key": "made-up"},
    )
    with pytest.raises(ConfigError, match="X_KEY is not set"):
        load(listing | {"remotes": [remote]})

    package = {"registryType": "npm", "identifier": "@acme/maps", "version": "1.2.0", "transport": {"type": "stdio"}}
    package["packageArguments"] = [
        {"type": "named", "name": "--zoom", "default": "3"},
        {"type": "positional", "value": "run"},
    ]
    package["environmentVariables"] = [{"name": "KEY", "isRequired": True}, {"name": "MORE"}]
    upstream = load(listing | {"packages": [package]}, KEY="made-up")["io.acme-maps"].upstream
    assert upstream.command == ["npx", "-y", "@acme/maps@1.2.0", "--zoom", "3", "run"]
    assert (upstream.env, warnings) == ({"KEY": "made-up", "MORE": None}, [])
    with pytest.raises(ConfigError, match="remotes is not as a registry"):
        load(listing | {"remotes": ["nowhere"]})


def test_a_misspelt_setting_beside_a_hosts_servers_is_reported(load, warnings):
    load({"mcpServers": {"maps": ENTRY}, "auht": {"mode": "keys"}, "globalShortcut": ""})
    assert [warning.partition(": ")[2] for warning in warnings] == ["auht has no effect here; did you mean 'auth'?"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.toml", "[mcp_servers.a]\ncommand = maps", r"not valid TOML: .*line 2"),
        (
            "config.toml",
            '[mcp_servers.a]\nurl = "nowhere"',
            r"config\.toml:1: routes\.a\.upstream\.url: expected a URL",
        ),
        ("mcp.json", {"a": ENTRY | {"disabledTools": "purge"}}, "disabledTools must be a list"),
        ("mcp.json", {"a": ENTRY | {"disabled": "maybe"}}, "disabled must be true or false"),
        ("mcp.json", {"a": ENTRY | {"env": ["A=b"]}}, "env must map names to values"),
        ("gateway.yaml", f"upstrem: {{url: {URL}}}", "no server to serve"),
    ],
)
def test_a_mistake(load, name, content, cause):
    with pytest.raises(ConfigError, match=cause):
        load(content, name)


def test_a_warning_goes_to_standard_error(tmp_path):
    (file := tmp_path / "mcp.json").write_text(json.dumps({"a/b": {"url": URL, "headersHelper": "helper"}}))
    done = run(gateway_command("validate", "--config", file))
    assert done.stdout == "route a-b: HTTP server at /a-b/mcp, auth forward\n"
    assert "headersHelper has no effect" in done.stderr


@pytest.mark.parametrize("lists", [{"disabledTools": ["purge"]}, {"includeTools": ["read", "draft"]}])
@pytest.mark.parametrize("has_rules", [False, True])
async def test_a_disabled_tool_is_neither_listed_nor_run_whatever_the_rules_say(rig, tmp_path, lists, has_rules):
    async def answer(turn):
        return text("ran")

    server = await rig.server()
    server.tools = dict.fromkeys(["read", "draft", "purge"], answer)
    (file := tmp_path / "mcp.json").write_text(json.dumps({"a": {"url": server.url} | lists, "b": {"url": server.url}}))
    (rules := tmp_path / "rules.yaml").write_text(
        "rules: [{match: {tool: '*'}, hide: false}, {match: {tool: draft}, hide: true}]"
    )
    gateway = await rig.serve(None, {"rules": rules if has_rules else None}, config=file)
    client = rig.modern(url=gateway.url_of("a"))
    listed = [tool["name"] for tool in (await client.request("tools/list")).result["tools"]]
    assert listed == (["read"] if has_rules else ["read", "draft"])
    assert ((await client.call("purge")).error["message"], server.runs["purge"]) == ("Unknown tool: purge", 0)
    assert (await rig.modern(url=gateway.url_of("b")).call("purge")).text == "ran"
