"""The credentials that a server is given, and so may echo."""

import base64
import contextlib
import os
import re
from collections import deque
from collections.abc import Iterator
from urllib.parse import parse_qsl, unquote, urlsplit

from gateway.auth.issued_tokens import issued_tokens
from gateway.auth.secret_sources import read_secret
from gateway.config.changes import ServersSeen
from gateway.config.settings import Settings
from gateway.config.upstream import CredentialSettings, UpstreamSettings
from gateway.config.values import ConfigError
from gateway.core.exchange.call import Caller
from gateway.telemetry.redaction.secrets import spellings

_NAMES_CREDENTIAL = re.compile("auth|token|secret|key|pass|cookie|credential|(^|_)pat$", re.IGNORECASE)
# A file's earlier secret stays in use for a moment, and in a long call for longer.
_VERSIONS_KEPT = 4


def credentials_of(caller: Caller) -> Iterator[str]:
    for value in (*caller.crossing_values, *issued_tokens(caller)):
        yield from spellings(value)


def own_credentials(settings: Settings) -> Iterator[str]:
    """What the gateway itself gives its servers, as far as a name tells a credential from a setting."""
    for route in settings.routes.values():
        for server in route.servers:
            yield from _credentials_for(server)


def _credentials_for(upstream: UpstreamSettings) -> Iterator[str]:
    url = urlsplit(upstream.url or "")
    variables = {name: os.environ.get(name) if value is None else value for name, value in upstream.env.items()}
    for name, value in (*upstream.headers.items(), *variables.items(), *parse_qsl(url.query)):
        if value and _NAMES_CREDENTIAL.search(name):
            yield value
    if url.username or url.password:
        user, password = unquote(url.username or ""), unquote(url.password or "")
        yield password or user
        yield base64.b64encode(f"{user}:{password}".encode()).decode()
    for source in upstream.credentials.values():
        yield from _secret_in(source)


class RotatingCredentials:
    """Those that may change while the gateway runs: in the files of `upstream.credentials`, or by a reload."""

    def __init__(self, settings: Settings) -> None:
        self._servers = ServersSeen(settings)
        self._fixed: set[str] = set()
        self._files: dict[str, list[tuple[CredentialSettings, deque[str]]]] = {}

    def recent(self, route: str) -> Iterator[str]:
        for server in self._servers.new_on(route):
            self._fixed.update(spelling for secret in _credentials_for(server) for spelling in spellings(secret))
            in_files = [source for source in server.credentials.values() if source.file]
            self._files.setdefault(route, []).extend((source, deque(maxlen=_VERSIONS_KEPT)) for source in in_files)
        yield from self._fixed
        for source, versions in self._files.get(route, ()):
            versions.extend([secret for secret in _secret_in(source) if secret not in versions])
            for secret in versions:
                yield from spellings(secret)


def _secret_in(source: CredentialSettings) -> list[str]:
    with contextlib.suppress(ConfigError):  # the upstream reports it
        return [read_secret("upstream.credentials", source.file, source.env)]
    return []
