"""The text of a `confirm` question. Arguments come from a model, so none can pass for the gateway's own words."""

import re
import string

from gateway.exchange.faults import ClientFault
from gateway.wire import codec
from gateway.wire.codec import Json

TOOL, ARGUMENTS = "$tool", "$arguments"
DEFAULT_TEMPLATE = "Run the tool {$tool}?\n\n{$arguments}"
_LONGEST_VALUE = 2000
_MAX_ARGUMENTS = 100
# Line breaks, controls, invisible marks, marks that reorder the text around them, and halves of characters.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff\ud800-\udfff]")
_MISSING = object()


def check_template(template: str) -> str:
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError:
        raise ValueError("a { or } stands alone; write {name} for an argument, and {{ or }} for a brace") from None
    for _, name, spec, conversion in parts:
        if name is not None and (not name.strip() or spec or conversion):
            raise ValueError("braces hold only an argument's name, such as {service} or {target.region}")
        if name is not None and name.startswith("$") and name not in (TOOL, ARGUMENTS):
            raise ValueError(f"the names with $ are {TOOL} and {ARGUMENTS}")
    return template


def fill(template: str, tool: str, arguments: Json, *, lists_arguments: bool = True) -> str:
    text = ""
    for literal, name, _, _ in string.Formatter().parse(template):
        text += literal
        if name == TOOL:
            text += _shown(tool)
        elif name == ARGUMENTS:
            text += _listed(arguments) if lists_arguments else ""
        elif name is not None:
            text += _shown(_value_at(arguments, name.strip()))
    return text.strip()


def only_member(holder: Json, name: str, default: object) -> object:
    """Some servers read "Name" as "name", and must not act on another value than the one that was shown."""
    if any(key != name and key.casefold() == name.casefold() for key in holder):
        raise ClientFault("invalid_params", f"Invalid params: give {name} once, in exactly this spelling.")
    return holder.get(name, default)


def _value_at(arguments: Json, path: str) -> str:
    value: object = arguments
    for step in path.split("."):
        value = only_member(value, step, _MISSING) if isinstance(value, dict) else _MISSING
    if value is _MISSING:
        return "(not given)"
    return value if isinstance(value, str) else codec.dumps_text(value)


def _listed(arguments: Json) -> str:
    first = list(arguments.items())[:_MAX_ARGUMENTS]
    lines = [f"{_shown(name)}: {_shown(codec.dumps_text(value))}" for name, value in first]
    if len(arguments) > _MAX_ARGUMENTS:
        lines.append(f"[{len(arguments) - _MAX_ARGUMENTS} more arguments are not shown]")
    return "\n".join(lines) or "It is given no arguments."


def _shown(text: str) -> str:
    rest = f" [{len(text) - _LONGEST_VALUE} more characters are not shown]" if len(text) > _LONGEST_VALUE else ""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text[:_LONGEST_VALUE]) + rest
