"""The richest messages that each revision allows, for the matrix."""

from tests.support.scripted_server import MODERN

TEXT = {"type": "text", "text": "hello"}
IMAGE = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
AUDIO = {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}
LINK = {"type": "resource_link", "uri": "file:///a", "name": "a"}
EMBEDDED = {"type": "resource", "resource": {"uri": "file:///a", "text": "a"}}
REQUESTS = {
    "tools/list": {},
    "prompts/list": {},
    "resources/list": {},
    "resources/templates/list": {},
    "prompts/get": {"name": "p", "arguments": {"a": "b"}},
    "resources/read": {"uri": "file:///a"},
    "completion/complete": {"ref": {"type": "ref/prompt", "name": "p"}, "argument": {"name": "a", "value": ""}},
}


def since(first, revision, members):
    return members if revision >= first else type(members)()


def blocks(revision):
    return [TEXT, IMAGE, EMBEDDED, *since("2025-03-26", revision, [AUDIO]), *since("2025-06-18", revision, [LINK])]


def capabilities(revision):
    elicitation = {"elicitation": since("2025-11-25", revision, {"form": {}})}
    return {"sampling": {}, "roots": {}} | since("2025-06-18", revision, elicitation)


def results(revision):
    is_modern = revision == MODERN
    cache = {"ttlMs": 1000, "cacheScope": "public"} if is_modern else {}
    named = {"name": "rich"} | since("2025-06-18", revision, {"title": "Rich"})
    named |= since("2025-11-25", revision, {"icons": [{"src": "data:image/png;base64,AAAA"}]})
    output = since("2025-06-18", revision, {"outputSchema": {"type": "array" if is_modern else "object"}})
    structured = since("2025-06-18", revision, {"structuredContent": [1, 2] if is_modern else {"n": 1}})
    schema = {"type": "object", "properties": {"any": True if is_modern else {}}}
    return {
        "tools/list": {"tools": [named | {"inputSchema": schema} | output], **cache},
        "prompts/list": {"prompts": [named], "nextCursor": "2", **cache},
        "resources/list": {"resources": [named | {"uri": "file:///a"}], **cache},
        "resources/templates/list": {"resourceTemplates": [named | {"uriTemplate": "file:///{a}"}], **cache},
        "prompts/get": {"messages": [{"role": "user", "content": block} for block in blocks(revision)]},
        "resources/read": {"contents": [{"uri": "file:///a", "blob": "AAAA"}], **cache},
        "completion/complete": {"completion": {"values": ["b"]}},
        "tools/call": {"content": blocks(revision), **structured},
    }


def _sampled_media(revision, peer):
    """The gateway refuses to sample with audio that one side lacks, since a stand-in would change the meaning."""
    return AUDIO if min(revision, peer) >= "2025-03-26" else IMAGE


def questions(revision, peer):
    """By method."""
    media = _sampled_media(revision, peer)
    contents = [[TEXT, media]] if revision >= "2025-11-25" else [TEXT, media]
    sampling = {"messages": [{"role": "user", "content": content} for content in contents], "maxTokens": 9}
    fields = {"size": {"type": "string", "enum": ["s", "l"], "enumNames": ["Small", "Large"]}}
    if revision >= "2025-11-25":
        fields = {
            "size": {"type": "string", "oneOf": [{"const": "s", "title": "Small"}], "default": "s"},
            "extras": {"type": "array", "items": {"type": "string", "enum": ["a", "b"]}},
        }
    form = {"message": "Which?", "requestedSchema": {"type": "object", "properties": fields, "required": ["size"]}}
    asked = {"sampling/createMessage": sampling, "roots/list": {}}
    return asked | since("2025-06-18", revision, {"elicitation/create": form})


def answer(method, revision, peer):
    content = [TEXT, TEXT] if revision >= "2025-11-25" else _sampled_media(revision, peer)
    return {
        "sampling/createMessage": {"role": "assistant", "content": content, "model": "m"},
        "roots/list": {"roots": [{"uri": "file:///project"}]},
        "elicitation/create": {"action": "accept", "content": {"size": "s"}},
    }[method]
