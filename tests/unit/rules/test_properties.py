"""What holds for every message between every pair of revisions."""

import contextlib
import copy
import itertools
import random
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gateway_rules import REVISIONS, Untranslatable, answer_problem, missing_capability
from tests.unit.rules.examples import EXAMPLES, REFUSALS, UNTOUCHED
from tests.unit.rules.helpers import ELICIT, JUNE, MODERN, NOVEMBER, accept, send, translation
from tests.unit.rules.messages import forms, messages

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
ABSENT = object()
BLOCK = r"(content/\d+|messages/\d+/content)"
FIELD = r"requestedSchema/properties/[^/]+"

# The paths that each rule may touch, written independently of the rules. Anything else must survive a round trip.
MAY_CHANGE = {
    "form-root-members": r"requestedSchema/(?!properties\b|required\b|type\b).*",
    "audio-as-resource": rf"{BLOCK}/(type|data|mimeType|resource)",
    "resource-link-as-text": rf"{BLOCK}/(type|text|uri|name|description|size)",
    "structured-content-wrapped": r"(.*/)?structuredContent(/.*)?",
    "multi-select": rf"{FIELD}(/.*)?|requestedSchema/required/\d+",
    "sampling-message-blocks": r"messages/.*",
    "sampling-result-blocks": r"content",
    "task-parameter": r"task",
    "task-parameter-across-eras": r"task",
    "cache-hints-removed": r"ttlMs|cacheScope",
    "output-schema-dropped": r"tools/\d+/outputSchema",
    "tool-execution": r"tools/\d+/execution",
    "reserved-error-code": r"code",
    "roots-list-changed": r"roots/listChanged",
}
# Lossless rules: the same thing said another way, or something that means nothing to the other side.
MAY_RESTATE = {
    "titled-enum": rf"{FIELD}/oneOf",
    "field-default": rf"{FIELD}/description",
    "form-mode": r"mode",
    "elicitation-id": r"elicitationId",
    "boolean-property-schema": r"tools/\d+/(in|out)putSchema/properties/[^/]+",
    "server-envelope": r"_meta/io.modelcontextprotocol/serverInfo",
    "resource-not-found-modern": r"code",
    "completions-unannounced": r"completions",
    "elicitation-capability": r"elicitation",
    "elicitation-modes": r"elicitation(/form|/url)?",
    "sampling-capability": r"sampling/(tools|context)",
    "tasks-capability": r"tasks",
    "tasks-capability-across-eras": r"tasks|extensions/io.modelcontextprotocol/tasks",
}
# What a rule may add that is still there after the round trip.
MAY_ADD = {
    "structured-content-as-text": r"content/\d+",
    "structured-content-wrapped": r"(.*/)?content/\d+",
    "titled-enum": rf"{FIELD}/(enum|enumNames)",
    "field-default": rf"{FIELD}/description",
    "completions-announced": r"completions",
    "elicitation-modes": r"elicitation/form",
    "elicitation-form-explicit": r"elicitation/form",
    "resource-not-found-modern": r"data(/uri)?",
    "reserved-error-code": r"data(/originalCode)?",
}


def differences(old, new, path=()):
    """Yields each path that differs, and whether it is an addition."""
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key, ABSENT), new.get(key, ABSENT), (*path, str(key)))
    elif old != new or type(old) is not type(new):
        yield "/".join(path), old is ABSENT


@pytest.mark.parametrize(("source", "other"), list(itertools.permutations(REVISIONS, 2)))
@settings(seeded, max_examples=25)
@given(data=st.data())
def test_round_trip_keeps_all_but_the_declared_losses(source, other, data):
    for (kind, method), strategy in messages(source).items():
        message = data.draw(strategy, label=f"{kind} {method}")
        try:
            there, fired_there = send(source, other, kind, method, message, {"uri": "a:b"})
        except Untranslatable as refused:
            assert refused.rule.loses
            assert other < source
            continue
        if method == ELICIT and other < JUNE:
            pytest.fail("an elicitation reached a client that has none")
        back, fired_back = send(other, source, kind, method, there, {"uri": "a:b"})
        fired = fired_there + fired_back
        allowed = [MAY_CHANGE[rule.id] for rule in fired if rule.loses]
        allowed += [MAY_RESTATE[rule.id] for rule in fired if rule.id in MAY_RESTATE]
        additions = [MAY_ADD[rule.id] for rule in fired if rule.id in MAY_ADD]
        for path, added in differences(message, back):
            patterns = allowed + additions if added else allowed
            assert any(re.fullmatch(pattern, path) for pattern in patterns), (path, [rule.id for rule in fired])


