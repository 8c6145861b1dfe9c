"""Keeps a request for a page from reaching anything else on the server. No I/O."""

import re
import unicodedata
from urllib.parse import unquote

_MAX_DECODINGS = 3
# A separator, a control character, or a dot segment. Some servers end a segment at `;`, or trim spaces from it.
_LEAVES_SEGMENT = re.compile(r"[/\\\x00-\x1f\x7f]|^\s*\.(\.|$|[\s;?#])")
_JSON_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})|\\(/)")
_MESSAGE = re.compile(r'"jsonrpc"\s*+:|"method"\s*+:\s*+"(initialize"|\w++/\w)')
_MESSAGE_AS_FORM = re.compile(r"(^|&)\[?jsonrpc\]?=")
_CHARSET = re.compile(r"charset\s*=\s*\"?([^\s;\"]*)", re.IGNORECASE)
_READABLE_CHARSETS = frozenset({"utf-8", "utf8", "us-ascii", "iso-8859-1"})


def is_plain_path(raw_path: str) -> bool:
    """Whether the path stays where it appears to be, however a server or a proxy before it decodes it."""
    return "//" not in raw_path and all(map(_is_plain_segment, raw_path.split("/")))


def _is_plain_segment(segment: str) -> bool:
    for _ in range(_MAX_DECODINGS):
        if _LEAVES_SEGMENT.search(segment) or "%u" in segment.lower():
            return False
        try:
            decoded = unicodedata.normalize("NFKC", unquote(segment, errors="strict"))
        except UnicodeError:  # an overlong form may stand for a dot
            return False
        if decoded == segment:
            return True
        segment = decoded
    return False


def may_be_mcp(body: bytes, content_type: str) -> bool:
    """Some servers take MCP at any path, where it would pass no rule.

    The text is searched and not parsed, because servers' parsers accept more than the gateway's: UTF-16, names in
    any case, and whatever follows the first value.
    """
    if not _READABLE_CHARSETS.issuperset(charset.lower() for charset in _CHARSET.findall(content_type)):
        return True
    text = body.replace(b"\0", b"").decode(errors="ignore")
    unescaped = _JSON_ESCAPE.sub(lambda escape: escape[2] or chr(int(escape[1], 16)), text)
    return bool(_MESSAGE.search(unescaped.casefold()) or _MESSAGE_AS_FORM.search(unquote(text)))
