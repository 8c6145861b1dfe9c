"""Payloads as bounded text, with no credentials, answers or `requestState`. It is loaded only when needed."""

import base64
import contextlib
import fnmatch
import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

from gateway.auth.issued_tokens import issued_tokens
from gateway.auth.secret_sources import OwnHeaders, child_credentials
from gateway.config.record import SECRET_KEYS
from gateway.config.settings import Settings
from gateway.config.upstream import UpstreamSettings
from gateway.exchange.call import Call
from gateway.exchange.clock import Clock
from gateway.exchange.outcome import Outcome
from gateway.telemetry.echoes import values_in
from gateway.wire import codec, mcp
from gateway.wire.codec import Json

HIDDEN = "[hidden]"
AFTER_ANSWER = "[not kept: it may repeat an answer]"
_CUT = "… [cut: console.max_payload_bytes]"
_ALWAYS_HIDDEN = ("requestState", "inputResponses", "taskId")
# Shorter values would be found by chance in unrelated text.
_SHORTEST_SECRET = 6
_LONGEST_ERROR = 2000
_DEEPEST = 32
_IN_TEXT = (
    re.compile(r"(\b(?:Bearer|Basic) )[\w.~+/=-]{8,}"),
    # A URL's user and password, and its query and fragment.
    re.compile(r"(://)[^\s/]{1,2048}(?=@)"),
    re.compile(r"(://[^\s?#\"]{0,2048}+[?#])[^\s\"]+"),
)
# A member of JSON that is held in a string, as results repeat their structured content.
_MEMBER_IN_TEXT = re.compile(r'"([\w-]{1,64})"\s{0,8}:')


class PayloadFilter:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        keys = (*_ALWAYS_HIDDEN, *SECRET_KEYS, *settings.record.redact_keys)
        self.keeps_payloads = settings.console.payloads
        self.keeps_error_text = settings.console.error_text
        self.limit = settings.console.max_payload_bytes
        self._keys = re.compile("|".join(fnmatch.translate(_plain(key)) for key in keys))
        self._patterns = [re.compile(pattern) for pattern in settings.record.redact_patterns]
        upstreams = {name: route.upstream for name, route in settings.routes.items()}
        self._headers = {name: OwnHeaders(upstream, clock) for name, upstream in upstreams.items() if upstream.url}
        self._fixed = [settings.console.token or "", *settings.state_keys]
        self._fixed += [secret for upstream in upstreams.values() for secret in _fixed_credentials(upstream)]

    def begin(self, call: Call) -> "CallPayloads":
        return CallPayloads(self, call)

    def credentials(self, call: Call) -> set[str]:
        """A server may echo what it was sent, with or without a scheme such as `Bearer`."""
        own = self._headers[call.route].current().values() if call.route in self._headers else ()
        values = [*self._fixed, *own, *call.caller.headers.values(), *call.caller.environment.values()]
        values += issued_tokens(call.caller)
        spellings = {spelling for value in values for spelling in (value, value.rpartition(" ")[2])}
        spellings |= {json.dumps(spelling)[1:-1] for spelling in spellings}
        return {spelling for spelling in spellings if len(spelling) >= _SHORTEST_SECRET}

    def is_secret(self, name: str) -> bool:
        return self._keys.match(_plain(name[-64:])) is not None

    def scrub(self, text: str, credentials: list[str], room: int) -> str:
        # Cutting first could leave the start of a credential, or a password without the @ that marks it.
        for credential in credentials:
            text = text.replace(credential, HIDDEN)
        text, is_cut = text[: room + 4096], len(text) > room
        for pattern in _IN_TEXT:
            text = pattern.sub(rf"\1{HIDDEN}", text)
        for pattern in self._patterns:
            text = pattern.sub(HIDDEN, text)
        for member in _MEMBER_IN_TEXT.finditer(text):
            if self.is_secret(member[1]):  # its value may be of any shape, so the rest goes
                return f"{text[: member.end()][:room]} {HIDDEN}"
        return text[:room] + _CUT if is_cut else text


