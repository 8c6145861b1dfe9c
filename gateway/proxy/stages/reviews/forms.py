"""A form's schema as fields that HTML can show, and a person's entries as an answer that fits it. No I/O."""

import contextlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from typing import Any, Literal
from urllib.parse import urlsplit

from jsonschema import Draft202012Validator, SchemaError

from gateway.core.wire import codec
from gateway.core.wire.codec import Json, without_none
from gateway.core.wire.jsonrpc import object_at

Kind = Literal[
    "switch", "choice", "choices", "lines", "integer", "number", "text", "long", "email", "uri", "date", "date-time",
    "unknown",
]  # fmt: skip

_FORMATS: tuple[Kind, ...] = ("email", "uri", "date", "date-time")
_LONGEST_LINE = 200
_NUMBER = re.compile(r"[-+]?(\d{1,400}\.?\d{0,400}|\.\d{1,400})([eE][-+]?\d{1,4})?", re.ASCII)
# The keywords that are checked, and what a person is told when one is not met.
_MISTAKES = {
    "minLength": "Enter at least {} characters.",
    "maxLength": "Enter at most {} characters.",
    "pattern": "This must match the pattern {}.",
    "minimum": "The least is {}.",
    "maximum": "The most is {}.",
    "exclusiveMinimum": "This must be more than {}.",
    "exclusiveMaximum": "This must be less than {}.",
    "multipleOf": "This must be a multiple of {}.",
    "minItems": "Choose at least {}.",
    "maxItems": "Choose at most {}.",
}
_EXPECTED: dict[Kind, str] = {
    "switch": "This must be yes or no.",
    "choice": "Choose one of the options.",
    "choices": "Choose among the options.",
    "integer": "Enter a whole number.",
    "number": "Enter a number.",
    "email": "Enter an email address, such as name@example.com.",
    "uri": "Enter a whole address, such as https://example.com/page.",
    "date": "Enter a date, such as 2026-01-31.",
    "date-time": "Enter a date and a time, such as 2026-01-31T09:30.",
    "unknown": "This kind of field cannot be filled in here, so the request can only be declined or cancelled.",
}


@dataclass(slots=True)
class FormField:
    name: str
    # The name of its HTML control. A field's own name can be any text.
    control: str
    title: str
    description: str
    kind: Kind
    schema: Json
    is_required: bool
    # Each option's value and title. In HTML an option goes by its position.
    options: list[tuple[Any, str]] = field(default_factory=list)

    @property
    def needs_value(self) -> bool:
        """A server fills in the default for a missing value, which is not what a person who emptied the field saw."""
        return self.is_required or self.schema.get("default") not in (None, "", [])

    def default_entries(self) -> list[str]:
        default = self.schema.get("default")
        if self.kind in ("choice", "choices"):
            chosen = default if isinstance(default, list) else [default]
            return [str(index) for index, (value, _) in enumerate(self.options) if value in chosen]
        if self.kind == "switch":
            return ["true"] if default is True else []
        if self.kind == "lines" and isinstance(default, list):
            return ["\n".join(map(str, default))]
        if self.kind == "date-time" and isinstance(default, str) and (moment := _moment(default)):
            return [moment.replace(tzinfo=None, microsecond=0).isoformat()]
        return [] if default is None else [default if isinstance(default, str) else codec.dumps_text(default)]

    def read(self, entries: list[str]) -> Any:
        """None for a field that was left empty. What cannot be read stays text, and `problem` then names it."""
        if self.kind == "switch":
            return bool(entries)
        by_position = {str(index): value for index, (value, _) in enumerate(self.options)}
        text = entries[0].replace("\r\n", "\n") if entries else ""
        default = self.schema.get("default")
        is_untouched = [text] == [re.sub(r"\r\n?", "\n", entry) for entry in self.default_entries()]
        if self.kind in ("long", "lines") and is_untouched and default and self._fits(default):
            return default  # a browser changes line ends, and an item of a list may have several lines
        if self.kind in ("choices", "lines"):
            lines = [line.strip() for line in text.split("\n") if line.strip()]
            values = lines if self.kind == "lines" else [by_position.get(entry) for entry in dict.fromkeys(entries)]
            return values if values or self.needs_value else None
        if self.kind in ("text", "long"):
            # An emptied default is sent as the empty text that the person saw.
            return text if text or (self.needs_value and not self.is_required) else None
        if not (text := text.strip()):
            return None
        if self.kind == "choice":
            return by_position.get(text, [text])
        if self.kind in ("integer", "number") and _NUMBER.fullmatch(text):
            return _number(text)
        if self.kind == "date-time" and (moment := _moment(text)):
            return moment.isoformat().replace("+00:00", "Z")
        return text

    def problem(self, value: Any) -> str | None:
        if value is None:
            if self.kind == "unknown":
                return _EXPECTED["unknown"] if self.is_required else None
            return "This is required." if self.needs_value else None
        if not self._fits(value):
            return _EXPECTED.get(self.kind, "Enter text.")
        if value == [] and self.is_required and "minItems" not in self.schema:
            return "Choose at least one." if self.kind == "choices" else "This is required."
        for keyword, mistake in _MISTAKES.items():
            if keyword in self.schema and not _meets({keyword: self.schema[keyword]}, value):
                return mistake.format(self.schema[keyword])
        return None

    def _fits(self, value: Any) -> bool:
        values = [option for option, _ in self.options]
        match self.kind:
            case "switch":
                return isinstance(value, bool)
            case "choice":
                return value in values
            case "choices" | "lines":
                return isinstance(value, list) and all(
                    item in values if values else isinstance(item, str) for item in value
                )
            case "integer" | "number":
                is_finite = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
                return is_finite and _meets({"type": self.kind}, value)
            case "unknown":
                return False
        return isinstance(value, str) and _has_format(self.kind, value)


