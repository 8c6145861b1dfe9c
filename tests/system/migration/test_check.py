"""`check`, against scripted servers."""

import json

import pytest
from aiohttp import web

from gateway.migration.check import findings as kinds
from gateway.migration.check.inspection import suggested_rules
from gateway.proxy.stages.policy.loading import load_rules
from tests.support.processes import free_port
from tests.support.scripted_server import MODERN, RpcError, form, text
from tests.support.tools import ROOT
from tests.system.migration.helpers import LEGACY, asked, check, cli, found, line, lines_of, returning, write

OBJECT = {"type": "object"}
OF_EVERY_LEGACY_SERVER = {
    (rule, None, "error") for rule in ("handshake-for-server", "result-type-added", "cache-hints-added")
}
PAIR = {"type": "object", "properties": {"pair": {"items": [{"type": "string"}]}}}


async def serving(rig, revision, *tools):
    server = await rig.server(revision)
    server.capabilities = {"tools": {}}
    hints = {"ttlMs": 0, "cacheScope": "private"} if revision == MODERN else {}
    listed = [{"name": "t", "inputSchema": OBJECT} | tool for tool in tools]
    server.methods["tools/list"] = returning({"tools": listed, **hints})
    return server


def with_parameter(schema):
    return {"inputSchema": OBJECT | {"properties": {"p": schema}}}


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
async def test_a_server_of_the_target_revision_has_no_findings(rig, revision):
    result = await check(await serving(rig, revision, {}), revision)
    assert (result.findings, result.exit_status) == ([], 0)
    assert (result.revisions, result.transports) == ([revision], ["streamable-http"])


@pytest.mark.parametrize(
    ("tool", "rule", "severity", "covered"),
    [
        ({"inputSchema": {}}, "input-schema-type", "error", True),
        ({"inputSchema": {"type": "array"}}, "invalid-message", "error", False),
        ({"description": 7}, "invalid-message", "error", False),
        ({"execution": {"taskSupport": "required"}}, "tool-execution", "error", True),
        ({"execution": {"taskSupport": "optional"}}, "tool-execution", "warning", True),
        ({"inputSchema": PAIR}, "invalid-schema", "error", False),
        (with_parameter({"type": "text"}), "invalid-schema", "error", False),
        (with_parameter({"$ref": "https://example.invalid/p"}), "external-schema-reference", "error", False),
        (with_parameter({"type": "number", "x-mcp-header": "P"}), "invalid-header-annotation", "error", False),
        (with_parameter({"type": "string", "x-mcp-header": "a b"}), "invalid-header-annotation", "error", False),
        (
            with_parameter({"items": {"type": "string", "x-mcp-header": "P"}}),
            "invalid-header-annotation",
            "error",
            False,
        ),
        ({"name": "t"}, None, None, None),
        ({"execution": {"taskSupport": "forbidden"}}, None, None, None),
        (with_parameter({"type": "string", "x-mcp-header": "P", "pattern": r"\p{L}"}), None, None, None),
        (with_parameter({"default": {"$ref": "https://example.invalid/data"}}), None, None, None),
    ],
)
async def test_a_tools_definition(rig, tool, rule, severity, covered):
    server = await serving(rig, LEGACY, {"name": "fine"}, tool)
    result = await check(server)
    assert found(result) == OF_EVERY_LEGACY_SERVER | ({(rule, "t", severity)} if rule else set())
    assert [item.check.covered for item in result.findings if item.subject[1]] == ([covered] if rule else [])
    assert not server.got("tools/call")


async def test_a_schema_is_judged_in_its_own_dialect(rig):
    draft_7 = PAIR | {"$schema": "http://json-schema.org/draft-07/schema#"}
    result = await check(await serving(rig, MODERN, {"inputSchema": draft_7}))
    assert (found(result), result.exit_status) == ({("schema-dialect", None, "info")}, 0)


async def test_a_modern_server_for_a_legacy_client(rig):
    server = await serving(rig, MODERN, {"outputSchema": {"type": "array"}} | with_parameter(True))
    assert found(await check(server, LEGACY)) == {
        ("handshake-for-client", None, "error"),
        ("output-schema-dropped", "t", "error"),
        ("boolean-property-schema", "t", "error"),
    }


@pytest.mark.parametrize(
    ("spoken", "target", "severity"), [(LEGACY, "2025-06-18", "error"), ("2025-06-18", LEGACY, "warning")]
)
async def test_a_revision_that_the_server_does_not_negotiate(rig, spoken, target, severity):
    assert found(await check(await serving(rig, spoken, {}), target)) == {("revision-not-spoken", None, severity)}


async def test_every_page_is_read_under_each_set_of_capabilities(rig):
    server = await serving(rig, LEGACY)
    server.capabilities = {"tools": {}, "prompts": {}}

    async def listing(turn):
        if "cursor" not in turn.params:
            return {"tools": [{"name": "twice", "inputSchema": OBJECT}], "nextCursor": "more"}
        names = ["twice", "asks"] if "elicitation" in turn.session.handshake["capabilities"] else ["twice"]
        return {"tools": [{"name": name, "inputSchema": OBJECT} for name in names], "nextCursor": "more"}

    server.methods["tools/list"] = listing
    assert found(await check(server)) - OF_EVERY_LEGACY_SERVER == {
        ("list-varies-by-client", "asks", "error"),
        ("duplicate-name", "twice", "warning"),
        ("list-fails", None, "warning"),
    }
    assert not server.sessions


async def test_the_old_transport_and_a_missing_resource_on_the_official_sdk(start_peer):
    result = await check(start_peer("legacy", "sse").url)
    assert result.transports == ["sse"]
    assert found(result) >= {("http-sse-transport", None, "error"), ("resource-not-found-modern", None, "warning")}


