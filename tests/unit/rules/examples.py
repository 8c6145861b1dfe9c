"""An example of each rule, with the exact value that it produces."""

import hashlib

from tests.unit.rules.helpers import (
    CALL,
    ELICIT,
    JUNE,
    MARCH,
    MODERN,
    NOVEMBER,
    SAMPLE,
    V2024,
    form,
    text,
)

READ, TOOLS = "resources/read", "tools/list"
TASKS = "io.modelcontextprotocol/tasks"
UI = {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}
AUDIO = {"type": "audio", "data": "UklG", "mimeType": "audio/wav", "annotations": {"priority": 1}}
AUDIO_URI = "urn:mcp-era-gateway:audio:" + hashlib.sha256(b"UklG").hexdigest()[:32]
EMBEDDED = {
    "type": "resource",
    "resource": {"uri": AUDIO_URI, "blob": "UklG", "mimeType": "audio/wav"},
    "annotations": {"priority": 1},
}
LINK = {"type": "resource_link", "uri": "file:///a", "name": "a", "description": "A file", "size": 1, "_meta": {"k": 1}}
LINK_TEXT = {"type": "text", "text": "a: file:///a\nA file", "_meta": {"k": 1}}
URL = {"mode": "url", "message": "Sign in", "url": "https://example.com/a"}
OBJECT = {"type": "object"}
HINTS = {"ttlMs": 0, "cacheScope": "private"}
COMPLETE = {"resultType": "complete"}
MISSING = {"uri": "file:///gone"}
TOOL_USE = {"type": "tool_use", "id": "1", "name": "t", "input": {}}
TOOL_RESULT = {"type": "tool_result", "toolUseId": "1", "content": []}
TITLED = [{"const": "r", "title": "Red"}, {"const": "g", "title": "Green"}]


def said(*contents):
    return {"messages": [{"role": "user", "content": content} for content in contents]}


def failure(code, message="No", **more):
    return {"code": code, "message": message, **more}


