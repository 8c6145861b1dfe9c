"""Seals what must pass through other hands and come back unread and unchanged.

A token is `meg1.KEY_ID.BODY`. BODY is a 12-byte nonce and the AES-256-GCM-SIV ciphertext, in unpadded base64url.
The header and the token's purpose are the associated data.
"""

import base64
import hashlib
import os
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV

VERSION = "meg1"
KEY_BYTES = 32
_NONCE_BYTES = 12


class BrokenSealError(ValueError):
    """The token was changed, or was sealed for another purpose."""


class UnknownKeyError(BrokenSealError):
    """None of the keys sealed the token."""


def looks_sealed(token: str) -> bool:
    return token.startswith(VERSION + ".")


def new_key() -> bytes:
    return os.urandom(KEY_BYTES)


def _encode(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()


class Sealer:
    """Encrypts and authenticates tokens. It seals with the first key, and opens with any."""

    def __init__(self, keys: Sequence[bytes]) -> None:
        self._ciphers = {f"{VERSION}.{hashlib.sha256(b'key id' + key).hexdigest()[:8]}": AESGCMSIV(key) for key in keys}
        self._header = next(iter(self._ciphers))

    def seal(self, purpose: str, plain: bytes) -> str:
        nonce = os.urandom(_NONCE_BYTES)
        sealed = self._ciphers[self._header].encrypt(nonce, plain, f"{self._header}.{purpose}".encode())
        return f"{self._header}.{_encode(nonce + sealed)}"

    def open(self, purpose: str, token: str) -> bytes:
        header, _, body = token.rpartition(".")
        if (cipher := self._ciphers.get(header)) is None:
            raise UnknownKeyError if len(header) == len(self._header) else BrokenSealError
        try:
            raw = base64.b64decode(body.replace("-", "+").replace("_", "/") + "==")
            plain = cipher.decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], f"{header}.{purpose}".encode())
        except (ValueError, InvalidTag):
            raise BrokenSealError from None
        if _encode(raw) != body:  # base64 decoders pass over stray characters and spare bits
            raise BrokenSealError
        return plain