class CallPayloads:
    """What one call shows. A server's words after an answer are not kept at all, since no filter finds every echo."""

    def __init__(self, payloads: PayloadFilter, call: Call) -> None:
        self._payloads = payloads
        self._call = call
        self._left = payloads.limit
        self._room = 0
        self._credentials: list[str] = []
        self._is_answered = bool(call.retry) or call.method in mcp.TASK_METHODS
        # What the server must not be seen to repeat in an error.
        self._answers: list[object] = [call.retry, call.params.get("inputResponses")]
        self.request = self._text(call.params) if payloads.keeps_payloads else None

    def note_answer(self, answer: Json) -> None:
        self._is_answered = True
        if self._payloads.keeps_error_text:
            self._answers.append(answer)

    def of_server(self, value: Json) -> str | None:
        if not self._payloads.keeps_payloads:
            return None
        return AFTER_ANSWER if self._is_answered else self._text(value)

    def error_text(self, outcome: Outcome) -> str | None:
        """Why the call failed, in the server's words. None if it did not, or if the words may not be kept."""
        if not outcome.failed or (self._is_answered and not self._payloads.keeps_error_text):
            return None
        hidden = {*self._credentials, *self._payloads.credentials(self._call), *values_in(self._answers)}
        return self._payloads.scrub(outcome.failure_text, sorted(hidden, key=len, reverse=True), _LONGEST_ERROR)

    def _text(self, value: Json) -> str | None:
        """Each payload takes at most half of what is left, so that a large request leaves room for its result."""
        if not value:
            return None
        self._room = limit = self._left // 2
        self._credentials = sorted({*self._credentials, *self._payloads.credentials(self._call)}, key=len, reverse=True)
        data = json.dumps(self._cleared(value, 0), indent=2, ensure_ascii=False).encode(errors="backslashreplace")
        self._left -= min(limit, len(data))
        return data.decode() if len(data) <= limit else data[:limit].decode(errors="ignore") + _CUT

    def _cleared(self, value: Any, depth: int, *, is_schema: bool = False) -> Any:
        """Stops when the room is used up, so a large payload costs no more than a small one."""
        self._room -= 2
        if isinstance(value, str):
            text = self._payloads.scrub(value, self._credentials, max(self._room, 0))
            self._room -= len(text)
            return text
        if isinstance(value, codec.LazyObject):
            return f"[an object of {len(value.text)} bytes]"
        if isinstance(value, codec.ExactNumber) and not math.isfinite(value):
            return self._cleared(value.text, depth)
        if not isinstance(value, dict | list):
            return value
        if depth >= _DEEPEST:
            return "[nested too deeply]"
        members: list[tuple[Any, Any]] = []
        for name, item in value.items() if isinstance(value, dict) else (("", item) for item in value):
            if self._room <= 0:
                members.append((_CUT, _CUT))
                break
            shown = self._cleared(name, depth) if name else name
            # In a schema, `password` names a field and holds no value.
            if name and self._payloads.is_secret(name) and not (is_schema and _is_plain_field(item)):
                members.append((shown, HIDDEN))
            else:
                members.append((shown, self._cleared(item, depth + 1, is_schema=name == "properties")))
        return dict(members) if isinstance(value, dict) else [item for _, item in members]


def _is_plain_field(value: object) -> bool:
    return isinstance(value, dict) and "type" in value and value.keys() <= {"type", "title", "description", "format"}


def _fixed_credentials(upstream: UpstreamSettings) -> Iterator[str]:
    if upstream.url is None:
        yield from child_credentials(upstream).values()
        yield from (os.environ.get(name, "") if value is None else value for name, value in upstream.env.items())
        return
    parts = urlsplit(upstream.url)
    yield from (unquote(parameter.partition("=")[2]) for parameter in parts.query.split("&"))
    if parts.username is not None:
        user, password = unquote(parts.username), unquote(parts.password or "")
        yield password or user
        with contextlib.suppress(UnicodeEncodeError):
            yield base64.b64encode(f"{user}:{password}".encode()).decode()


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
