"""Checks of a question and its answer that hold in every revision."""

from typing import Any, Final

from gateway_rules.model import Json
from gateway_rules.shapes import (
    ELICIT,
    ROOTS,
    SAMPLE,
    choices,
    form_fields,
    is_number,
    required_fields,
    samples_with_tools,
    supports_forms,
)

_TYPE_NAMES: Final = {
    "string": "a string",
    "boolean": "true or false",
    "number": "a number",
    "integer": "an integer",
    "array": "an array of strings",
}


def missing_capability(method: str, params: Json | None, capabilities: Json | None) -> Json | None:
    """The `requiredCapabilities` that a client with these capabilities lacks for this question, or None."""
    params = params if isinstance(params, dict) else {}
    capabilities = capabilities if isinstance(capabilities, dict) else {}
    if method == ELICIT:
        modes = capabilities.get("elicitation")
        if params.get("mode") == "url":
            return None if isinstance(modes, dict) and modes.get("url") is not None else {"elicitation": {"url": {}}}
        return None if isinstance(modes, dict) and supports_forms(modes) else {"elicitation": {"form": {}}}
    if method == SAMPLE:
        sampling = capabilities.get("sampling")
        if samples_with_tools(params) and not (isinstance(sampling, dict) and sampling.get("tools") is not None):
            return {"sampling": {"tools": {}}}
        return None if isinstance(sampling, dict) else {"sampling": {}}
    if method == ROOTS and not isinstance(capabilities.get("roots"), dict):
        return {"roots": {}}
    return None


def answer_problem(method: str, params: Json | None, answer: Any) -> str | None:
    """Why this answer is malformed for this question, or None. The text holds nothing from the answer, keys included.

    Give the question and the answer in the same revision. Lengths, ranges and formats are left to the server.
    """
    if not isinstance(answer, dict):
        return "the answer must be an object"
    if method == ELICIT:
        return _elicitation_problem(params if isinstance(params, dict) else {}, answer)
    if method == SAMPLE:
        return _sampling_problem(answer)
    if method == ROOTS:
        roots = answer.get("roots")
        if not isinstance(roots, list) or not all(_has_text(root, "uri") for root in roots):
            return "'roots' must be an array of objects that each have a 'uri'"
    return None


def _has_text(value: Any, key: str) -> bool:
    return isinstance(value, dict) and isinstance(value.get(key), str)


def _sampling_problem(answer: Json) -> str | None:
    if answer.get("role") not in ("user", "assistant"):
        return "'role' must be 'user' or 'assistant'"
    content = answer.get("content")
    if not all(_has_text(block, "type") for block in (content if isinstance(content, list) else [content])):
        return "'content' must be a content block or an array of them"
    return None if _has_text(answer, "model") else "'model' must be a string"


def _elicitation_problem(params: Json, answer: Json) -> str | None:
    action, content = answer.get("action"), answer.get("content")
    if action not in ("accept", "decline", "cancel"):
        return "'action' must be 'accept', 'decline' or 'cancel'"
    if content is None:
        content = {}
    if not isinstance(content, dict):
        return "'content' must be an object"
    if not all(value is None or _kind(value) for value in content.values()):
        return "each value in 'content' must be a string, a number, a boolean or an array of strings"
    if action != "accept" or params.get("mode") == "url":
        return None
    fields = {name: schema for name, schema in form_fields(params).items() if isinstance(schema, dict)}
    for name in required_fields(params):
        schema = fields.get(name, {})
        given = content.get(name) is not None or (name in content and _allows_null(schema))
        if not given and ("default" not in schema or name in content):
            return f"the required field {name!r} is missing"
    for name, schema in fields.items():
        if content.get(name) is not None and (expected := _unmet(schema, content[name])):
            return f"the field {name!r} must be {expected}"
    return None


def _kind(value: Any) -> str | None:
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, str):
        return "string"
    if is_number(value):
        return "integer" if isinstance(value, int) or value.is_integer() else "number"
    return "array" if isinstance(value, list) and all(isinstance(item, str) for item in value) else None


def _branches(schema: Json) -> list[Json]:
    """The alternatives of a field that is a union of types, as nullable ones are."""
    types, branches = schema.get("type"), schema.get("anyOf")
    if isinstance(types, list):
        return [{**schema, "type": name} for name in types if isinstance(name, str)]
    if types is None and isinstance(branches, list) and all(_has_text(branch, "type") for branch in branches):
        return branches
    return []


def _allows_null(schema: Json) -> bool:
    return any(branch["type"] == "null" for branch in _branches(schema))


def _unmet(schema: Json, value: Any) -> str | None:
    """What the value should have been, if it does not fit the field."""
    if branches := [branch for branch in _branches(schema) if branch["type"] != "null"]:
        unmet = [_unmet(branch, value) for branch in branches]
        return None if None in unmet else " or ".join(dict.fromkeys(filter(None, unmet)))
    declared, kind = schema.get("type"), _kind(value)
    known = isinstance(declared, str) and declared in _TYPE_NAMES
    if known and kind != declared and (kind, declared) != ("integer", "number"):
        return _TYPE_NAMES[schema["type"]]
    if kind == "array":
        options = _options(schema.get("items"))
        if options is None or {option for option in options if isinstance(option, str)}.issuperset(value):
            return None
        return "made of its listed options"
    options = _options(schema)
    return None if options is None or value in options else "one of its listed options"


def _options(schema: Any) -> list[Any] | None:
    if isinstance(schema, dict) and isinstance(values := schema.get("enum"), list):
        return values
    titles = choices(schema)
    return None if titles is None else list(titles)
