"""Keeps secrets out of a recording and out of the reports that quote one."""

import functools
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from gateway.auth.issued_tokens import issued_tokens
from gateway.config.record import RecordSettings
from gateway.core.wire import codec
from gateway.core.wire.codec import Json
from gateway.migration.paths import Paths, Place
from gateway.migration.recording.conversation import REDACTED
from gateway.telemetry.redaction.secrets import SHORTEST_SECRET, SecretNames, spellings

_PAYLOADS = ("params", "questions", "notifications", "result", "error")
_TASK_PARTS = (("result", "result"), ("result", "error"))
# Each is looked for in every string of the call.
_MOST_SECRETS = 256
# Hiding a whole answer or result must not hide these in the rest of the conversation.
_PROTOCOL_WORDS = frozenset(
    {"accept", "decline", "cancel", "assistant", "resource", "resource_link", "object", "string", "boolean", "number"}
)
_BEARER = re.compile(r"(?<=\bBearer )[\w.~+/=-]{16,}")
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,256}:)[^\s/@]{1,1024}(?=@)")
# A member of JSON that is held in a string, and a parameter of a URL: the name, and then the value.
_NAMED_IN_TEXT = (
    (re.compile(r'"([\w-]{1,64})"\s{0,8}:\s{0,8}"'), re.compile(r'(?:[^"\\]|\\.)++')),
    (re.compile(r"[?&#]([\w-]{1,64})="), re.compile(r"[^\s&#\"'<>\\]++")),
)
_NAMED_NON_STRING = re.compile(r'"([\w-]{1,64})"\s{0,8}:\s{0,8}(?=[-\d\[{])')
_decode_prefix = json.JSONDecoder().raw_decode


class Redactor:
    """Replaces credentials, and the values that the settings name, wherever a conversation holds them."""

    def __init__(self, settings: RecordSettings, credentials: Iterable[str] = ()) -> None:
        self._is_secret = functools.lru_cache(4096)(SecretNames(settings.redact_keys).match)
        self._paths = Paths(settings.redact_paths)
        self._patterns = list(map(re.compile, settings.redact_patterns))
        self._credentials = {spelling for credential in credentials for spelling in spellings(credential)}

    def line(self, line: Json, credentials: Collection[str] = ()) -> Json:
        """A value that is hidden in one place is also hidden wherever the conversation repeats it."""
        found = {*self._credentials, *credentials}
        hidden = {name: self._hide(line[name], (name,), found) for name in _PAYLOADS if name in line}
        secrets = _longest_first(found)
        scrubbed = {name: self._scrub(value, secrets) for name, value in hidden.items()}
        if (client := line.get("client")) is not None:
            names = [name for name in ("capabilities", "roots") if name in client]
            scrubbed["client"] = client | {
                name: self._redact(client[name], ("client", name), credentials) for name in names
            }
        return line | scrubbed

    def secrets_in(self, value: Any, place: Place) -> set[str]:
        found: set[str] = set()
        self._hide(value, place, found)
        return found

    def value(self, value: Any, place: Place, secrets: Iterable[str] = ()) -> Any:
        """`secrets` are those of the rest of its conversation."""
        return self._redact(value, place, [*secrets, *issued_tokens()])

    def _redact(self, value: Any, place: Place, secrets: Iterable[str]) -> Any:
        found = {*self._credentials, *secrets}
        return self._scrub(self._hide(value, place, found), _longest_first(found))

    def _hide(self, value: Any, place: Place, found: set[str], *, inherited: bool = False) -> Any:
        is_hidden = inherited or self._names_secret(place, value) or bool(self._paths and self._paths.match(place))
        if is_hidden and not _is_frame(place):
            found.update(itertools.islice(_strings(value), max(0, _MOST_SECRETS - len(found))))
            return REDACTED
        if isinstance(value, Mapping):
            return {key: self._hide(item, (*place, key), found, inherited=is_hidden) for key, item in value.items()}
        if isinstance(value, list):
            return [self._hide(item, (*place, str(at)), found, inherited=is_hidden) for at, item in enumerate(value)]
        return value

    def _names_secret(self, place: Place, value: Any) -> bool:
        # An error may quote the request, and a task its round. In arguments and content the name is a tool's own.
        if place[-1] == "requestState" and (place[0] == "error" or place[:2] in _TASK_PARTS):
            return True
        if value is None or isinstance(value, bool) or not self._is_secret(place[-1]):
            return False
        is_schema = isinstance(value, Mapping) and place[-2:-1] in (("properties",), ("$defs",), ("definitions",))
        return not is_schema

    def _scrub(self, value: Any, secrets: list[str]) -> Any:
        if isinstance(value, dict):
            return {key: self._scrub(item, secrets) for key, item in value.items()}
        if isinstance(value, list):
            return [self._scrub(item, secrets) for item in value]
        if not isinstance(value, str) or value == REDACTED:
            return value
        if '"' in value:
            value = self._scrub_non_strings(value)  # first, while the JSON is still well formed
        for secret in secrets:
            value = value.replace(secret, REDACTED)
        if "Bearer " in value:
            value = _BEARER.sub(REDACTED, value)
        for pattern in self._patterns:
            value = pattern.sub(REDACTED, value)
        if '"' in value or "=" in value:
            for names, values in _NAMED_IN_TEXT:
                value = self._scrub_named(names, values, value)
        return _URL_PASSWORD.sub(rf"\1{REDACTED}", value) if "://" in value else value

    def _scrub_non_strings(self, text: str) -> str:
        """Numbers, arrays and objects in JSON that is held in a string."""
        parts, done = [], 0
        for name in _NAMED_NON_STRING.finditer(text):
            if name.start() >= done and self._is_secret(name[1]):
                try:
                    _, end = _decode_prefix(text, name.end())
                except (ValueError, RecursionError):  # not JSON, and each further try could cost the whole text
                    break
                parts += [text[done : name.end()], f'"{REDACTED}"']
                done = end
        return "".join([*parts, text[done:]])

    def _scrub_named(self, names: re.Pattern[str], values: re.Pattern[str], text: str) -> str:
        parts, done = [], 0
        for name in names.finditer(text):
            if name.start() >= done and self._is_secret(name[1]) and (value := values.match(text, name.end())):
                parts += [text[done : name.end()], REDACTED]
                done = value.end()
        return "".join([*parts, text[done:]])


def _is_frame(place: Place) -> bool:
    """Whether this place is part of a line's structure, which a reader needs and which is never hidden."""
    if place[0] == "questions":
        return len(place) <= 3 or place[2:] == ("error", "code")
    if place[0] == "client":
        return len(place) <= 2
    return len(place) == 1 or place in (("error", "code"), ("params", "name"))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _longest_first(found: set[str]) -> list[str]:
    """The secrets, longest first, and each also as JSON spells it: results repeat their structured content as text."""
    secrets = {secret for secret in found if len(secret) >= SHORTEST_SECRET and secret not in _PROTOCOL_WORDS}
    return sorted(secrets | {codec.dumps_text(secret)[1:-1] for secret in secrets}, key=len, reverse=True)
