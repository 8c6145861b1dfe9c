"""Faults in a tool's JSON Schemas. Nothing that a schema refers to is fetched."""

from collections.abc import Iterator
from typing import Any

from jsonschema import Draft7Validator, Draft202012Validator, SchemaError, validators

from gateway.migration.check.findings import EXTERNAL_REFERENCE, INVALID_HEADER, INVALID_SCHEMA, Check
from gateway.migration.text import quoted, shorten
from gateway.wire import codec, headers
from gateway.wire.codec import Json

SCHEMA_MEMBERS = ("inputSchema", "outputSchema")

# The revision that made 2020-12 the default dialect.
_DEFAULT_DIALECT_SINCE = "2025-11-25"
_MAX_NESTING = 64
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")
_DATA_KEYWORDS = ("const", "default", "enum", "examples")
_HEADER_TYPES = ("string", "integer", "boolean")


def other_dialect(schema: Any) -> str | None:
    dialect = schema.get("$schema") if isinstance(schema, dict) else None
    return dialect if isinstance(dialect, str) and "2020-12" not in dialect else None


def schema_faults(member: str, schema: Any, target: str) -> Iterator[tuple[Check, str]]:
    if not isinstance(schema, dict) or codec.nests_deeper_than(_MAX_NESTING, schema):
        return
    if (problem := _invalidity(schema, target)) is not None:
        yield INVALID_SCHEMA, f"`{member}` is not a valid schema: {problem}"
    parts = [part for part, _ in _subschemas(schema)]
    own_ids = {part["$id"].partition("#")[0] for part in parts if isinstance(part.get("$id"), str)}
    for reference in (part["$ref"] for part in parts if isinstance(part.get("$ref"), str)):
        if reference.startswith(("http://", "https://")) and reference.partition("#")[0] not in own_ids:
            yield EXTERNAL_REFERENCE, f"`{member}` refers to {quoted(reference)}, which clients do not fetch."


def _invalidity(schema: Json, target: str) -> str | None:
    if isinstance(schema.get("$schema"), str):
        known = validators.validator_for(schema, default=None)  # type: ignore[arg-type]
        candidates: list[Any] = [known] if known else []
    else:
        candidates = [Draft202012Validator] + ([Draft7Validator] if target < _DEFAULT_DIALECT_SINCE else [])
    problem = None
    for candidate in candidates:
        try:
            # Without formats: Python's regular expressions are not the ones that JSON Schema means.
            candidate.check_schema(schema, format_checker=None)
        except SchemaError as error:
            problem = f"at {'.'.join(map(str, error.absolute_path)) or 'its root'}, {shorten(error.message, 200)}."
        else:
            return None
    return problem


def header_faults(schema: Any) -> Iterator[tuple[Check, str]]:
    taken = set()
    for part, is_reachable in _subschemas(schema):
        if "x-mcp-header" not in part:
            continue
        name, types = part["x-mcp-header"], part.get("type")
        types = [kind for kind in types if kind != "null"] if isinstance(types, list) else [types]
        if not isinstance(name, str) or not headers.is_token(name):
            cause = "is not a header name"
        elif name.lower() in taken:
            cause = "is used twice"
        elif part is schema or not is_reachable:
            cause = "is on something that `properties` alone do not reach"
        elif not all(kind in _HEADER_TYPES for kind in types):
            cause = "is on a parameter that is not a string, an integer or a boolean"
        else:
            taken.add(name.lower())
            continue
        yield INVALID_HEADER, f"`x-mcp-header` {quoted(name)} {cause}, so HTTP clients drop the tool."


def _subschemas(root: Any) -> Iterator[tuple[Json, bool]]:
    """Each with whether a chain of `properties` reaches it."""
    todo = [(root, True)]
    while todo:
        schema, is_reachable = todo.pop()
        if isinstance(schema, list):
            todo += [(item, False) for item in schema]
        elif isinstance(schema, dict):
            yield schema, is_reachable
            for keyword, value in schema.items():
                if keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
                    todo += [(item, is_reachable and keyword == "properties") for item in value.values()]
                elif keyword not in _DATA_KEYWORDS:
                    todo.append((value, False))
