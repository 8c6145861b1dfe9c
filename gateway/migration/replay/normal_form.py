"""Removes from messages the differences that come only from their server's era or SDK."""

import re
from typing import Any

from gateway.core.exchange.outcome import Outcome
from gateway.core.wire import codec, jsonrpc, mcp
from gateway.core.wire.codec import Json, without_none
from gateway.migration.recording.conversation import RecordedQuestion, without_envelope
from gateway_rules import LATEST, LATEST_LEGACY, Translation
from gateway_rules.edit import edit_items, edit_object, without
from gateway_rules.shapes import choices, edit_fields

_SDK_META = ("_fastmcp", "fastmcp")
_SDK_REFUSAL = re.compile(r"\d+ validation errors? for |Input validation error|Invalid arguments for ")
_SDK_PREFIX = re.compile(
    r"^(?:(?:MCP error -?\d+|Error (?:executing tool|calling tool|rendering prompt|reading resource"
    r"|creating resource from template)(?: \S+?)??)(?:: |$)|Error: )+"
)

_upward = Translation(LATEST, LATEST_LEGACY, dumps=codec.dumps_text, fired=lambda rule: None)


def normal_outcome(method: str, params: Json, outcome: Outcome) -> tuple[str, Json]:
    """`result` or `error`, and its body."""
    body = _plain(outcome.body)
    if outcome.is_error:
        return "error", _normal_error(method, params, body)
    result = _without_sdk_meta(without_none(without_envelope(_upward.result(method, params, body))))
    for member in ("contents", *(mcp.LISTS.get(method, ())[:1])):
        result = edit_items(result, member, lambda item: _without_blanks(_without_sdk_meta(item)))
    result = _without_blanks(result)
    if result.get("isError") is True:
        result = edit_items(result, "content", lambda block: _without_sdk_prefix(block, "text"))
    if "nextCursor" in result:
        result["nextCursor"] = "(more pages)"
    if method == mcp.LIST_TOOLS:
        result = edit_items(result, "tools", _normal_tool)
    if method in mcp.LISTS:
        member, identity, *_ = mcp.LISTS[method]
        if member in result:
            result[member] = _by_identity(result[member], identity)
    return "result", result


def normal_question(params: Json, method: str) -> Json:
    bare = without_none(without_envelope(_upward.question(method, _plain(params))[0]))
    if bare.get("mode") == "form":
        del bare["mode"]
    return edit_object(edit_fields(bare, _normal_field), "requestedSchema", _normal_form)


def refuses_arguments(outcome: Outcome) -> bool:
    """Whether an SDK found that the arguments break the schema. Each says so in words of its own."""
    return outcome.failed and _SDK_REFUSAL.search(outcome.failure_text[:300]) is not None


def hides_its_error(outcome: Outcome) -> bool:
    """The Python SDK 2.x says only that a tool failed, unless the tool raised a `ToolError`."""
    return outcome.failed and _SDK_PREFIX.fullmatch(outcome.failure_text) is not None


def url_questions(outcome: Outcome) -> list[RecordedQuestion]:
    """A legacy server asks these with an error, where a modern one would ask them as questions."""
    entries = (
        jsonrpc.object_at(outcome.body, "data").get("elicitations")
        if outcome.code == jsonrpc.URL_ELICITATION_REQUIRED
        else None
    )
    return (
        [RecordedQuestion(mcp.ELICIT, entry) for entry in entries if isinstance(entry, dict)]
        if type(entries) is list
        else []
    )


def _plain(value: Json) -> Json:
    """With every lazy member parsed."""
    plain: Json = codec.loads(codec.dumps(value))
    return plain


def _normal_error(method: str, params: Json, error: Json) -> Json:
    code = error["code"]
    if code in (jsonrpc.METHOD_NOT_FOUND, jsonrpc.MISSING_CAPABILITY):
        return {"code": code}  # an SDK or the gateway words these
    error = _upward.error(method, params, error)
    names_uri = "uri" in jsonrpc.object_at(error, "data")
    if method == mcp.READ_RESOURCE and error["code"] == jsonrpc.INVALID_PARAMS and names_uri:
        return {"code": error["code"], "message": "(the resource was not found)"}
    # The Python 1.x SDK gives code 0 to an exception in a handler.
    error = _without_sdk_prefix(error, "message")
    return without_none(error | {"code": error["code"] or jsonrpc.INTERNAL_ERROR})


def _by_identity(items: Any, identity: str) -> Any:
    if not isinstance(items, list) or not all(type(item) is dict and type(item.get(identity)) is str for item in items):
        return items
    named = {item[identity]: item for item in items}
    return named if len(named) == len(items) else items


def _without_sdk_prefix(holder: Json, member: str) -> Json:
    text = holder.get(member)
    return holder | {member: _SDK_PREFIX.sub("", text)} if isinstance(text, str) else holder


def _normal_form(schema: Json) -> Json:
    """SDKs add these from a model's docstring or their schema library. The specification's form has none of them."""
    return _untitled(without(schema, "description", "$schema", "additionalProperties"))


def _without_blanks(holder: Json) -> Json:
    """One SDK sends these, and another leaves them out."""
    return without(
        holder, *(name for name, blank in (("isError", False), ("description", "")) if holder.get(name) == blank)
    )


def _without_sdk_meta(holder: Json) -> Json:
    if not isinstance(meta := holder.get("_meta"), dict):
        return holder
    return without_none(holder | {"_meta": without(meta, *_SDK_META) or None})


def _normal_field(field: Json) -> Json:
    """Revisions spell a choice with titles in two ways."""
    if "oneOf" not in field or (titles := choices(without(field, "enum"))) is None:
        return field
    return without(field, "oneOf") | {"type": "string", "enum": list(titles), "enumNames": list(titles.values())}


def _normal_tool(tool: Json) -> Json:
    return edit_object(edit_object(tool, "inputSchema", _untitled), "outputSchema", _untitled)


def _untitled(schema: Json, name: str | None = None) -> Json:
    """The Python 1.x SDK makes titles of property and class names, and 2.x does not. Any other title stays."""
    schema, title = without(schema, "x-fastmcp-wrap-result"), schema.get("title")
    if isinstance(title, str) and (title.isidentifier() if name is None else _letters(title) == _letters(name)):
        schema = without(schema, "title")
    for keyword in ("properties", "$defs"):
        if isinstance(parts := schema.get(keyword), dict):
            inner = {key: _untitled(part, key) if isinstance(part, dict) else part for key, part in parts.items()}
            schema = schema | {keyword: inner}
    return schema


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text)).lower()
