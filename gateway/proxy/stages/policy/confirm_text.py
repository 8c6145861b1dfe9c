"""The text of a `confirm` question. Arguments come from a model, so none can pass for the gateway's own words."""

import json
import re
import string
import unicodedata

from gateway.core.exchange.faults import ClientFault
from gateway.core.wire import codec
from gateway.core.wire.codec import Json

TOOL, ARGUMENTS = "$tool", "$arguments"
DEFAULT_TEMPLATE = "Run the tool {$tool}?\n\n{$arguments}"
# Letters and marks that are drawn as nothing: fillers, and the variation selectors that no emoji uses.
_BLANK = re.compile("[\u034f\u115f\u1160\u3164\uffa0\ufe00-\ufe0d\U000e0100-\U000e01ef]")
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
            text += spelled_out(tool)
        elif name == ARGUMENTS:
            text += _listed(arguments) if lists_arguments else ""
        elif name is not None:
            text += spelled_out(_value_at(arguments, name.strip()))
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
    lines = [f"{spelled_out(name)}: {spelled_out(codec.dumps_text(value))}" for name, value in arguments.items()]
    return "\n".join(lines) or "It is given no arguments."


def spelled_out(text: str, keep: str = "") -> str:
    """Escapes line breaks, and the characters that are invisible or that reorder text, apart from those in `keep`."""
    hidden = {char for char in set(text) if char not in keep and _is_hidden(char)}
    return text.translate({ord(char): json.dumps(char)[1:-1] for char in hidden}) if hidden else text


def _is_hidden(char: str) -> bool:
    return unicodedata.category(char) in ("Cc", "Cf", "Cs", "Zl", "Zp") or _BLANK.match(char) is not None
