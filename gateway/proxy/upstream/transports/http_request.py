"""The path and headers of a request to a server."""

from collections.abc import Mapping
from urllib.parse import quote, urlsplit

from gateway.proxy.upstream.transports.cookies import joined_cookies

_FRAMING_HEADERS = ("content-length", "transfer-encoding")


def path_of(address: str) -> str:
    """Escapes only what a request line cannot hold. yarl would also turn `%3A` into `:`, which breaks signed URLs."""
    parts = urlsplit(address)
    path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return quote(path, safe="%/?:@!$&'()*+,;=[]", errors="surrogateescape")


def merged_headers(given: dict[str, str], protocol: Mapping[str, str]) -> dict[str, str]:
    """`given` has the caller's and the operator's headers, in lower case. They give way to the protocol's."""
    cookie = given.get("cookie")
    for name in (*map(str.lower, protocol), *_FRAMING_HEADERS):
        given.pop(name, None)
    given.update(protocol)
    if cookie and "cookie" in protocol:  # a load balancer's cookie must not displace the one that signs in
        given["cookie"] = joined_cookies(cookie, protocol["cookie"])
    return given