# fmt: off
# (rules that fire, sender, receiver, kind, method, message, what the receiver gets)
EXAMPLES = [
    ("audio-as-resource", MARCH, V2024, "result", CALL, {"content": [text("a"), AUDIO]},
     {"content": [text("a"), EMBEDDED]}),
    ("audio-as-resource", MARCH, V2024, "result", "prompts/get", said(AUDIO), said(EMBEDDED)),
    ("completions-announced", V2024, MARCH, "server_capabilities", "", {"prompts": {}},
     {"prompts": {}, "completions": {}}),
    ("completions-unannounced", MARCH, V2024, "server_capabilities", "", {"completions": {}}, {}),
    ("structured-content-as-text", JUNE, MARCH, "result", CALL,
     {"content": [text("Found one")], "structuredContent": {"id": 7}},
     {"content": [text("Found one"), text('{"id": 7}')], "structuredContent": {"id": 7}}),
    ("resource-link-as-text", JUNE, MARCH, "result", CALL, {"content": [LINK]}, {"content": [LINK_TEXT]}),
    ("resource-link-as-text", JUNE, V2024, "result", "prompts/get", said(LINK), said(LINK_TEXT)),
    ("elicitation-capability", MARCH, MODERN, "client_capabilities", "", {"elicitation": {}}, {}),
    ("elicitation-capability", MARCH, V2024, "client_capabilities", "", {"elicitation": {}}, {}),
    ("elicitation-capability", JUNE, MARCH, "client_capabilities", "", {"elicitation": {}}, {}),
    ("form-mode", NOVEMBER, JUNE, "question", ELICIT, {**form(), "mode": "form"}, form()),
    ("titled-enum", NOVEMBER, JUNE, "question", ELICIT, form(c={"type": "string", "oneOf": TITLED}),
     form(c={"type": "string", "enum": ["r", "g"], "enumNames": ["Red", "Green"]})),
    ("multi-select", NOVEMBER, JUNE, "question", ELICIT,
     form(["c"], c={"type": "array", "title": "Colour", "maxItems": 1, "default": ["g"], "items": {"anyOf": TITLED}}),
     form([], **{
         "c.r": {"type": "boolean", "title": "Colour: Red", "description": "(choose at most 1)", "default": False},
         "c.g": {"type": "boolean", "title": "Colour: Green", "description": "(choose at most 1)", "default": True}})),
    ("field-default", NOVEMBER, JUNE, "question", ELICIT,
     form(n={"type": "number", "default": 0}, s={"type": "string", "description": "Name", "default": "Al"}),
     form(n={"type": "number", "default": 0, "description": "Default: 0"},
          s={"type": "string", "description": "Name (default: Al)", "default": "Al"})),
    ("sampling-message-blocks", NOVEMBER, JUNE, "question", SAMPLE, said([text("a"), AUDIO], text("b")),
     said(text("a"), AUDIO, text("b"))),
    ("sampling-result-blocks", NOVEMBER, JUNE, "answer", SAMPLE, {"content": [AUDIO]}, {"content": AUDIO}),
    ("sampling-result-blocks", MODERN, V2024, "answer", SAMPLE, {"content": [text("a"), text("b")]},
     {"content": text("a\nb")}),
    ("task-parameter", NOVEMBER, JUNE, "request", CALL, {"name": "t", "task": {}}, {"name": "t"}),
    ("task-parameter", JUNE, NOVEMBER, "request", CALL, {"name": "t", "task": {}}, {"name": "t"}),
    ("task-and-url-notifications", NOVEMBER, JUNE, "notification", "notifications/tasks/status", {}, None),
    ("task-and-url-notifications", MODERN, JUNE, "notification", "notifications/elicitation/complete", {}, None),
    ("tasks-capability", NOVEMBER, JUNE, "server_capabilities", "", {"tasks": {}, "tools": {}}, {"tools": {}}),
    ("tasks-capability", JUNE, NOVEMBER, "client_capabilities", "", {"tasks": {}}, {}),
    ("sampling-capability", JUNE, MODERN, "client_capabilities", "", {"sampling": {"tools": {}, "context": {}}},
     {"sampling": {}}),
    ("elicitation-modes", JUNE, MODERN, "client_capabilities", "", {"elicitation": {}}, {"elicitation": {"form": {}}}),
    ("elicitation-modes", JUNE, NOVEMBER, "client_capabilities", "", {"elicitation": {"form": {}, "url": {}}},
     {"elicitation": {"form": {}}}),
    ("elicitation-modes", MODERN, JUNE, "client_capabilities", "", {"elicitation": {"form": {}, "url": {}}},
     {"elicitation": {}}),
    ("elicitation-modes", MODERN, JUNE, "client_capabilities", "", {"elicitation": {"url": {}}}, {}),
    ("result-type-added", V2024, MODERN, "result", "vendor/x", {}, COMPLETE),
    ("result-type-added", NOVEMBER, MODERN, "result", "vendor/x", {"resultType": "input_required"}, COMPLETE),
    ("result-type-removed", MODERN, NOVEMBER, "result", "vendor/x", {**COMPLETE, "ttlMs": 5}, {"ttlMs": 5}),
    ("result-type-added cache-hints-added", NOVEMBER, MODERN, "result", READ, {"contents": []},
     {"contents": [], **COMPLETE, **HINTS}),
    ("cache-hints-removed", MODERN, NOVEMBER, "result", TOOLS, {"tools": [], **HINTS}, {"tools": []}),
    ("server-envelope", MODERN, NOVEMBER, "result", CALL, {"_meta": {"io.modelcontextprotocol/serverInfo": {}}}, {}),
    ("server-envelope", MODERN, V2024, "notification", "notifications/tools/list_changed",
     {"_meta": {"io.modelcontextprotocol/subscriptionId": 1, "k": 2}}, {"_meta": {"k": 2}}),
    ("result-type-added content-required", NOVEMBER, MODERN, "result", CALL, {"structuredContent": {}},
     {"structuredContent": {}, "content": [text("{}")], **COMPLETE}),
    ("structured-content-wrapped", MODERN, NOVEMBER, "result", CALL, {"content": [], "structuredContent": [1]},
     {"content": [text("[1]")], "structuredContent": {"result": [1]}}),
    ("structured-content-wrapped", MODERN, V2024, "result", CALL, {"content": [], "structuredContent": None},
     {"content": [text("null")], "structuredContent": {"result": None}}),
    ("structured-content-wrapped", MODERN, NOVEMBER, "question", SAMPLE,
     said([{**TOOL_RESULT, "structuredContent": 3}]),
     said([{**TOOL_RESULT, "content": [text("3")], "structuredContent": {"result": 3}}])),
    ("output-schema-dropped", MODERN, NOVEMBER, "result", TOOLS,
     {"tools": [{"outputSchema": {"type": "array"}}, {"outputSchema": {}}, {"outputSchema": OBJECT}]},
     {"tools": [{}, {}, {"outputSchema": OBJECT}]}),
    ("boolean-property-schema", MODERN, NOVEMBER, "result", TOOLS,
     {"tools": [{"inputSchema": {"properties": {"a": True, "b": False}, "additionalProperties": False}}]},
     {"tools": [{"inputSchema": {"properties": {"a": {}, "b": {"not": {}}}, "additionalProperties": False}}]}),
    ("input-schema-type", NOVEMBER, MODERN, "result", TOOLS, {"tools": [{"inputSchema": {}}], **COMPLETE, **HINTS},
     {"tools": [{"inputSchema": OBJECT}], **COMPLETE, **HINTS}),
    ("tool-execution", NOVEMBER, MODERN, "result", TOOLS,
     {"tools": [{"name": "t", "execution": {"taskSupport": "optional"}}], **COMPLETE, **HINTS},
     {"tools": [{"name": "t"}], **COMPLETE, **HINTS}),
    ("task-parameter-across-eras", NOVEMBER, MODERN, "request", CALL, {"task": {"ttl": 1}}, {}),
    ("task-parameter-across-eras", MODERN, NOVEMBER, "request", CALL, {"task": {}, "arguments": {"task": 1}},
     {"arguments": {"task": 1}}),
    ("elicitation-id", NOVEMBER, MODERN, "question", ELICIT, {**URL, "elicitationId": "1", "_meta": {"ui": {}}},
     {**URL, "_meta": {"ui": {}}}),
    ("legacy-notifications", NOVEMBER, MODERN, "notification", "notifications/elicitation/complete", {}, None),
    ("modern-notifications", MODERN, NOVEMBER, "notification", "notifications/subscriptions/acknowledged", {}, None),
    ("resource-not-found-modern", V2024, MODERN, "error", READ, failure(-32002), failure(-32602, data=MISSING)),
    ("resource-not-found-modern", JUNE, MODERN, "error", READ, failure(-32002, data="why"),
     failure(-32602, data={"detail": "why", **MISSING})),
    ("resource-not-found-modern", NOVEMBER, MODERN, "error", READ, failure(0, "Unknown resource: file:///gone"),
     failure(-32602, "Unknown resource: file:///gone", data=MISSING)),
    ("resource-not-found-modern", NOVEMBER, MODERN, "error", READ,
     failure(-32602, "MCP error -32602: Resource file:///gone not found"),
     failure(-32602, "MCP error -32602: Resource file:///gone not found", data=MISSING)),
    ("resource-not-found-modern", NOVEMBER, MODERN, "error", CALL, failure(-32002), failure(-32602)),
    ("resource-not-found-legacy", MODERN, V2024, "error", READ, failure(-32602, data=MISSING),
     failure(-32002, data=MISSING)),
    ("reserved-error-code", NOVEMBER, MODERN, "error", CALL, failure(-32042, data={"elicitations": []}),
     failure(-32603, data={"elicitations": [], "originalCode": -32042})),
    ("reserved-error-code", JUNE, MODERN, "error", CALL, failure(-32020),
     failure(-32603, data={"originalCode": -32020})),
    ("reserved-error-code", JUNE, MODERN, "error", CALL, failure(-32099),
     failure(-32603, data={"originalCode": -32099})),
    ("tasks-capability-across-eras", MODERN, NOVEMBER, "client_capabilities", "",
     {"extensions": {TASKS: {}, **UI}, "experimental": {"x": {}}}, {"extensions": UI, "experimental": {"x": {}}}),
    ("tasks-capability-across-eras", NOVEMBER, MODERN, "server_capabilities", "", {"tasks": {"list": {}}}, {}),
    ("tasks-capability-across-eras", MODERN, V2024, "server_capabilities", "", {"extensions": {TASKS: {}}}, {}),
    ("roots-list-changed", MODERN, JUNE, "client_capabilities", "", {"roots": {"listChanged": True}}, {"roots": {}}),
    ("elicitation-form-explicit", MODERN, NOVEMBER, "client_capabilities", "", {"elicitation": {}},
     {"elicitation": {"form": {}}}),
    ("nullable-form-field", NOVEMBER, NOVEMBER, "question", ELICIT,
     form(n={"anyOf": [{"type": "string", "maxLength": 9}, {"type": "null"}], "default": None, "title": "N"}),
     form(n={"type": "string", "maxLength": 9, "title": "N"})),
    ("nullable-form-field", JUNE, MODERN, "question", ELICIT,
     form(n={"type": ["null", "string"], "enum": ["a", None], "default": "a"}),
     form(n={"type": "string", "enum": ["a"], "default": "a"})),
    ("form-field-reference", NOVEMBER, NOVEMBER, "question", ELICIT,
     form(a={"type": "string"}, b={"allOf": [{"$ref": "#/properties/a"}], "title": "B"}),
     form(a={"type": "string"}, b={"type": "string", "title": "B"})),
    ("form-choice-type", NOVEMBER, MODERN, "question", ELICIT,
     form(a={"enum": ["x"]}, b={"type": "array", "items": {"enum": ["y"]}}, c={"enum": [1, 2], "default": 2}),
     form(a={"type": "string", "enum": ["x"]}, b={"type": "array", "items": {"type": "string", "enum": ["y"]}},
          c={"type": "string", "enum": ["1", "2"], "default": "2"})),
    ("form-root-members", JUNE, JUNE, "question", ELICIT,
     {"message": "?", "requestedSchema": {"title": "Approval", "type": "object", "properties": {}}},
     {"message": "?", "requestedSchema": {"type": "object", "properties": {}}}),
]

