"""Small changes to a request's state, arguments and answers."""

import base64
import binascii
from collections.abc import Iterator

from gateway.core.wire import codec, jsonrpc
from gateway.core.wire.codec import Json
from gateway.migration.replay.words import Word, as_json, looks_generated
from gateway.migration.values import wrong_value

_MOST_FIELDS = 8


def altered_states(state: str) -> Iterator[str]:
    """Each one asks for nothing new. A server that takes it has shown that it would take a worse one."""
    parts = state.split(".") if as_json(state) is None else [state]
    for index, part in enumerate(parts):
        # Damage alone may only break the parser of a state that nothing protects, so first comes one that parses.
        if (edited := _still_readable(part)) is not None:
            yield ".".join([*parts[:index], edited, *parts[index + 1 :]])
            break
    middle = len(state) // 2
    yield state[:middle] + ("1" if state[middle : middle + 1] == "0" else "0") + state[middle + 1 :]


def _still_readable(part: str) -> str | None:
    if (edited := _edited_json(part)) is not None:
        return edited
    try:
        decoded = base64.b64decode(part.replace("-", "+").replace("_", "/") + "==").decode()
    except (binascii.Error, ValueError):
        return None
    if (edited := _edited_json(decoded)) is None:
        return None
    encode = base64.b64encode if "+" in part or "/" in part else base64.urlsafe_b64encode
    encoded = encode(edited.encode()).decode()
    return encoded.rstrip("=") if len(part) % 4 else encoded


def _edited_json(text: str) -> str | None:
    value = as_json(text)
    return codec.dumps_text(value | {"altered": True}) if isinstance(value, dict) else None


def other_arguments(arguments: Json) -> Iterator[Json]:
    """Each differs in one value: a number is larger by one, or a text is longer. No id is touched."""
    plain = {name: value for name, value in arguments.items() if not Word("", (name,)).is_called_id}
    for name, value in plain.items():
        if type(value) in (int, float):
            yield arguments | {name: value + 1}
    for name, value in plain.items():
        if isinstance(value, str) and not looks_generated(value):
            yield arguments | {name: f"{value}-probe"}


def invalid_contents(form: Json, content: Json) -> Iterator[Json]:
    """Each has one wrong value, and the last lacks what the form requires."""
    for name, field in list(jsonrpc.object_at(form, "properties").items())[:_MOST_FIELDS]:
        yield content | {name: wrong_value(field, form)}
    if form.get("required"):
        yield {}
