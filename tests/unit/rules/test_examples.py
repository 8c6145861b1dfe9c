"""Each rule, with the exact value that it produces."""

from collections.abc import Mapping

import pytest

from gateway_rules import REVISIONS, RULES, Untranslatable
from tests.unit.rules.examples import EXAMPLES, MISSING, READ, REFUSALS, UNTOUCHED
from tests.unit.rules.helpers import (
    CALL,
    ELICIT,
    JUNE,
    MODERN,
    NOVEMBER,
    V2024,
    accept,
    form,
    send,
    text,
    translation,
)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example[0])
def test_example(example):
    rule_ids, sender, receiver, kind, method, message, expected = example
    translated, fired = send(sender, receiver, kind, method, message, MISSING if method == READ else {})
    assert translated == expected
    assert [rule.id for rule in fired] == rule_ids.split()


@pytest.mark.parametrize("example", REFUSALS, ids=lambda example: example[0])
def test_refusal(example):
    with pytest.raises(Untranslatable) as refused:
        send(*example[1:])
    assert refused.value.rule.id == example[0]
    assert refused.value.rule.loses
    assert "2025-" in str(refused.value)
    assert "SECRET" not in str(refused.value)


@pytest.mark.parametrize("example", UNTOUCHED)
def test_near_miss_is_left_alone(example):
    assert send(*example, MISSING)[1] == []


def test_every_pure_rule_has_an_example():
    shown = {rule_id for example in EXAMPLES + REFUSALS for rule_id in example[0].split()}
    assert shown == {rule.id for rule in RULES if rule.apply}


@pytest.mark.parametrize("revision", REVISIONS)
def test_equal_revisions_change_only_what_needs_repair(revision):
    for rule_ids, _, _, kind, method, message, *_ in EXAMPLES + REFUSALS:
        if not rule_ids.startswith(("nullable-form-field", "form-field-ref", "form-choice-type", "form-root-members")):
            assert send(revision, revision, kind, method, message)[1] == []


def test_a_notification_without_parameters_is_not_mistaken_for_a_dropped_one():
    assert translation(V2024, MODERN)[0].notification("notifications/tools/list_changed", None) == {}


class Unparsed(Mapping):
    def __getitem__(self, key):
        raise AssertionError("the lazy object was parsed")

    def __iter__(self):
        raise AssertionError("the lazy object was parsed")

    def __len__(self):
        raise AssertionError("the lazy object was parsed")


@pytest.mark.parametrize("client", REVISIONS)
@pytest.mark.parametrize("server", REVISIONS)
def test_lazy_structured_content_is_never_parsed(client, server):
    lazy = Unparsed()
    between, _ = translation(client, server, dumps=lambda value: '{"big":1.10}' if value is lazy else None)
    result = between.result(CALL, {}, {"content": [text("Done")], "structuredContent": lazy})
    assert result["structuredContent"] is lazy
    assert result["content"] == [text("Done")] + [text('{"big":1.10}')] * (client < JUNE <= server)


def ask_colours(required=None, **keywords):
    field = {"type": "array", "items": {"type": "string", "enum": ["r", "g", "b"]}, **keywords}
    return translation(JUNE, MODERN)[0].question(ELICIT, form(required, c=field, note={"type": "string"}))[1]


@pytest.mark.parametrize(
    ("keywords", "content", "expected"),
    [
        ({}, {"c.b": True, "c.r": True, "c.g": False, "note": "n"}, {"c": ["r", "b"], "note": "n"}),
        ({}, {"c.r": False}, {"c": []}),
        ({}, {"note": "n"}, {"note": "n"}),
        ({}, {"c": ["not offered"]}, {}),
        ({"minItems": 1}, {"c.r": False}, {}),
        ({"required": ["c"]}, None, {"c": []}),
        ({"required": ["c"], "default": ["r"]}, {}, {"c": []}),
        ({"minItems": 2, "maxItems": 2}, {"c.r": True, "c.g": True}, {"c": ["r", "g"]}),
    ],
)
def test_multi_select_answer_is_rebuilt(keywords, content, expected):
    assert ask_colours(**keywords)(accept(content)) == accept(expected)


@pytest.mark.parametrize(
    ("keywords", "content", "message"),
    [
        ({"minItems": 2}, {"c.r": True}, "the field 'c' needs at least 2 of its options chosen"),
        ({"minItems": 1, "required": ["c"]}, {}, "the field 'c' needs at least 1 of its options chosen"),
        ({"maxItems": 1}, {"c.r": True, "c.g": True}, "the field 'c' needs at most 1 of its options chosen"),
        ({}, {"c.r": "false"}, "each option of the field 'c' must be answered with true or false"),
    ],
)
def test_multi_select_answer_is_refused(keywords, content, message):
    with pytest.raises(Untranslatable) as refused:
        ask_colours(**keywords)(accept(content))
    assert (refused.value.rule.id, str(refused.value)) == ("multi-select", message)


@pytest.mark.parametrize("action", ["decline", "cancel"])
def test_multi_select_bounds_do_not_bind_a_refusal(action):
    answer = {"action": action}
    assert ask_colours(["c"], minItems=1)(answer) is answer


def test_multi_select_cannot_multiply_a_form_without_bound():
    field = {"type": "array", "items": {"enum": [str(number) for number in range(5000)]}}
    between, _ = translation(JUNE, MODERN)
    asked, _ = between.question(ELICIT, form(c={**field, "description": "d" * 500}))
    assert len(asked["requestedSchema"]["properties"]) == 5000
    with pytest.raises(Untranslatable, match="offer fewer options"):
        between.question(ELICIT, form(c={**field, "description": "d" * 5000}))


def test_multi_select_never_takes_another_fields_name():
    fields = {"c": {"type": "array", "items": {"enum": ["r"]}}, "c.r": {"type": "boolean"}}
    asked, map_answer = translation(JUNE, NOVEMBER)[0].question(ELICIT, form(**fields))
    assert list(asked["requestedSchema"]["properties"]) == ["c.r_", "c.r"]
    assert map_answer(accept({"c.r_": False, "c.r": True})) == accept({"c": [], "c.r": True})


def test_questions_of_one_call_keep_their_own_answers():
    between, _ = translation(JUNE, MODERN)
    _, first = between.question(ELICIT, form(c={"type": "array", "items": {"enum": ["r"]}}))
    _, second = between.question(ELICIT, form(**{"c.r": {"type": "boolean"}}))
    answer = accept({"c.r": True})
    assert (first(answer), second(answer)) == (accept({"c": ["r"]}), answer)
