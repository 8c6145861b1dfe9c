"""Who may see the console."""

import base64
import hashlib
import hmac

from aiohttp import web

from gateway.process.admin.front import names_loopback

_PROXIED = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host")


class ConsoleAccess:
    def __init__(self, is_local: bool, token: str | None) -> None:
        self._is_local = is_local
        self._digest = None if token is None else _digest(token.encode(errors="surrogateescape"))

    def refusal(self, request: web.BaseRequest) -> web.Response | None:
        # A web page can point its own name at 127.0.0.1, but cannot change the Host that its browser sends.
        if self._is_local and not names_loopback(request):
            return web.Response(status=403, text="The console answers only to localhost or a loopback address.\n")
        if self._digest is None:
            if any(name in request.headers for name in _PROXIED):
                return web.Response(status=403, text="Behind a proxy, the console needs console.token.\n")
        elif not hmac.compare_digest(_digest(_presented(request.headers.get("Authorization", ""))), self._digest):
            return web.Response(
                status=401,
                text="Give console.token as the password, with any user name, or as a bearer token.\n",
                headers={"WWW-Authenticate": 'Basic realm="mcp-era-gateway console", charset="UTF-8"'},
            )
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, text="The console is read-only.\n", headers={"Allow": "GET, HEAD"})
        return None


def _presented(authorization: str) -> bytes:
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode(errors="surrogateescape")
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""


def _digest(token: bytes) -> bytes:
    """So that a comparison does not tell the token's length either."""
    return hashlib.sha256(token).digest()
