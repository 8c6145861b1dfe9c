"""An issuer's public keys, kept fresh through rotations and outages."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import jwt
import structlog

from gateway.auth.documents import UnavailableError, fetch_document
from gateway.auth.tls import client_context
from gateway.config.auth import JwtSettings
from gateway.config.upstream import UpstreamTlsSettings
from gateway.exchange.background import spawn
from gateway.exchange.clock import Clock
from gateway.exchange.faults import NotDelivered

log = structlog.get_logger()

# Neither tokens with made-up key ids nor an outage cause more fetches than one in this time.
PAUSE_SECONDS = 5
_CURVES = {"ES256": ("P-256",), "ES384": ("P-384",), "ES512": ("P-521",), "EdDSA": ("Ed25519", "Ed448")}
_LEAST_RSA_BITS = 2048


class KeySet:
    def __init__(self, settings: JwtSettings, clock: Clock, on_change: Callable[[], object]) -> None:
        self._settings = settings
        self._clock = clock
        self._on_change = on_change
        trust = UpstreamTlsSettings(ca_file=settings.ca_file) if settings.ca_file else None
        self._tls = client_context("auth.jwt", trust, clock)
        self._published: list[Any] = []
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = self._paused_until = -math.inf
        self._is_failing = False
        self._fetching: asyncio.Task[None] | None = None

    @property
    def is_fresh(self) -> bool:
        return self._clock.now() - self._fetched_at < self._settings.refresh

    def matching(self, algorithm: str, key_id: object) -> list[jwt.PyJWK]:
        return [key for key in self._keys if key.algorithm_name == algorithm and key_id in (None, key.key_id)]

    async def freshen(self) -> None:
        """Requests wait for the issuer only if the keys are far too old, as after a quiet night."""
        settings, now = self._settings, self._clock.now()
        age = now - self._fetched_at
        if not self._is_failing or now >= self._paused_until:
            self._start_fetch()
        if self._fetching and (age >= settings.max_stale or (age >= 2 * settings.refresh and not self._is_failing)):
            await asyncio.wait([self._fetching])
        if self._clock.now() - self._fetched_at >= settings.max_stale:
            raise _unavailable()

    async def look_again(self) -> None:
        """For a token that no known key has signed. In an outage it may be good, so it must not get a 401."""
        if (now := self._clock.now()) >= self._paused_until:
            self._paused_until = now + PAUSE_SECONDS
            self._start_fetch()
        if self._fetching is not None:
            await asyncio.wait([self._fetching])
        if self._is_failing:
            raise _unavailable()

    def _start_fetch(self) -> None:
        if self._fetching is None:
            self._fetching = spawn(self._fetch())

    async def _fetch(self) -> None:
        try:
            document = await fetch_document(self._settings.jwks_url or await self._discover(), self._tls)
            published = (document or {}).get("keys")
            if not isinstance(published, list):
                raise UnavailableError("there is no key set at its address")
        except UnavailableError as error:
            self._is_failing, self._paused_until = True, self._clock.now() + PAUSE_SECONDS
            log.warning("jwks_unavailable", issuer=self._settings.issuer, error=str(error))
            return
        finally:
            self._fetching = None
        self._is_failing, self._fetched_at = False, self._clock.now()
        if published != self._published:
            self._published = published
            self._keys = [key for entry in published for key in _usable(entry, self._settings.algorithms)]
            self._on_change()
            if not self._keys:
                log.warning("jwks_unusable", issuer=self._settings.issuer, error="No key suits auth.jwt.algorithms.")

    async def _discover(self) -> str:
        issuer = self._settings.issuer
        parts = urlsplit(issuer)
        origin, path = f"{parts.scheme}://{parts.netloc}", parts.path.rstrip("/")
        for url in (
            f"{origin}/.well-known/oauth-authorization-server{path}",
            f"{origin}{path}/.well-known/openid-configuration",
        ):
            metadata = await fetch_document(url, self._tls) or {}
            if metadata.get("issuer") == issuer and isinstance(found := metadata.get("jwks_uri"), str):
                with contextlib.suppress(ValueError):
                    if self._settings.may_fetch(found):
                        return found
                raise UnavailableError("its jwks_uri is not an https:// URL")
        raise UnavailableError("it has no metadata with exactly this issuer and a jwks_uri; set auth.jwt.jwks_url")

    async def close(self) -> None:
        if (fetching := self._fetching) is not None:
            fetching.cancel()
            await asyncio.wait([fetching])


def _usable(entry: Any, algorithms: list[str]) -> list[jwt.PyJWK]:
    """The published key, once for each pinned algorithm that it may verify. A broken one spoils no other."""
    if not isinstance(entry, dict) or entry.get("use", "sig") != "sig" or "d" in entry:
        return []
    keys = []
    for algorithm in algorithms:
        curves = _CURVES.get(algorithm)
        fits = entry.get("crv") in curves if curves else entry.get("kty") == "RSA"
        if fits and entry.get("alg", algorithm) == algorithm:
            with contextlib.suppress(jwt.PyJWTError, KeyError, TypeError, ValueError):
                key = jwt.PyJWK(entry, algorithm)
                if curves or key.key.key_size >= _LEAST_RSA_BITS:
                    keys.append(key)
    return keys


def _unavailable() -> NotDelivered:
    return NotDelivered(
        "jwks_unavailable",
        "The token cannot be checked, because the gateway cannot fetch its issuer's keys. Try again shortly.",
        status=503,
        headers={"Retry-After": str(PAUSE_SECONDS)},
    )
