"""Rule files load as people save them, or fail with the line and the cause."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from gateway.config.files import read_document
from gateway.config.schema import schema_of
from gateway.config.values import ConfigError
from gateway.proxy.stages.policy.format import SUBJECTS, OperatorRule, RuleFile
from gateway.proxy.stages.policy.loading import load_rules
from gateway.proxy.stages.policy.ruleset import IndexedRules, LoadedRule, RouteRules
from tests.behaviour.policy.helpers import EXAMPLES, rule_file
from tests.support.tools import ROOT

SCHEMA = Draft202012Validator(schema_of(RuleFile))


def rules_of(*rules):
    loaded = [LoadedRule(OperatorRule.model_validate(rule), "test") for rule in rules]
    return RouteRules(IndexedRules(loaded), "default")


def test_the_examples_cover_every_action_and_fit_the_schema():
    actions = set()
    for example in EXAMPLES.glob("*.yaml"):
        SCHEMA.validate(read_document(example).data)
        actions |= {action for rule in load_rules(example) for action in rule.source.actions}
    assert actions == set(SUBJECTS)


def test_the_rules_in_the_docs_load(tmp_path):
    (tmp_path / "deploy.html").write_text("<p>")
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "rules.md").read_text(), re.S)
    assert blocks
    for block in blocks:
        (path := tmp_path / "rules.yaml").write_text(block)
        load_rules(path)
        SCHEMA.validate(read_document(path).data)


@pytest.mark.parametrize("rule", [{"hid": True}, {"decline": "accept"}, {"promote_after": "soon"}, {"hide": None}])
def test_the_schema_refuses_mistakes(rule):
    assert not SCHEMA.is_valid({"rules": [rule]})


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("{match: {tool: a}, hid: true}", "hid: unknown key; did you mean 'hide'?"),
        ("{match: {tools: a}, hide: true}", "did you mean 'tool'?"),
        ("{tool: a, hide: true}", "belongs under `match`"),
        ("{match: {tool: a}}", "has no action"),
        ("{match: {tool: }, decline: always}", "tool has no value"),
        ("{match: {tool: []}, hide: true}", "cannot be empty"),
        ("{match: {tool: 'a, b'}, hide: true}", "write a list"),
        ("{match: {tool: *_all}, hide: true}", "put a glob in quotes"),
        ("{match: {tool: \u201ca*\u201d}, hide: true}", "typographic quotes"),
        ("{match: {tool: a, prompt: b}, hide: true}", "write a rule for each"),
        ("{match: {tool: a, client: b}, hide: true}", "a client can give any name"),
        ("{match: {tool: a}, hide: maybe}", "expected true or false"),
        (
            "{match: {tool: a}, ttlMs: 5}",
            "acts on a list or a resource or the whole route, but the rule matches a tool",
        ),
        ("{match: {tool: 'a*'}, rename: b}", "needs a * exactly when"),
        ("{match: {tool: [a, b]}, rename: c}", "one exact name"),
        ("{match: {tool: a}, rename: two words}", "letters, digits"),
        ("{match: {tool: a}, rename: taken}", "gives this name to another tool"),
        ("{id: first, decline: never}", "an earlier rule has this id"),
        ("hide: true", "the rule matches the whole route"),
        ("decline: accept", "expected 'always', 'if_unsupported' or 'never'"),
        ("promote_after: soon", "expected a duration"),
        ("timeouts: {park: 0}", "greater than 0"),
        ("ttlMs: 5m", "milliseconds"),
        ("roots: [docs]", "absolute path"),
        ("scopes: ['a\"b']", "no space, quote or backslash"),
        ("app: builtin:other", "the built-in Apps are builtin:approval"),
        ("app: missing.html", "missing.html: No such file"),
        ("just words", "expected names with values"),
    ],
)
def test_a_mistake_has_its_line_and_cause(tmp_path, rule, cause):
    path = rule_file(tmp_path, "{id: first, match: {tool: z}, rename: taken}", rule)
    with pytest.raises(ConfigError) as raised:
        load_rules(path)
    assert str(raised.value).startswith(f"{path}:3: ")
    assert cause in str(raised.value)


def test_values_as_people_type_them(tmp_path):
    rule = "{id: 7, match: {tool: [1.10, 2025-11-25]}, hide: Yes, replayable: off, promote_after: 1m30s, scopes: a b}"
    loaded, roots = load_rules(rule_file(tmp_path, rule, r"roots: [/my docs, 'C:\data']"))
    assert (loaded.label, loaded.globs) == ("7", ["1.10", "2025-11-25"])
    assert loaded.values == {"hide": True, "replayable": False, "promote_after": 90, "scopes": ["a", "b"]}
    assert roots.values["roots"] == [{"uri": "file:///my%20docs"}, {"uri": "file:///C:/data"}]


@pytest.mark.parametrize(
    ("uri", "is_hidden"),
    [
        ("file:///my%20docs/a", False),
        ("file:///my%20docs/../secret", True),
        ("file:///my%20docs/..%2Fsecret", True),
        ("file:///secret#.md", True),
        ("file:///secret?.md", True),
        ("file:///notes.md", False),
        ("users://7/profile", False),
        ("users://{id}/profile", False),
        ("users://7/keys/profile", True),
        ("db://rows?id=7", False),
        ("search://all{?query}", False),
        ("search://all?query=a", False),
    ],
)
def test_an_allowlist_of_resources(uri, is_hidden):
    shown = ["file:///my%20docs/*", "*.md", "users://{id}/profile", "db://rows?id=*", "search://all{?query}"]
    rules = rules_of({"match": {"resource": "*"}, "hide": True}, {"match": {"resource": shown}, "hide": False})
    assert rules.verdict("resource", uri).get("hide") is is_hidden


@pytest.mark.parametrize(
    "uri", ["docs://secret", "docs://secret/", "DOCS://Secret#a", "docs://secret?a", "http://[::1]/a"]
)
def test_an_exact_uri_is_hidden_in_each_spelling(uri):
    rules = rules_of({"match": {"resource": ["docs://secret", "http://[::1]/a"]}, "hide": True})
    assert rules.verdict("resource", uri).get("hide")
    assert not rules.verdict("resource", "docs://secrets").get("hide")


NAMES, PARTS = st.text("ab", min_size=1, max_size=3), st.text("ab", max_size=2)
GLOBS = st.builds("{}*{}".format, PARTS, PARTS)
RULES = st.one_of(
    [st.fixed_dictionaries({"match": st.fixed_dictionaries({"tool": s}), "rename": s}) for s in (NAMES, GLOBS)]
    + [st.fixed_dictionaries({"match": st.fixed_dictionaries({"tool": NAMES | GLOBS}), "hide": st.booleans()})]
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(RULES, max_size=4), NAMES)
def test_a_name_leads_only_to_a_tool_that_is_shown_under_it(listed, name):
    rules = rules_of(*listed)
    if (reached := rules.server_name("tool", name)) is not None:
        assert rules.shown_name("tool", reached) == name
        assert not rules.verdict("tool", reached).get("hide")


KEYS = st.sampled_from([*SUBJECTS, "match", "id", "tool", "resource", "list", "park", "uri"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_rule_loads_or_is_explained(tmp_path_factory, rule):
    path = tmp_path_factory.getbasetemp() / "any-rule.json"
    path.write_text(json.dumps({"rules": [rule]}))
    try:
        assert len(load_rules(path)) == 1
    except ConfigError as error:
        assert str(error).startswith(f"{path}:1: ")
