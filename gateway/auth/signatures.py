"""Reads JWTs, checks their signatures against the keys that an issuer publishes, and signs the gateway's own."""

import base64
import contextlib
import json
from collections.abc import Iterable
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from joserfc import jwk, jws, jwt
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


class SigningKey:
    """A private key in PEM. Raises `ValueError` for text that holds none, or an encrypted one."""

    def __init__(self, pem: str, key_id: str | None) -> None:
        try:
            private = load_pem_private_key(pem.encode(), None)
            alone = private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
            kind = jwk.ECKey if isinstance(private, EllipticCurvePrivateKey) else jwk.OKPKey
            self._key = (jwk.RSAKey if isinstance(private, RSAPrivateKey) else kind).import_key(alone)
        except (*_MALFORMED, UnsupportedAlgorithm):
            raise ValueError from None
        curve = self._key.get("crv")
        self._header = {"alg": next((name for name, curves in _CURVES.items() if curve in curves), "RS256")}
        if key_id:
            self._header["kid"] = key_id
        if "BEGIN CERTIFICATE" in pem:  # Entra knows a key by its certificate
            thumbprint = x509.load_pem_x509_certificate(pem.encode()).fingerprint(hashes.SHA256())
            self._header["x5t#S256"] = base64.urlsafe_b64encode(thumbprint).decode().rstrip("=")

    def sign(self, claims: Json) -> str:
        return jwt.encode(self._header, claims, self._key, registry=_REGISTRY)