def options_of(schema):
    return schema.get("enum") or [option["const"] for option in schema.get("oneOf", schema.get("anyOf", []))]


@pytest.mark.parametrize("server", [NOVEMBER, MODERN])
@settings(seeded, max_examples=100)
@given(data=st.data())
def test_what_a_user_chose_in_an_older_form_is_what_the_server_gets(server, data):
    question = data.draw(forms(server))
    asked, map_answer = translation(JUNE, server)[0].question(ELICIT, question)
    shown = iter(asked["requestedSchema"]["properties"].items())
    entered, meant = {}, {}
    for name, schema in question["requestedSchema"]["properties"].items():
        if schema["type"] == "array":
            ticks = {option: data.draw(st.booleans()) for option in options_of(schema["items"])}
            entered |= {next(shown)[0]: tick for tick in ticks.values()}
            meant[name] = [option for option, tick in ticks.items() if tick]
        else:
            key, field = next(shown)
            assert options_of(field) == options_of(schema)
            choices = options_of(field) or {"boolean": [True, False], "string": ["x"], "number": [0.5]}[field["type"]]
            entered[key] = meant[name] = data.draw(st.sampled_from(choices))
    assert next(shown, None) is None
    assert answer_problem(ELICIT, asked, accept(entered)) is None
    assert map_answer(accept(entered)) == accept(meant)
    assert answer_problem(ELICIT, question, accept(meant)) is None


ODD = [None, True, 0, -32042.0, 10**400, float("inf"), "", "audio", "null", [], [None], [[]], [{}], {}, {"type": []}]


def damaged(value):
    """Every copy of `value` that has one part replaced by an odd one, or removed."""
    yield from ODD
    if isinstance(value, dict):
        for key, member in value.items():
            yield {other: value[other] for other in value if other != key}
            yield from ({**value, key: odd} for odd in damaged(member))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], odd, *value[index + 1 :]] for odd in damaged(item))


def test_odd_shapes_never_crash():
    chance = random.Random(1)
    for sender, receiver, kind, method, message, *_ in [example[1:] for example in EXAMPLES + REFUSALS] + UNTOUCHED:
        for odd in damaged(message):
            if odd is None and kind == "notification":
                continue
            request = chance.choice([*ODD, {"uri": "a:b"}]) if kind == "error" else None
            for pair in (sender, receiver), (chance.choice(REVISIONS), chance.choice(REVISIONS)):
                with contextlib.suppress(Untranslatable):
                    send(*pair, kind, method, odd, request)


def test_odd_questions_and_answers_never_crash():
    fields = {
        "c": {"type": "array", "minItems": 1, "items": {"enum": ["r"]}},
        "n": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "t": {"type": ["string", "null"], "oneOf": [{"const": "a", "title": "A"}]},
    }
    question = {"requestedSchema": {"properties": fields, "required": ["c", "n"]}}
    answer = accept({"c.r": True, "c": ["r"], "n": 1, "t": "a"})
    for params, reply in [(odd, answer) for odd in damaged(question)] + [(question, odd) for odd in damaged(answer)]:
        before = copy.deepcopy((params, reply))
        for method in ELICIT, "sampling/createMessage", "roots/list":
            assert isinstance(answer_problem(method, params, reply), str | None)
            assert missing_capability(method, params, reply) is not None
            with contextlib.suppress(Untranslatable):
                translation(JUNE, MODERN)[0].question(method, params)[1](reply)
        assert (params, reply) == before