REFUSALS = [
    ("sampling-audio", MARCH, V2024, "question", SAMPLE, said(AUDIO)),
    ("sampling-audio", MODERN, V2024, "question", SAMPLE, said([text("a"), AUDIO])),
    ("sampling-audio", MODERN, V2024, "answer", SAMPLE, {"content": [AUDIO]}),
    ("elicitation-unavailable", JUNE, MARCH, "question", ELICIT, form()),
    ("elicitation-unavailable", V2024, MARCH, "question", ELICIT, form()),
    ("url-elicitation-unavailable", MODERN, JUNE, "question", ELICIT, URL),
    ("sampling-tools", NOVEMBER, JUNE, "question", SAMPLE, {**said(), "tools": []}),
    ("sampling-tools", NOVEMBER, JUNE, "question", SAMPLE, {**said(), "toolChoice": {}}),
    ("sampling-tools", NOVEMBER, JUNE, "question", SAMPLE, said([TOOL_RESULT])),
    ("sampling-tools", NOVEMBER, JUNE, "answer", SAMPLE, {"content": TOOL_USE}),
    ("sampling-result-blocks", NOVEMBER, JUNE, "answer", SAMPLE, {"content": [text("SECRET"), AUDIO]}),
]

UNTOUCHED = [
    (V2024, MARCH, "server_capabilities", "", {"tools": {}}),
    (JUNE, MARCH, "result", CALL, {"content": [text('{\n"b": 2,\n"a": 1}')], "structuredContent": {"a": 1, "b": 2}}),
    (JUNE, MARCH, "result", CALL, {"content": [text("hi")], "structuredContent": {"result": "hi"}}),
    (JUNE, MARCH, "result", CALL, {"content": [text("1"), text("2")], "structuredContent": {"result": [1, 2]}}),
    (NOVEMBER, JUNE, "question", ELICIT, form(ok={"type": "boolean", "default": True})),
    (NOVEMBER, MODERN, "question", ELICIT, form(n={"anyOf": [{"type": "string"}, {"type": "integer"}]})),
    (NOVEMBER, MODERN, "question", ELICIT, form(c={"type": "array", "items": {"anyOf": TITLED}})),
    (MODERN, NOVEMBER, "question", ELICIT, {**URL, "elicitationId": "minted"}),
    (MODERN, NOVEMBER, "client_capabilities", "", {"elicitation": {"url": {}}, "sampling": {"tools": {}}}),
    (MODERN, JUNE, "client_capabilities", "", {"elicitation": {}}),
    (V2024, MODERN, "client_capabilities", "", {"extensions": UI}),
    (NOVEMBER, MODERN, "request", "vendor/x", {"task": "its own"}),
    (NOVEMBER, MODERN, "error", READ, failure(-32602, "Invalid request parameters")),
    (NOVEMBER, MODERN, "error", READ, failure(0, "Error reading resource: table not found")),
    (NOVEMBER, MODERN, "error", CALL, failure(-32602, "Tool not found")),
    (NOVEMBER, MODERN, "error", CALL, failure(-32019)),
    (NOVEMBER, MODERN, "error", CALL, failure(-32100)),
    (MODERN, NOVEMBER, "error", READ, failure(-32602, "Invalid URI")),
    (MODERN, NOVEMBER, "error", CALL, failure(-32602, "Not found", data=MISSING)),
    (MODERN, V2024, "notification", "notifications/vendor", {"a": 1}),
]
# fmt: on
