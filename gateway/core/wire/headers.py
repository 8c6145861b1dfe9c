"""The HTTP headers that mirror parts of a message."""

import base64
import re
from collections.abc import Mapping
from decimal import Decimal

from gateway.core.wire.codec import dumps_text

VERSION = "MCP-Protocol-Version"
SESSION = "Mcp-Session-Id"
METHOD = "Mcp-Method"
NAME = "Mcp-Name"
LAST_EVENT = "Last-Event-ID"
PARAMETER_PREFIX = "mcp-param-"

_OPEN, _CLOSE = "=?base64?", "?="
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_ACCEPTS_EVENTS = re.compile(r"(text/event-stream|text/\*|\*/\*)(?!\s*;\s*q=0(\.0*)?\s*(,|$))")
_NUMBER = re.compile(r"-?[0-9]{1,400}(\.[0-9]{1,400})?([eE][+-]?[0-9]{1,3})?")

# A header's lower-case name, and the path of the argument that it mirrors.
Mirrors = dict[str, tuple[str, ...]]


def is_token(name: str) -> bool:
    return _TOKEN.fullmatch(name) is not None


def accepts_only_json(headers: Mapping[str, str] | None) -> bool:
    """Whether a request's `Accept` rules out a stream of events."""
    accept = (headers.get("Accept", "") if headers else "").lower()
    return bool(accept) and not _ACCEPTS_EVENTS.search(accept)


def _is_encoded(value: str) -> bool:
    return value.startswith(_OPEN) and value.endswith(_CLOSE)


def encode_value(text: str) -> str:
    if text.isascii() and text.isprintable() and text == text.strip() and not _is_encoded(text):
        return text
    return _OPEN + base64.b64encode(text.encode(errors="surrogatepass")).decode() + _CLOSE


def decode_value(value: str) -> str | None:
    """None for a value that is malformed."""
    value = value.strip(" \t")
    if not value.isascii() or not value.replace("\t", " ").isprintable():
        return None
    if not _is_encoded(value):
        return value
    try:
        return base64.b64decode(value[len(_OPEN) : -len(_CLOSE)], validate=True).decode(errors="surrogatepass")
    except ValueError:
        return None


def mirrors_of(input_schema: object) -> Mirrors:
    """The `x-mcp-header` annotations that a chain of `properties` reaches."""
    mirrors: Mirrors = {}
    todo: list[tuple[object, tuple[str, ...]]] = [(input_schema, ())]
    while todo:
        schema, path = todo.pop()
        if not isinstance(schema, dict):
            continue
        name = schema.get("x-mcp-header")
        if path and isinstance(name, str) and is_token(name):
            mirrors[PARAMETER_PREFIX + name.lower()] = path
        if isinstance(properties := schema.get("properties"), dict):
            todo += [(child, (*path, key)) for key, child in properties.items()]
    return mirrors


def _argument(arguments: object, path: tuple[str, ...]) -> str | float | None:
    for key in path:
        arguments = arguments.get(key) if isinstance(arguments, Mapping) else None
    return arguments if isinstance(arguments, str | int | float) else None


def mirror(mirrors: Mirrors, arguments: object) -> dict[str, str]:
    values = {name: _argument(arguments, path) for name, path in mirrors.items()}
    return {name: encode_value(_spelling(value)) for name, value in values.items() if value is not None}


def _spelling(value: str | float) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else dumps_text(value)


def mismatch(mirrors: Mirrors, arguments: object, headers: Mapping[str, str]) -> str | None:
    """Why these `Mcp-Param-*` headers do not mirror the arguments. It quotes no value."""
    for name, path in mirrors.items():
        expected, header, argument = _argument(arguments, path), headers.get(name), ".".join(path)
        if header is None:
            if expected is not None:
                return f"the {name} header is missing; it must mirror the argument {argument!r}"
        elif (text := decode_value(header)) is None:
            return f"the {name} header has illegal characters or broken base64"
        elif expected is None or not _same(text, expected):
            return f"the {name} header does not match the argument {argument!r}"
    return None


def _same(text: str, value: str | float) -> bool:
    if text == _spelling(value):
        return True
    if isinstance(value, str | bool) or not _NUMBER.fullmatch(text) or not _NUMBER.fullmatch(dumps_text(value)):
        return False
    return Decimal(text) == Decimal(dumps_text(value))
