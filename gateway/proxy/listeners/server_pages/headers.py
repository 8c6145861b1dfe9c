"""Which headers cross with a request for a page, and with its response. No I/O."""

import re

from multidict import CIMultiDict, MultiMapping

from gateway.auth.challenges import token_in
from gateway.config.auth import AuthSettings

# What browsers and OAuth clients send. A server may trust any other header to come from the proxy before it.
_FROM_CLIENT = re.compile(
    r"accept(-language)?|content-type|origin|referer|user-agent|cache-control|range|if-[a-z-]+|last-event-id"
    r"|access-control-request-[a-z]+|sec-fetch-[a-z]+|x-requested-with|x-[cx]srf-?token|authorization|dpop|cookie"
)
# These belong to one hop, or would let a page's script take over the gateway's own paths.
_NOT_FROM_SERVER = re.compile(
    r"connection|keep-alive|transfer-encoding|trailer|upgrade|proxy-.*|alt-svc|content-(length|encoding)"
    r"|mcp-session-id|service-worker-allowed"
)
_OWN_COOKIE = re.compile(r"\s*(__Host-|__Secure-)?mcp-(era-gateway|review)-", re.IGNORECASE)


def request_headers(given: MultiMapping[str], auth: AuthSettings) -> dict[str, str]:
    """A client's credentials for the gateway stay behind, as they do with a call."""
    listed = {name.lower() for name in auth.forward_headers}
    crossing = {
        name: ("; " if name == "cookie" else ", ").join(given.getall(name))
        for name in map(str.lower, given)
        if name in listed or _FROM_CLIENT.fullmatch(name)
    }
    if auth.mode != "forward" and any(map(token_in, given.getall("authorization", ()))):
        del crossing["authorization"]
    if auth.mode == "keys":
        crossing.pop(auth.key_header.lower(), None)
    cookies = [pair for pair in crossing.pop("cookie", "").split(";") if pair and not _OWN_COOKIE.match(pair)]
    return crossing | ({"cookie": ";".join(cookies).strip()} if cookies else {})


def response_headers(given: MultiMapping[str]) -> CIMultiDict[str]:
    return CIMultiDict(
        (name, value)
        for name, value in given.items()
        if not _NOT_FROM_SERVER.fullmatch(name.lower())
        and not (name.lower() == "set-cookie" and _OWN_COOKIE.match(value))
    )
