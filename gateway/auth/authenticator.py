"""Tells callers apart by their credentials."""

import hashlib
import secrets
from collections.abc import Mapping
from typing import Protocol

from gateway.config.settings import Settings
from gateway.config.values import ConfigError, is_loopback
from gateway.exchange.call import LOCAL_CALLER, Caller
from gateway.exchange.clock import Clock


class Authenticator(Protocol):
    async def identify(self, headers: Mapping[str, str]) -> Caller:
        """Raises a `Challenge` for a request that may not pass."""


class Forwarding:
    """The server checks the credentials, and their digest is the caller."""

    def __init__(self, settings: Settings, route: str) -> None:
        own = settings.routes[route]
        self._names = sorted({name.lower() for name in own.auth.forward_headers})
        self._has_http_upstream = own.upstream.url is not None
        self._anonymous = own.sessions.anonymous
        self._is_local = is_loopback(settings.listen.host) and settings.public_url is None

    async def identify(self, headers: Mapping[str, str]) -> Caller:
        forwarded = {name: headers[name] for name in self._names if name in headers}
        if forwarded:
            digest = hashlib.sha256(repr(forwarded).encode()).hexdigest()[:32]
            return Caller(f"digest:{digest}", forwarded, checked_upstream=self._has_http_upstream)
        if self._anonymous == "shared" or (self._anonymous == "auto" and self._is_local and not _was_proxied(headers)):
            return LOCAL_CALLER
        return Caller(f"stranger:{secrets.token_hex(12)}", stranger=True)


def _was_proxied(headers: Mapping[str, str]) -> bool:
    return any(name.lower().startswith(("forwarded", "x-forwarded-")) for name in headers)


def build_authenticator(settings: Settings, route: str, clock: Clock) -> Authenticator:
    own = settings.routes[route]
    if own.upstream.command and not is_loopback(settings.listen.host) and not own.auth.allow_unauthenticated:
        raise ConfigError(
            f"nothing checks credentials for a stdio server, so anyone who reaches {settings.listen} could use "
            f"{own.upstream.command[0]!r}. Listen on loopback, or waive authentication with --allow-unauthenticated."
        )
    return Forwarding(settings, route)
