"""Faults in a tool's JSON Schemas. Nothing that a schema refers to is fetched."""

from collections.abc import Iterator
from typing import Any

from jsonschema import Draft7Validator, Draft202012Validator, SchemaError, validators

from gateway.core.wire import codec
from gateway.core.wire.codec import Json
from gateway.core.wire.header_marks import illegal_marks, subschemas
from gateway.migration.check.findings import EXTERNAL_REFERENCE, INVALID_HEADER, INVALID_SCHEMA, Check
from gateway.migration.text import quoted, shorten

SCHEMA_MEMBERS = ("inputSchema", "outputSchema")

# The revision that made 2020-12 the default dialect.
_DEFAULT_DIALECT_SINCE = "2025-11-25"
_MAX_NESTING = 64


def other_dialect(schema: Any) -> str | None:
    dialect = schema.get("$schema") if isinstance(schema, dict) else None
    return dialect if isinstance(dialect, str) and "2020-12" not in dialect else None


def schema_faults(member: str, schema: Any, target: str) -> Iterator[tuple[Check, str]]:
    if not isinstance(schema, dict) or codec.nests_deeper_than(_MAX_NESTING, schema):
        return
    if (problem := _invalidity(schema, target)) is not None:
        yield INVALID_SCHEMA, f"`{member}` is not a valid schema: {problem}"
    parts = [part for part, _ in subschemas(schema)]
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
    for name, cause in illegal_marks(schema):
        yield INVALID_HEADER, f"`x-mcp-header` {quoted(name)} {cause}, so HTTP clients drop the tool."
