"""Reads JWTs, and checks their signatures against the keys that an issuer publishes."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

from joserfc import jwk, jws
from joserfc.errors import JoseError
from joserfc.jwa import JWSAlgModel

from gateway.core.wire.codec import Json

_CURVES = {"ES256": ("P-256",), "ES384": ("P-384",), "ES512": ("P-521",), "EdDSA": ("Ed25519", "Ed448")}
_KEY_MATERIAL = ("kty", "crv", "x", "y", "n", "e")
_LEAST_RSA_BITS = 2048
_MALFORMED = (JoseError, KeyError, TypeError, ValueError, RecursionError)


class _Registry(jws.JWSRegistry):
    # A header may hold a chain of certificates, and the library's own limit is 512 bytes.
    max_header_length = max_signature_length = 2**16

    def get_alg(self, name: str) -> JWSAlgModel:
        """The library warns that RFC 9864 retires the name `EdDSA`, but the issuer chooses it, not the operator."""
        return self.algorithms[name]


_REGISTRY = _Registry(strict_check_header=False)


class SignedToken:
    """Nothing in it can be trusted until `is_signed_by` says so. Raises `ValueError` for text that is no JWT."""

    def __init__(self, text: str) -> None:
        try:
            self._parts = jws.extract_compact(text.encode(), registry=_REGISTRY)
            self.claims: Json = json.loads(self._parts.payload)
        except _MALFORMED:
            raise ValueError from None
        self.header = self._parts.protected
        if not isinstance(self.header, dict) or not isinstance(self.claims, dict):
            raise ValueError

    def is_signed_by(self, keys: Iterable[jwk.Key]) -> bool:
        for key in keys:
            if key.alg == self.header["alg"] and self.header.get("kid") in (None, key.kid):
                with contextlib.suppress(*_MALFORMED):
                    if jws.validate_compact(self._parts, key, registry=_REGISTRY):
                        return True
        return False


def usable_keys(published: Iterable[Any], algorithms: Iterable[str]) -> list[jwk.Key]:
    """Each published key, once for each of the algorithms that it may verify. A broken one spoils no other."""
    keys = []
    for entry in published:
        if not isinstance(entry, dict) or entry.get("use", "sig") != "sig" or "d" in entry:
            continue
        material = {name: entry[name] for name in (*_KEY_MATERIAL, "kid") if entry.get(name) is not None}
        for algorithm in algorithms:
            curves = _CURVES.get(algorithm)
            fits = entry.get("crv") in curves if curves else entry.get("kty") == "RSA"
            if fits and entry.get("alg", algorithm) == algorithm:
                with contextlib.suppress(*_MALFORMED):
                    key = jwk.import_key(material | {"alg": algorithm})
                    if not isinstance(key, jwk.RSAKey) or key.public_key.key_size >= _LEAST_RSA_BITS:
                        keys.append(key)
    return keys
