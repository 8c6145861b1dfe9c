import pytest

from gateway_rules import answer_problem, missing_capability
from tests.unit.rules.helpers import ELICIT, SAMPLE, accept, form, text

ROOTS = "roots/list"
URL = {"mode": "url", "message": "Sign in", "url": "https://example.com"}
NEEDS_FORM, NEEDS_URL = {"elicitation": {"form": {}}}, {"elicitation": {"url": {}}}
NEEDS_TOOLS = {"sampling": {"tools": {}}}


@pytest.mark.parametrize(
    ("method", "params", "capabilities", "missing"),
    [
        (ELICIT, form(), {}, NEEDS_FORM),
        (ELICIT, form(), {"elicitation": None}, NEEDS_FORM),
        (ELICIT, form(), NEEDS_URL, NEEDS_FORM),
        (ELICIT, form(), {"elicitation": {}}, None),
        (ELICIT, form(), {"elicitation": {"form": {}, "url": {}}}, None),
        (ELICIT, URL, {"elicitation": {}}, NEEDS_URL),
        (ELICIT, URL, NEEDS_URL, None),
        (SAMPLE, {}, {}, {"sampling": {}}),
        (SAMPLE, {"includeContext": "thisServer", "tools": None}, {"sampling": {}}, None),
        (SAMPLE, {"tools": []}, {}, NEEDS_TOOLS),
        (SAMPLE, {"toolChoice": {}}, {"sampling": {}}, NEEDS_TOOLS),
        (SAMPLE, {"messages": [{"content": [{"type": "tool_use"}]}]}, {"sampling": {}}, NEEDS_TOOLS),
        (SAMPLE, {"tools": []}, NEEDS_TOOLS, None),
        (ROOTS, None, {}, {"roots": {}}),
        (ROOTS, None, {"roots": {}}, None),
        ("ping", None, {}, None),
    ],
)
def test_missing_capability(method, params, capabilities, missing):
    assert missing_capability(method, params, capabilities) == missing


class ExactFloat(float):
    pass


FORM = form(
    ["ok", "size"],
    ok={"type": "boolean"},
    size={"type": "integer", "default": 1},
    ratio={"type": "number"},
    plain={"type": "string", "enum": ["a"]},
    titled={"type": "string", "oneOf": [{"const": "a", "title": "A"}]},
    many={"type": "array", "items": {"anyOf": [{"const": "a", "title": "A"}]}},
    note={"anyOf": [{"type": "string"}, {"type": "null"}]},
)
NULLABLE = form(["note"], note={"anyOf": [{"type": "string"}, {"type": "null"}]})
SAMPLED = {"role": "assistant", "content": text("a"), "model": "m"}


@pytest.mark.parametrize(
    ("method", "params", "answer"),
    [
        (ELICIT, FORM, accept({"ok": False})),
        (ELICIT, FORM, accept({"ok": True, "size": ExactFloat(2), "ratio": ExactFloat(0.5), "extra": "x"})),
        (ELICIT, FORM, accept({"ok": True, "size": 10**400, "ratio": 10**400, "note": None, "plain": None})),
        (ELICIT, FORM, accept({"ok": True, "plain": "a", "titled": "a", "many": ["a"], "note": "n"})),
        (ELICIT, FORM, {"action": "decline", "content": None}),
        (ELICIT, FORM, {"action": "cancel", "content": {"ok": "half typed"}}),
        (ELICIT, NULLABLE, accept({"note": None})),
        (ELICIT, form(), {"action": "accept"}),
        (ELICIT, URL, {"action": "accept"}),
        (SAMPLE, {}, SAMPLED),
        (SAMPLE, {}, {**SAMPLED, "content": [text("a"), {"type": "tool_use"}]}),
        (ROOTS, None, {"roots": []}),
        (ROOTS, None, {"roots": [{"uri": "file:///a"}]}),
    ],
)
def test_good_answer(method, params, answer):
    assert answer_problem(method, params, answer) is None


@pytest.mark.parametrize(
    ("method", "answer", "problem"),
    [
        (ELICIT, "SECRET", "the answer must be an object"),
        (ELICIT, {"action": "SECRET"}, "'action' must be"),
        (ELICIT, {"action": ["accept"]}, "'action' must be"),
        (ELICIT, accept(["SECRET"]), "'content' must be an object"),
        (ELICIT, accept({"ok": True, "SECRET": {"SECRET": 1}}), "each value in 'content'"),
        (ELICIT, accept({"ok": True, "many": [1]}), "each value in 'content'"),
        (ELICIT, {"action": "accept"}, "the required field 'ok' is missing"),
        (ELICIT, accept({"ok": None}), "the required field 'ok' is missing"),
        (ELICIT, accept({"ok": "SECRET"}), "the field 'ok' must be true or false"),
        (ELICIT, accept({"ok": 1}), "the field 'ok' must be true or false"),
        (ELICIT, accept({"ok": True, "size": 1.5}), "the field 'size' must be an integer"),
        (ELICIT, accept({"ok": True, "ratio": True}), "the field 'ratio' must be a number"),
        (ELICIT, accept({"ok": True, "plain": "SECRET"}), "the field 'plain' must be one of its listed options"),
        (ELICIT, accept({"ok": True, "titled": "A"}), "the field 'titled' must be one of its listed options"),
        (ELICIT, accept({"ok": True, "many": ["a", "SECRET"]}), "the field 'many' must be made of its listed options"),
        (ELICIT, accept({"ok": True, "many": "a"}), "the field 'many' must be an array of strings"),
        (ELICIT, accept({"ok": True, "note": 1}), "the field 'note' must be a string"),
        (SAMPLE, {**SAMPLED, "role": "SECRET"}, "'role' must be"),
        (SAMPLE, {**SAMPLED, "content": "SECRET"}, "'content' must be"),
        (SAMPLE, {**SAMPLED, "model": None}, "'model' must be"),
        (ROOTS, {}, "'roots' must be"),
        (ROOTS, {"roots": ["SECRET"]}, "'roots' must be"),
    ],
)
def test_malformed_answer(method, answer, problem):
    found = answer_problem(method, FORM, answer)
    assert found.startswith(problem)
    assert "SECRET" not in found
