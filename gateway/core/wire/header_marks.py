"""The rules for `x-mcp-header` in a tool's schema. A client over HTTP must leave out a tool that breaks them."""

from collections.abc import Iterator
from typing import Any

from gateway.core.wire.codec import Json
from gateway.core.wire.headers import is_token

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")
_DATA_KEYWORDS = ("const", "default", "enum", "examples")
_HEADER_TYPES = ("string", "integer", "boolean")


def illegal_marks(schema: Any) -> Iterator[tuple[object, str]]:
    """Each such mark's value, and what is wrong with it."""
    taken = set()
    for part, is_reachable in subschemas(schema):
        if "x-mcp-header" not in part:
            continue
        name, types = part["x-mcp-header"], part.get("type")
        types = [kind for kind in types if kind != "null"] if isinstance(types, list) else [types]
        if not isinstance(name, str) or not is_token(name):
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
        yield name, cause


def subschemas(root: Any) -> Iterator[tuple[Json, bool]]:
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
