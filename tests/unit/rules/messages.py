"""Strategies for messages that are valid in a given revision, with unknown fields and `_meta` throughout."""

from functools import cache

from hypothesis import strategies as st

from tests.unit.rules.helpers import CALL, ELICIT, JUNE, MARCH, MODERN, NOVEMBER, SAMPLE

words = st.sampled_from(["", "a", "b.c", "é\n", "not found", "7", "{}"])
names = st.sampled_from(["a", "b", "a.b", "c"])
values = st.sampled_from([None, True, 0, 10**30, 0.1, "", "x", [], [1, "a"], {}, {"result": 1}, {"a": {"b": None}}])
objects = st.dictionaries(names, values, max_size=2)
empty = st.builds(dict)


def _strategies(members):
    return {key: it if isinstance(it, st.SearchStrategy) else st.just(it) for key, it in members.items()}


def shape(required, optional=None, *, meta=True):
    unknown = {"x-vendor": values} | ({"_meta": st.fixed_dictionaries({"example.com/k": values})} if meta else {})
    return st.fixed_dictionaries(_strategies(required), optional=_strategies(unknown | (optional or {})))


def few(strategy, least=0):
    return st.lists(strategy, min_size=least, max_size=3)


def since(first, revision, members):
    """`members` (a list or a dict) from revision `first` on, and an empty one before it."""
    return members if revision >= first else type(members)()


def only(wanted, revision, members):
    return members if revision == wanted else type(members)()


def media(revision):
    kinds = st.sampled_from(["image", *since(MARCH, revision, ["audio"])])
    return shape({"type": "text", "text": words}) | shape({"type": kinds, "data": "AAAA", "mimeType": "a/b"})


def blocks(revision):
    link = shape({"type": "resource_link", "uri": "file:///a", "name": words}, {"description": words, "size": 1})
    embedded = shape({"type": "resource", "resource": shape({"uri": "file:///a", "text": words})})
    return st.one_of(media(revision), embedded, *since(JUNE, revision, [link]))


def structured(revision):
    return since(JUNE, revision, {"structuredContent": values if revision >= MODERN else objects})


def tools(revision):
    field = st.just({"type": "string"}) | st.booleans() if revision >= MODERN else st.just({"type": "string"})
    schema = shape({"type": "object"}, {"properties": st.dictionaries(names, field, max_size=2)})
    output = schema | st.just({"type": "array"}) if revision >= MODERN else schema
    optional = since(JUNE, revision, {"outputSchema": output, "title": words})
    optional |= only(NOVEMBER, revision, {"execution": {"taskSupport": "optional"}})
    return few(shape({"name": words, "inputSchema": schema}, optional))


def sampled_content(revision):
    if revision < NOVEMBER:
        return media(revision)
    use = shape({"type": "tool_use", "id": "1", "name": "t", "input": objects})
    result = shape({"type": "tool_result", "toolUseId": "1", "content": few(blocks(revision))}, structured(revision))
    return st.one_of(media(revision), few(media(revision)), few(use | result, 1))


@cache
def forms(revision):
    options = st.lists(names, min_size=1, unique=True)
    titled = options.map(lambda values: [{"const": value, "title": value.upper()} for value in values])
    described = {"title": words, "description": words}
    fields = [
        shape({"type": "boolean"}, described | {"default": st.booleans()}),
        shape({"type": "string"}, described | since(NOVEMBER, revision, {"default": words})),
        shape({"type": "number"}, described | since(NOVEMBER, revision, {"default": 3})),
        shape({"type": "string", "enum": options}, described),
    ]
    if revision >= NOVEMBER:
        items = shape({"type": "string", "enum": options}) | shape({"anyOf": titled})
        fields += [shape({"type": "string", "oneOf": titled}, described), shape({"type": "array", "items": items})]
    schemas = st.dictionaries(names, st.one_of(fields), max_size=4).flatmap(
        lambda chosen: shape({"type": "object", "properties": chosen}, {"required": list(chosen)[::2]})
    )
    return shape({"message": words, "requestedSchema": schemas}, since(NOVEMBER, revision, {"mode": "form"}))


@cache
def messages(revision):
    """Maps (kind, method) to a strategy."""
    typed = since(MODERN, revision, {"resultType": "complete"})
    cached = typed | since(MODERN, revision, {"ttlMs": st.integers(0, 9), "cacheScope": "public"})
    identity = {"io.modelcontextprotocol/serverInfo": {"name": "s", "version": "1"}, "example.com/k": 1}
    signed = since(MODERN, revision, {"_meta": identity})
    task = only(NOVEMBER, revision, {"task": {"ttl": 1}})
    url = shape({"mode": "url", "message": words, "url": "https://example.com", "elicitationId": "minted"})
    changes = {} if revision >= MODERN else {"listChanged": True}
    extras = {"experimental": {"x": {}}, "extensions": {"example.com/e": {"a": 1}}}
    extras |= only(NOVEMBER, revision, {"tasks": {"list": {}}})
    extras |= since(MODERN, revision, {"extensions": {"example.com/e": {}, "io.modelcontextprotocol/tasks": {}}})
    modes = shape({}, since(NOVEMBER, revision, {"form": empty, "url": empty}), meta=False)
    sampling = shape({}, since(NOVEMBER, revision, {"tools": empty, "context": empty}), meta=False)
    codes = [-32603, -32602, -32001, 7, *([] if revision >= MODERN else [-32002, -32050])]
    error = shape({"code": st.sampled_from(codes), "message": words}, {"data": objects}, meta=False)
    said = few(shape({"role": "user", "content": sampled_content(revision)}))
    table = {
        ("request", CALL): shape({"name": words}, {"arguments": objects} | task),
        ("result", CALL): shape({"content": few(blocks(revision))} | typed, structured(revision) | signed),
        ("result", "prompts/get"): shape(
            {"messages": few(shape({"role": "user", "content": blocks(revision)}))} | typed, signed
        ),
        ("result", "tools/list"): shape({"tools": tools(revision)} | cached, signed),
        ("result", "resources/read"): shape({"contents": few(shape({"uri": "a:b", "blob": "AAAA"}))} | cached, signed),
        ("error", "resources/read"): error,
        ("error", CALL): error,
        ("notification", "notifications/progress"): shape({"progressToken": 1, "progress": 0.5}),
        ("question", SAMPLE): shape({"messages": said, "maxTokens": 9}, task),
        ("answer", SAMPLE): shape({"role": "assistant", "model": words, "content": sampled_content(revision)}),
        ("answer", "roots/list"): shape({"roots": few(shape({"uri": "file:///a"}))}),
        ("client_capabilities", ""): shape(
            {}, {"roots": changes, "sampling": sampling} | since(JUNE, revision, {"elicitation": modes}) | extras
        ),
        ("server_capabilities", ""): shape(
            {}, {"prompts": empty, "tools": empty} | since(MARCH, revision, {"completions": empty}) | extras
        ),
    }
    if revision >= JUNE:
        table["question", ELICIT] = st.one_of(forms(revision), *since(NOVEMBER, revision, [url]))
    return table
