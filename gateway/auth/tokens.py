"""Verifies bearer tokens that are JWTs, and reads their claims, which every issuer names in its own way."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from gateway.auth.api_keys import digest
from gateway.auth.challenges import bearer_challenge, bearer_token
from gateway.auth.jwks import KeySet, SignedToken
from gateway.config.auth import JwtSettings
from gateway.core.clock import Clock
from gateway.core.exchange.call import Caller
from gateway.core.exchange.faults import Challenge, ExpiredToken
from gateway.core.kept import drop_oldest

_SPACE_SEPARATED = ("scope", "scp")

MAX_REMEMBERED = 10_000
_IDENTITY_CLAIMS = ("sub", "oid", "uid", "email", "upn", "preferred_username")


def claim_at(claims: Mapping[str, Any], path: str) -> Any:
    """A dot leads into an object, but names hold dots too, as in `kubernetes.io.namespace`."""
    if path in claims:
        return claims[path]
    for name, inner in claims.items():
        if isinstance(inner, dict) and path.startswith(f"{name}."):
            found = claim_at(inner, path.removeprefix(f"{name}."))
            if found is not None:
                return found
    return None


def values_of(claims: Mapping[str, Any], path: str) -> list[str]:
    """Only scopes are split at spaces: a member of "Former admins" must not count as one of "admins"."""
    found = claim_at(claims, path)
    if isinstance(found, str):
        return found.split() if path in _SPACE_SEPARATED else [found]
    return [item for item in found if isinstance(item, str)] if isinstance(found, list) else []


def identity_in(claims: Mapping[str, Any]) -> dict[str, str]:
    return {name: claims[name] for name in _IDENTITY_CLAIMS if isinstance(claims.get(name), str) and claims[name]}


def scopes_in(claims: Mapping[str, Any], settings: JwtSettings) -> frozenset[str]:
    paths = settings.scope_claims or ["scope" if "scope" in claims else "scp"]
    scopes = {scope for path in paths for scope in values_of(claims, path)}
    for path, grants in settings.grants.items():
        for value in values_of(claims, path):
            scopes.update(grants.get(value, ()))
    return frozenset(scopes)


class TokenVerifier:
    """Identifies callers by a JWT's signature and claims."""

    def __init__(self, settings: JwtSettings, audiences: list[str], clock: Clock) -> None:
        self._settings = settings
        self._audiences = audiences
        self._clock = clock
        self._needed = " ".join(settings.required_scopes)
        # Tokens that were verified, each with the time at which it expires.
        self._remembered: OrderedDict[str, tuple[Caller, float]] = OrderedDict()
        self._keys = KeySet(settings, clock, self._remembered.clear)

    async def identify(self, headers: Mapping[str, str]) -> Caller:
        if not (token := bearer_token(headers)):
            raise bearer_challenge(401, "Sign in, and send the token as Authorization: Bearer.", scope=self._needed)
        if not self._keys.is_fresh:
            await self._keys.freshen()
        known = self._remembered.get(token)
        if known is None or self._clock.wall() >= known[1]:
            known = self._remembered[token] = await self._verify(token)
            drop_oldest(self._remembered, keep=MAX_REMEMBERED)
        return known[0]

    async def _verify(self, token: str) -> tuple[Caller, float]:
        settings = self._settings
        try:
            signed = SignedToken(token)
        except ValueError:
            raise self._invalid("it is not a JWT") from None
        claims = signed.claims
        if signed.header["alg"] not in settings.algorithms:
            raise self._invalid("its algorithm is not in auth.jwt.algorithms")
        if claims.get("iss") != settings.issuer:
            raise self._invalid("its issuer is not auth.jwt.issuer")
        if not signed.is_signed_by(self._keys.keys):
            await self._keys.look_again()
            if not signed.is_signed_by(self._keys.keys):
                raise self._invalid("no key of the issuer has signed it")
        good_until = self._check_times(claims)
        if not (audiences := values_of(claims, settings.audience_claim)):
            raise self._invalid(f"it names no audience in {settings.audience_claim} (auth.jwt.audience_claim)")
        if set(audiences).isdisjoint(self._audiences):
            raise self._invalid(f"its audience is not {self._audiences[0]}")
        subject = claim_at(claims, settings.subject_claim)
        if not isinstance(subject, str) or not subject:
            raise self._invalid(f"it names no subject in {settings.subject_claim} (auth.jwt.subject_claim)")
        scopes = scopes_in(claims, settings)
        if not scopes.issuperset(settings.required_scopes):
            cause = f"The token needs the scopes {self._needed}."
            raise bearer_challenge(403, cause, error="insufficient_scope", scope=self._needed)
        caller_id = f"jwt:{digest(settings.issuer, subject)}"
        return Caller(caller_id, verified=True, scopes=scopes, name=subject, identity=identity_in(claims)), good_until

    def _check_times(self, claims: Mapping[str, Any]) -> float:
        now, leeway = self._clock.wall(), self._settings.leeway
        expires, starts = _time(claims.get("exp")), _time(claims.get("nbf", 0))
        if expires is None or starts is None:
            raise self._invalid("its exp is missing, or its times are not numbers")
        if now >= expires + leeway:
            refusal = self._invalid("it has expired")
            raise ExpiredToken(refusal.status, (refusal.headers or {}).get("WWW-Authenticate"), refusal.message)
        if now < starts - leeway:
            raise self._invalid("it is not valid yet")
        return expires + leeway

    def _invalid(self, cause: str) -> Challenge:
        message = f"The token was refused: {cause}."
        return bearer_challenge(401, message, error="invalid_token", error_description=message, scope=self._needed)

    async def close(self) -> None:
        await self._keys.close()


def _time(value: Any) -> float | None:
    with contextlib.suppress(OverflowError):
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    return None
