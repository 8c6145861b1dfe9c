"""A multi-select form field as one boolean for each option, and the way back for its answer."""

from dataclasses import dataclass
from typing import Any, Final

from gateway_rules.edit import without
from gateway_rules.model import Json, Refusal
from gateway_rules.shapes import choices, form_fields, is_number, required_fields

MAX_REPEATED_CHARACTERS: Final = 4_000_000
"""Each boolean repeats its field's name, title and description, so a small form could grow without bound."""


@dataclass(frozen=True, slots=True)
class SplitField:
    name: str
    options: dict[str, str]
    """The option that each boolean field stands for."""
    required: bool
    fewest: float | None
    most: float | None

    def bounds(self) -> str:
        limits = (("at least", self.fewest), ("at most", self.most))
        return " and ".join(f"{words} {count}" for words, count in limits if count is not None)


def split_form(params: Json) -> tuple[Json, list[SplitField]]:
    fields = form_fields(params)
    required = required_fields(params)
    new_fields: Json = {}
    split = []
    repeated = 0
    for name, schema in fields.items():
        titles = choices(schema.get("items")) if isinstance(schema, dict) and schema.get("type") == "array" else None
        if titles is None:
            new_fields[name] = schema
            continue
        labels = (name, schema.get("title"), schema.get("description"))
        repeated += len(titles) * sum(len(label) for label in labels if isinstance(label, str))
        if repeated > MAX_REPEATED_CHARACTERS:
            raise Refusal(
                f"as booleans for a client before 2025-11-25, the form's multi-select fields would repeat more than "
                f"{MAX_REPEATED_CHARACTERS} characters; offer fewer options or shorten their field's description"
            )
        default = schema.get("default")
        ticked = {value for value in default if isinstance(value, str)} if isinstance(default, list) else None
        field = SplitField(name, {}, name in required, _bound(schema.get("minItems")), _bound(schema.get("maxItems")))
        for value, title in titles.items():
            key = f"{name}.{value}"
            while key in fields or key in new_fields:
                key += "_"
            field.options[key] = value
            new_fields[key] = _checkbox(field, schema, title)
            if ticked is not None:
                new_fields[key]["default"] = value in ticked
        split.append(field)
    if not split:
        return params, split
    form = {**params["requestedSchema"], "properties": new_fields}
    if required:
        gone = {field.name for field in split}
        form["required"] = [name for name in required if name not in gone]
    return {**params, "requestedSchema": form}, split


def _bound(value: Any) -> float | None:
    return value if is_number(value) and 0 <= value < 2**31 else None


def _checkbox(field: SplitField, schema: Json, title: str) -> Json:
    heading = schema["title"] if isinstance(schema.get("title"), str) else field.name
    checkbox: Json = {"type": "boolean", "title": f"{heading}: {title}"}
    notes = [schema["description"]] if isinstance(schema.get("description"), str) else []
    if bounds := field.bounds():
        notes.append(f"(choose {bounds})")
    if notes:
        checkbox["description"] = " ".join(notes)
    return checkbox


def join_answer(split: list[SplitField], answer: Json) -> Json:
    """Rebuild each array. Only a box that the client sent as true counts: a default is not an answer."""
    given = answer.get("content")
    if answer.get("action") != "accept" or not isinstance(given, dict | None):
        return answer
    given = given or {}
    content = given
    for field in split:
        ticks = {value: given[key] for key, value in field.options.items() if given.get(key) is not None}
        if not all(isinstance(tick, bool) for tick in ticks.values()):
            raise Refusal(f"each option of the field {field.name!r} must be answered with true or false")
        chosen = [value for value, tick in ticks.items() if tick]
        content = without(content, field.name, *field.options)
        too_few = field.fewest is not None and len(chosen) < field.fewest
        # A form cannot tell an optional field left alone from one with every box cleared.
        if not field.required and not chosen and (too_few or not ticks):
            continue
        if too_few or (field.most is not None and len(chosen) > field.most):
            raise Refusal(f"the field {field.name!r} needs {field.bounds()} of its options chosen")
        content = {**content, field.name: chosen}
    return answer if content is given else {**answer, "content": content}
