"""Bounded copies of payloads, with no credentials, answers or `requestState`."""

import base64
import contextlib
import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from gateway.auth.issued_tokens import issued_tokens
from gateway.auth.secret_sources import OwnHeaders, child_credentials
from gateway.config.changes import ServersSeen
from gateway.config.record import SECRET_KEYS
from gateway.config.settings import Settings
from gateway.config.upstream import UpstreamSettings
from gateway.config.values import ConfigError
from gateway.core.clock import Clock
from gateway.core.exchange.call import Caller
from gateway.core.wire import codec
from gateway.telemetry.redaction.secrets import SHORTEST_SECRET, SecretNames, spellings

HIDDEN = "[hidden]"
_ALWAYS_HIDDEN = ("requestState", "inputResponses", "taskId")
_DEEPEST = 32
_LONGEST_NUMBER = 100
_IN_TEXT = (
    re.compile(r"(\b(?:Bearer|Basic) )[\w.~+/=-]{8,}"),
    # A URL's user and password, and its query and fragment.
    re.compile(r"(://)[^\s/]{1,2048}(?=@)"),
    re.compile(r"(://[^\s?#\"]{0,2048}+[?#])[^\s\"]+"),
    # The gateway's own: sealed state, a review's key and its id, and a conversation's handle.
    re.compile(r"(meg1\.|megrk_|\breview_(?=[\w-]{28}(?![\w-]))|\bs1_(?=[\w-]{23}))[\w-]+(?:\.[\w-]+)?", re.ASCII),
)
# A member of JSON that is held in a string, as results repeat their structured content.
_MEMBER_IN_TEXT = re.compile(r'"([\w-]{1,64})"\s{0,8}:')


class PayloadFilter:
    """Knows which names, patterns and configured values are secret."""

    def __init__(self, settings: Settings, clock: Clock, cut_mark: str) -> None:
        """`cut_mark` stands where something was left out for lack of room."""
        keys = (*_ALWAYS_HIDDEN, *SECRET_KEYS, *settings.record.redact_keys)
        self.cut_mark = cut_mark
        self.is_secret = SecretNames(keys).match
        self._patterns = [re.compile(pattern) for pattern in settings.record.redact_patterns]
        self._clock = clock
        self._servers = ServersSeen(settings)
        self._headers: dict[str, list[OwnHeaders]] = {}
        self._fixed = {settings.console.token or "", *settings.state_keys}
        for route in settings.routes:
            self._learn_new_servers(route)

    def _learn_new_servers(self, route: str) -> None:
        for upstream in self._servers.new_on(route):
            with contextlib.suppress(ConfigError):  # the upstream reports it
                self._fixed.update(_fixed_credentials(upstream))
                if upstream.url:
                    self._headers.setdefault(route, []).append(OwnHeaders(upstream, self._clock))

    def credentials(self, route: str, caller: Caller) -> set[str]:
        """A server may echo what it was sent, with or without a scheme such as `Bearer`."""
        self._learn_new_servers(route)
        own = [value for headers in self._headers.get(route, ()) for value in headers.current().values()]
        values = [*self._fixed, *own, *caller.crossing_values]
        values += [*issued_tokens(caller), *(value for _, value in parse_qsl(caller.query))]
        found = {spelling for value in values for spelling in spellings(value)}
        found |= {json.dumps(spelling)[1:-1] for spelling in found}
        return {spelling for spelling in found if len(spelling) >= SHORTEST_SECRET}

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
        return text[:room] + self.cut_mark if is_cut else text


class BoundedCopy:
    """Copies one payload until about `room` characters are used, so a large one costs no more than a small one."""

    def __init__(self, payloads: PayloadFilter, credentials: list[str], room: int) -> None:
        """`credentials` are hidden wherever they stand, and must be sorted with the longest first."""
        self._payloads = payloads
        self.credentials = credentials
        self._room = room

    def of(self, value: Any, depth: int = 0, *, is_schema: bool = False) -> Any:
        self._room -= 2
        if isinstance(value, str):
            text = self._payloads.scrub(value, self.credentials, max(self._room, 0))
            self._room -= len(text)
            return text
        if isinstance(value, codec.LazyObject):
            return f"[an object of {len(value.text)} bytes]"
        if isinstance(value, codec.ExactNumber) and (not math.isfinite(value) or len(value.text) > _LONGEST_NUMBER):
            return self.of(value.text, depth)
        if not isinstance(value, dict | list):
            return value
        if depth >= _DEEPEST:
            return "[nested too deeply]"
        members: list[tuple[Any, Any]] = []
        for name, item in value.items() if isinstance(value, dict) else (("", item) for item in value):
            if self._room <= 0:
                members.append((self._payloads.cut_mark, self._payloads.cut_mark))
                break
            shown = self.of(name, depth) if name else name
            # In a schema, `password` names a field and holds no value.
            if name and self._payloads.is_secret(name) and not (is_schema and _is_plain_field(item)):
                members.append((shown, HIDDEN))
            else:
                members.append((shown, self.of(item, depth + 1, is_schema=name == "properties")))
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
