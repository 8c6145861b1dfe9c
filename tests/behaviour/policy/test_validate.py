"""`mcp-era-gateway validate`."""

import json

import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator

from gateway.cli.main import main
from tests.behaviour.policy.helpers import rule_file


def validate(*args):
    return CliRunner().invoke(main, ["validate", *map(str, args)])


def test_a_configuration_with_its_rules(tmp_path):
    rules = rule_file(tmp_path, "{match: {route: git*}, decline: always}")
    (config := tmp_path / "gateway.yaml").write_text(
        "rules: rules.yaml\nroutes: {github: 'http://a:hunter2@127.0.0.1'}"
    )
    done = validate("--config", config)
    assert (done.exit_code, done.output.splitlines()) == (
        0,
        ["route github: HTTP server at /github/mcp, auth forward", f"{rules}: 1 rule, no mistakes"],
    )
    rule_file(tmp_path, "{match: {route: gitlab}, decline: always}")
    done = validate("--config", config)
    assert done.exit_code == 1
    assert f"{rules}:2: match.route: this matches no route; the routes are github" in done.output


def test_every_mistake_is_reported_at_once(tmp_path):
    rules = rule_file(tmp_path, "hide: true", "decline: always", "declin: always")
    (config := tmp_path / "gateway.yaml").write_text("upstream: http://127.0.0.1\nlisten: nowhere\n")
    done = validate("--config", config, "--rules", rules)
    places = [line.split(": ")[0] for line in done.output.splitlines()]
    assert (done.exit_code, places) == (1, [f"{config}:2", f"{rules}:2", f"{rules}:4"])


@pytest.mark.parametrize(
    ("auth", "cause"),
    [("{}", "--allow-unauthenticated"), ("{keys: {ci: short}}", "a key needs"), ("{keys: {ci: {env: ELSEWHERE}}}", "")],
)
def test_what_serve_would_refuse(tmp_path, auth, cause):
    (config := tmp_path / "gateway.yaml").write_text(f"listen: 0.0.0.0:80\nupstream: {{command: x}}\nauth: {auth}")
    done = validate("--config", config)
    assert done.exit_code == (1 if cause else 0)
    assert cause in done.output


def test_nothing_to_read(tmp_path):
    assert validate().exit_code == validate("--rules", tmp_path / "missing.yaml").exit_code == 2


@pytest.mark.parametrize(("kind", "member"), [("rules", "rules"), ("config", "upstream")])
def test_schemas(kind, member):
    schema = json.loads(validate("--schema", kind).output)
    Draft202012Validator.check_schema(schema)
    assert member in schema["properties"]
