"""Unpacks a compressed body a piece at a time. None is asked for, but some proxies compress all the same."""

import zlib

from gateway.exchange.faults import UnknownOutcome

PIECE_BYTES = 512 * 1024
_ANY_ZLIB_HEADER = 32 + zlib.MAX_WBITS
_READABLE = (b"gzip", b"x-gzip", b"deflate")
_UNREADABLE = (b"br", b"zstd", b"compress", b"x-compress")


class Unpacker:
    __slots__ = ("_codings", "_input", "_member", "has_more")

    def __init__(self, codings: list[bytes]) -> None:
        # Whether `unpack` may return more without new input.
        self.has_more = False
        self._codings = codings
        self._input = b""
        # A gzip body may have several members. None between them.
        self._member: zlib._Decompress | None = None

    @property
    def is_unfinished(self) -> bool:
        return self._member is not None or bool(self._input)

    def unpack(self, chunk: bytes) -> bytes:
        """At most `PIECE_BYTES`, and possibly nothing."""
        if len(self._codings) > 1 or self._codings[0] not in _READABLE:
            names = b", ".join(self._codings[:3]).decode()
            raise UnknownOutcome(f"the server's reply is compressed with {names}, which the gateway did not ask for")
        data = self._input + chunk
        if self._member is None:
            if len(data) < 2:
                self._input, self.has_more = data, False
                return b""
            self._member = zlib.decompressobj(_ANY_ZLIB_HEADER if self._has_header(data) else -zlib.MAX_WBITS)
        try:
            piece = self._member.decompress(data, PIECE_BYTES)
        except zlib.error:
            raise UnknownOutcome("the server's reply is compressed, and damaged") from None
        if self._member.eof:
            self._input, self._member = self._member.unused_data, None
            self.has_more = bool(self._input)
        else:
            self._input, self.has_more = self._member.unconsumed_tail, len(piece) == PIECE_BYTES
        return piece

    def _has_header(self, data: bytes) -> bool:
        """Some servers send `deflate` without its zlib wrapper."""
        is_zlib = data[0] & 0x0F == zlib.DEFLATED and int.from_bytes(data[:2]) % 31 == 0
        return self._codings[0] != b"deflate" or is_zlib or data.startswith(b"\x1f\x8b")


def unpacker_for(content_encoding: bytes) -> Unpacker | None:
    """Words that name no compression, such as `identity` or a mistaken `utf-8`, leave the body as it is."""
    words = content_encoding.lower().replace(b",", b" ").split()
    codings = [word for word in words if word in _READABLE or word in _UNREADABLE]
    return Unpacker(codings) if codings else None
