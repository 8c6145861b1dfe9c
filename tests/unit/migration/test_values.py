"""The values that `compare` and the probes make from a schema."""

import random

import pytest
from jsonschema import Draft202012Validator

from gateway.migration.values import Values, edge_values, wrong_value

MEMBERS = [
    {"type": "string"},
    {"type": "string", "minLength": 12, "maxLength": 20},
    {"type": "string", "maxLength": 3},
    {"type": "string", "pattern": "^[A-Z]{3}$"},
    {"type": "string", "format": "uuid"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "email"},
    {"type": "string", "oneOf": [{"const": "a", "title": "A"}, {"const": "b", "title": "B"}]},
    {"enum": ["low", "high"], "default": "low"},
    {"type": "integer", "exclusiveMinimum": 10, "maximum": 50},
    {"type": "integer", "minimum": 5000},
    {"type": "integer", "minimum": -(2**53), "maximum": 2**53},
    {"type": "integer", "multipleOf": 5},
    {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
    {"type": "boolean"},
    {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
    {"anyOf": [{"type": "null"}, {"type": "integer", "minimum": 1}, {"type": "array", "minItems": 1}]},
    {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2},
    {"type": "array", "prefixItems": [{"type": "integer"}, {"type": "string"}]},
    {"$ref": "#/$defs/tree"},
]
TREE = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "children": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
    "required": ["name"],
}


@pytest.mark.parametrize("member", MEMBERS, ids=str)
def test_values_fit_their_schema_and_the_wrong_one_does_not(member):
    root = {"type": "object", "properties": {"it": member}, "required": ["it"], "$defs": {"tree": TREE}}
    validator = Draft202012Validator(root, format_checker=Draft202012Validator.FORMAT_CHECKER)
    for seed in range(10):
        validator.validate(Values(random.Random(seed), lambda name: None).of(root, root, is_full=seed % 2))
    for value in edge_values(member, root):
        validator.validate({"it": value})
        assert not isinstance(value, int) or abs(value) < 10**6  # a tool may do that many of something
    assert not validator.is_valid({"it": wrong_value(member, root)})


@pytest.mark.parametrize(
    "member",
    [
        True,
        7,
        {"type": 3},
        {"anyOf": []},
        {"enum": 1},
        {"$ref": "#"},
        {"type": "array", "minItems": -1},
        {"pattern": "("},
    ],
    ids=str,
)
def test_a_broken_schema_still_gives_a_value(member):
    root = {"type": "object", "properties": {"it": member}, "required": ["it"]}
    assert "it" in Values(random.Random(0), lambda name: None).of(root, root, is_full=True)
    assert wrong_value(member, root) not in list(edge_values(member, root))