async def test_what_only_traffic_shows(rig, tmp_path):
    nullable = {"message": "?", "requestedSchema": OBJECT | {"properties": {"n": {"type": ["string", "null"]}}}}
    nested = {"message": "?", "requestedSchema": OBJECT | {"properties": {"n": OBJECT}}}
    sampling = {"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 5}}
    path = write(
        tmp_path / "calls.jsonl",
        line("quiet", text("ok")),
        *[line("asks", text("ok"), questions=[asked(), asked()])] * 2,
        line("samples", text("ok"), revision=MODERN, questions=[sampling]),
        line("nullable", text("ok"), questions=[asked() | {"params": nullable}]),
        line("nested", text("ok"), questions=[asked() | {"params": nested}]),
        line("signs-in", error={"code": -32042, "message": "Sign in"}),
        line("bare", {"structuredContent": {}}),
        line("odd", {"content": [{"type": "video"}]}),
        line("ported", text("ok"), questions=[asked()], server={"revision": MODERN}),
    )
    server = await serving(rig, LEGACY, {})
    result = await check(server, recording=path)
    assert {(rule, name) for rule, name, _ in found(result) - OF_EVERY_LEGACY_SERVER} == {
        ("deprecated-sampling", "samples"),
        *(("question-as-input-required", name) for name in ("asks", "samples", "nullable", "nested")),
        ("nullable-form-field", "nullable"),
        ("invalid-message", "nested"),
        ("url-elicitation-required", "signs-in"),
        ("content-required", "bare"),
        ("invalid-message", "odd"),
    }
    assert [item.calls for item in result.findings if item.subject[1] == "asks"] == [2]
    assert result.clients == {("tester", LEGACY): 9, ("tester", MODERN): 1}
    old = await check(server, "2025-03-26", recording=path)
    assert [item.check.covered for item in old.findings if item.subject[1] == "asks"] == [False]


async def test_error_32042_is_found_behind_the_questions_that_a_modern_client_got(rig, tmp_path):
    server, path = await serving(rig, LEGACY, {}), tmp_path / "calls.jsonl"
    visit = {"mode": "url", "message": "Sign in", "url": "https://example.com/login", "elicitationId": "1"}

    @server.tool
    async def t(turn):
        raise RpcError(-32042, "Sign in", {"elicitations": [visit]})

    await rig.serve(server, {"record.file": str(path)})
    client = rig.modern()
    reply = await client.call("t")
    await client.retry(reply, {key: {"action": "decline"} for key in reply.result["inputRequests"]})
    await lines_of(path, 1)
    assert found(await check(server, recording=path)) - OF_EVERY_LEGACY_SERVER == {
        ("url-elicitation-required", "t", "error")
    }


@pytest.mark.parametrize("name", ["bad", 'a"b: #c\nd', "*", "", "é😀"])
async def test_suggested_rules_load_and_hide_nothing_else(rig, tmp_path, name):
    server = await serving(rig, LEGACY, {"name": "fine"}, {"name": name, "description": 7})
    recording = write(tmp_path / "calls.jsonl", line("fine", text("ok"), questions=[asked() | {"params": form()}]))
    (rules := tmp_path / "rules.yaml").write_text(suggested_rules(await check(server, recording=recording)))
    load_rules(rules)
    await rig.serve(server, {"rules": str(rules)})
    listed = [tool["name"] for tool in (await rig.modern().request("tools/list")).result["tools"]]
    assert listed == (["fine"] if name == "bad" else ["fine", name])


async def test_the_command(rig, tmp_path):
    server, rules = await serving(rig, MODERN, {}), tmp_path / "rules.yaml"

    async def guard(request, message):
        return None if request.headers.get("Authorization") == "Bearer k" else web.Response(status=401)

    server.intercept = guard
    done = await cli("check", "--upstream", server.url)
    assert (done.returncode, "--header" in done.stderr) == (2, True)
    command = [
        "check",
        "--header",
        "Authorization: Bearer k",
        "--format",
        "json",
        "--upstream",
        server.url + "?key=hidden",
    ]
    done = await cli(*command, "--suggest-rules", rules)
    assert (done.returncode, json.loads(done.stdout)["findings"], "hidden" in done.stdout) == (0, [], False)
    assert (await cli("validate", "--rules", rules)).returncode == 0
    assert "not overwritten" in (await cli(*command, "--suggest-rules", rules)).stderr
    done = await cli(*command, "--target", LEGACY)
    [finding] = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["rule"], finding["covered"]) == (1, "handshake-for-client", True)
    assert finding["advice"] and finding["spec"].startswith("https://modelcontextprotocol.io/specification/")


@pytest.mark.parametrize("target", [["--upstream", "URL"], ["--", "/no/such/server"], ["--", "false"]])
async def test_a_server_that_is_not_there_exits_2_and_leaves_no_older_report(tmp_path, target):
    (report := tmp_path / "report.txt").write_text("earlier")
    done = await cli(
        "check", "-o", report, *(f"http://127.0.0.1:{free_port()}/mcp" if a == "URL" else a for a in target)
    )
    assert (done.returncode, report.exists()) == (2, False)
    assert done.stderr.startswith("Error: ")
    assert ("--log-level info" in done.stderr) == ("false" in target)


def test_the_docs_list_each_kind_of_finding():
    page = (ROOT / "docs" / "migration-commands.md").read_text()
    checks = [
        kind for kind in (*vars(kinds).values(), *kinds.DEPRECATED_QUESTIONS.values()) if type(kind) is kinds.Check
    ]
    assert len(checks) > 15
    assert [kind.id for kind in checks if f"`{kind.id}`" not in page] == []