class Form:
    """The fields of one elicitation, in the shape of any revision. A URL elicitation has none."""

    def __init__(self, params: Json) -> None:
        self._is_url = params.get("mode") == "url"
        root = {} if self._is_url else object_at(params, "requestedSchema")
        root = _plain(root, root)
        required = root.get("required")
        self.fields = [
            _field(name, f"field{index}", declared, root, is_required=isinstance(required, list) and name in required)
            for index, (name, declared) in enumerate(object_at(root, "properties").items())
        ]

    def read(self, entries_of: Callable[[str], list[str]]) -> Json:
        values = {item.name: item.read(entries_of(item.control)) for item in self.fields}
        return without_none(values)

    def problems(self, content: Json) -> dict[str, str]:
        """By the name of the field."""
        return {item.name: problem for item in self.fields if (problem := item.problem(content.get(item.name)))}

    def answer(self, action: str, content: Json) -> Json:
        if action != "accept" or self._is_url:
            return {"action": action}
        known = {item.name: content[item.name] for item in self.fields if content.get(item.name) is not None}
        return {"action": action, "content": known}


def _field(name: str, control: str, declared: object, root: Json, *, is_required: bool) -> FormField:
    schema = _plain(declared, root)
    options = _options(_plain(schema.get("items"), root) if schema.get("type") == "array" else schema)
    title, description = str(schema.get("title") or name), str(schema.get("description") or "")
    return FormField(name, control, title, description, _kind(schema, options, root), schema, is_required, options)


def _plain(declared: object, root: Json) -> Json:
    """Python servers write an optional field as "this or null", and an enumeration as a reference."""
    schema: Json = dict(declared) if isinstance(declared, dict) else {}
    if isinstance(branches := schema.get("anyOf"), list):
        others = [branch for branch in branches if isinstance(branch, dict) and branch.get("type") != "null"]
        if len(others) == 1 and "const" not in others[0]:
            del schema["anyOf"]
            schema = others[0] | schema
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#/"):
        target = root
        for step in reference.split("/")[1:]:
            target = object_at(target, step)
        schema = target | schema
    if isinstance(types := schema.get("type"), list):
        schema["type"] = next((name for name in types if name != "null"), None)
    return schema


def _options(schema: Json) -> list[tuple[Any, str]]:
    titled = schema.get("oneOf") or schema.get("anyOf") or ([schema] if "const" in schema else None)
    if isinstance(titled, list) and all(isinstance(option, dict) and "const" in option for option in titled):
        return [(option["const"], str(option.get("title", option["const"]))) for option in titled]
    if not isinstance(values := schema.get("enum"), list):
        return []
    names = schema.get("enumNames")
    titles = names if isinstance(names, list) and len(names) == len(values) else values
    return [(value, str(title)) for value, title in zip(values, titles, strict=True) if value is not None]


def _kind(schema: Json, options: list[tuple[Any, str]], root: Json) -> Kind:
    match schema.get("type", "string"):
        case "boolean":
            return "switch"
        case "array" if options:
            return "choices"
        case "array" if _plain(schema.get("items"), root).get("type", "string") == "string":
            return "lines"
        case _ if options:
            return "choice"
        case "integer":
            return "integer"
        case "number":
            return "number"
        case "string":
            most = schema.get("maxLength")
            default = str(schema.get("default"))
            is_long = "\n" in default or "\r" in default or (isinstance(most, int) and most > _LONGEST_LINE)
            return next((kind for kind in _FORMATS if kind == schema.get("format")), "long" if is_long else "text")
    return "unknown"


def _meets(schema: Json, value: Any) -> bool:
    """A constraint that makes no sense here, such as a pattern that only JavaScript can read, is left to the server."""
    try:
        Draft202012Validator.check_schema(schema)
        if "multipleOf" in schema and isinstance(value, float):  # in binary, 0.07 is no multiple of 0.01
            return math.isclose(quotient := value / schema["multipleOf"], round(quotient), rel_tol=1e-12)
        return Draft202012Validator(schema).is_valid(value)
    except (SchemaError, re.error, OverflowError):
        return True


def _number(text: str) -> int | float:
    """Every digit that was typed reaches the server."""
    if re.fullmatch(r"[-+]?\d+(\.0*)?", text):
        return int(text.partition(".")[0])
    with contextlib.suppress(codec.InvalidJsonError):
        exact: float = codec.loads(text.encode())
        return exact
    return float(text)


def _moment(text: str) -> datetime | None:
    """The page says that a time with no zone is in UTC."""
    try:
        moment = datetime.fromisoformat(text.upper())
        in_utc = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None
    return in_utc if len(text) > len("2026-01-31") else None


def _has_format(kind: Kind, text: str) -> bool:
    try:
        match kind:
            case "email":
                return re.fullmatch(r"[^@\s]+@[^@\s]+", text) is not None
            case "uri":
                return bool(urlsplit(text).scheme) and not any(char.isspace() for char in text)
            case "date":
                return date.fromisoformat(text).isoformat() == text
            case "date-time":
                return _moment(text) is not None and datetime.fromisoformat(text.upper()).tzinfo is not None
    except ValueError:
        return False
    return True
