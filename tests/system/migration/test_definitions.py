"""Each change of a tool, prompt or resource is graded as breaking or safe."""

import itertools

import jsonschema
import pytest

from gateway.migration.replay.definitions import definition_changes
from tests.support.scripted_server import MODERN, text
from tests.system.migration.helpers import cli, line, replay, returning, write

STRING = {"type": "string"}
SCHEMAS = [
    {},
    STRING,
    {"type": "integer"},
    {"type": "number"},
    {"type": "number", "minimum": 1},
    {"type": "number", "minimum": 5},
    {"type": "number", "maximum": 5},
    {"type": ["string", "null"]},
    {"anyOf": [STRING, {"type": "null"}]},
    {"anyOf": [STRING | {"maxLength": 1}, {"type": "integer", "minimum": 5}]},
    {"anyOf": [STRING | {"maxLength": 1}, {"type": "integer"}, {"type": "null"}]},
    {"oneOf": [{"type": "integer"}]},
    {"oneOf": [{"type": "integer"}, {"type": "number"}]},
    STRING | {"enum": ["a"]},
    STRING | {"enum": ["a", "bb"]},
    STRING | {"pattern": "^a"},
    {"type": "array"},
    {"type": "array", "items": STRING},
    {"type": "array", "items": {"$ref": "#/$defs/short"}},
    {"type": "object", "properties": {"k": STRING}},
    {"type": "object", "properties": {"k": STRING}, "required": ["k"]},
    {"type": "object", "properties": {"k": {"$ref": "#/$defs/short"}}},
]
VALUES = [None, True, 0, 3, 7, 2.5, "a", "bb", [], ["a"], ["bb"], [1], {}, {"k": "a"}, {"k": "bb"}, {"k": 1}]


def holding(schema, **more):
    return {"type": "object", "properties": {"x": schema}, "$defs": {"short": STRING | {"maxLength": 1}}, **more}


def grades(old, new, method="tools/list"):
    items = [[{"name": "t", "uri": "x://t", **members}] for members in (old, new)]
    return [graded.is_breaking for graded in definition_changes(method, *items)]


def test_no_change_is_called_safe_that_a_validator_shows_to_break():
    valid = [
        {n for n, value in enumerate(VALUES) if jsonschema.Draft202012Validator(holding(schema)).is_valid({"x": value})}
        for schema in SCHEMAS
    ]
    safe = 0
    for (old, took), (new, takes) in itertools.permutations(zip(SCHEMAS, valid, strict=True), 2):
        for member, is_harmless in (("inputSchema", took <= takes), ("outputSchema", takes <= took)):
            if not any(grades({member: holding(old)}, {member: holding(new)})):
                assert is_harmless, (member, old, new)
                safe += 1
    assert safe > 70  # calling everything breaking would pass the rest


@pytest.mark.parametrize(
    ("old", "new", "as_input", "as_output"),
    [
        (holding(STRING), holding(STRING | {"description": "More"}), [False], [False]),
        (holding(STRING), holding(STRING, required=["x"]), [True], [False]),
        (holding(STRING), {"type": "object"}, [True], [True]),
        ({"type": "object"}, holding(STRING), [False], [False]),
        ({"type": "object"}, holding(STRING, required=["x"]), [True], [False]),
        (holding(STRING | {"default": "a"}), holding(STRING | {"default": "b"}), [True], [False]),
        (holding(STRING), holding(STRING, additionalProperties=False), [False], [False]),
        (holding({}), holding({"additionalProperties": False}), [True], [False]),
        (holding(SCHEMAS[7]), holding(SCHEMAS[8]), [], []),
        (holding(STRING | {"maxLength": 1}), holding({"$ref": "#/$defs/short"}), [], []),
        (holding({"$ref": "#"}), holding({"$ref": "#"}, **{"$schema": "draft-07"}), [], []),
        (holding({"not": STRING}), holding({"not": {}}), [True], [True]),
    ],
)
def test_schemas(old, new, as_input, as_output):
    assert grades({"inputSchema": old}, {"inputSchema": new}) == as_input
    assert grades({"outputSchema": old}, {"outputSchema": new}) == as_output


@pytest.mark.parametrize(
    ("method", "old", "new", "expected"),
    [
        ("tools/list", {"description": "a"}, {"description": "b", "title": "T"}, [False, False]),
        ("tools/list", {}, {"outputSchema": {"type": "object"}}, [False]),
        ("tools/list", {"outputSchema": {"type": "object"}}, {}, [True]),
        ("tools/list", {}, {"annotations": {"readOnlyHint": True}}, [False]),
        ("tools/list", {"annotations": {"readOnlyHint": True}}, {}, [True]),
        ("tools/list", {"_meta": {"ui": {"resourceUri": "ui://a"}}}, {}, [True]),
        ("prompts/list", {}, {"arguments": [{"name": "a"}]}, [False]),
        ("prompts/list", {"arguments": [{"name": "a"}]}, {"arguments": [{"name": "a", "required": True}]}, [True]),
        ("prompts/list", {"arguments": [{"name": "a"}]}, {}, [True]),
        ("resources/list", {"mimeType": "text/plain", "size": 1}, {"mimeType": "text/html", "size": 2}, [True, False]),
    ],
)
def test_other_members(method, old, new, expected):
    assert grades(old, new, method) == expected


async def test_a_new_tool_is_no_failure_and_a_lost_one_is(rig, path):
    server = await rig.server(MODERN)
    server.tools = {name: returning(text("ok")) for name in ("a", "new")}
    tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("a", "old")]
    for recorded, status, changes in ((tools[:1], 0, ["safe"]), (tools, 1, ["breaking", "safe"])):
        replayed = await replay(
            write(path, *[line("", {"tools": recorded}, method="tools/list", params={})] * 2), server
        )
        assert (replayed.status, [entry["grade"] for entry in replayed.json["definitions"]]) == (status, changes)
    assert replayed.differences == [("outcome_changed", "result.tools.old")] * 2
    assert replayed.reports["text"].count("The tool is gone") == 1


async def test_lists_that_were_not_recorded_come_from_the_old_server(rig, path):
    old, new = await rig.server(), await rig.server(MODERN)
    old.tools = new.tools = {"a": returning(text("ok"))}
    old.methods["prompts/list"] = returning({"prompts": [{"name": "greet"}]})
    replayed = await replay(write(path, line("a", text("ok"))), new)
    assert replayed.status == 0 and "were not compared" in replayed.reports["text"]
    done = await cli("replay", path, "-y", "--header", "X-Key: new", "--old", old.url, "--upstream", new.url)
    assert (done.returncode, old.runs) == (1, {}) and "greet: The prompt is gone" in done.stdout
    assert not any("X-Key" in request.headers for request in old.received)
