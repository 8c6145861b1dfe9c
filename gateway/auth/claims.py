"""Reads a verified token's claims, which every issuer names and nests in its own way."""

from collections.abc import Mapping
from typing import Any

from gateway.config.auth import JwtSettings

_SPACE_SEPARATED = ("scope", "scp")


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


def scopes_in(claims: Mapping[str, Any], settings: JwtSettings) -> frozenset[str]:
    paths = settings.scope_claims or ["scope" if "scope" in claims else "scp"]
    scopes = {scope for path in paths for scope in values_of(claims, path)}
    for path, grants in settings.grants.items():
        for value in values_of(claims, path):
            scopes.update(grants.get(value, ()))
    return frozenset(scopes)
