"""Faults of known SDKs, repaired between any two revisions."""

from gateway_rules.edit import without
from gateway_rules.model import Context, Json, RuleSet
from gateway_rules.shapes import ELICIT, edit_fields

REPAIRS = RuleSet()


@REPAIRS.rule(
    "nullable-form-field",
    "both",
    {"question": (ELICIT,)},
    summary="A form field of one type or null becomes a field of that type, and `default: null` is removed. "
    "Python 1.x servers emit these for optional values, and TypeScript clients reject them.",
    spec="2025-11-25/client/elicitation#requested-schema",
    loses="Null as an answer. An optional field can still be left out.",
    advice="Give each form field one primitive type, and leave optional ones out of `required`.",
)
def nullable_form_field(params: Json, context: Context) -> Json:
    return edit_fields(params, _without_null)


def _without_null(field: Json) -> Json:
    branches, types = field.get("anyOf"), field.get("type")
    if isinstance(branches, list) and len(branches) == 2 and all(isinstance(branch, dict) for branch in branches):
        others = [branch for branch in branches if branch.get("type") != "null"]
        if len(others) == 1 and isinstance(others[0].get("type"), str):
            field = {**others[0], **without(field, "anyOf")}
    elif isinstance(types, list) and len(types) == 2 and types.count("null") == 1:
        field = {**field, "type": types[1 - types.index("null")]}
        if isinstance(field.get("enum"), list):
            field["enum"] = [value for value in field["enum"] if value is not None]
    if isinstance(field.get("type"), str) and field.get("default", "") is None:
        return without(field, "default")
    return field
