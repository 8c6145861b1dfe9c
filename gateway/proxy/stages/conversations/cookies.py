"""The cookie that tells one connection of a modern client from the next."""

import re
import secrets
from collections.abc import Callable, Mapping

from gateway.core.exchange.call import Caller
from gateway.core.exchange.reply import Endpoint, ForwardingReply, Incoming, Reply
from gateway.core.wire import codec, mcp

COOKIE_NAME = "mcp-era-gateway-conversation"
# The version, the replica that set it, and 128 random bits.
_VALUE = re.compile(r"1\.([\w-]{1,32})\.[\w-]{22}", re.ASCII)


def split_cookies(header: str) -> tuple[str | None, str]:
    """Returns the gateway's own cookie if it is well formed, and a header of the others."""
    own, others = None, []
    for pair in map(str.strip, header.split(";")):
        name, _, value = pair.partition("=")
        if name != COOKIE_NAME:
            others.append(pair)
        elif own is None and _VALUE.fullmatch(value):  # the one with the longest path comes first
            own = value
    return own, "; ".join(others)


def replica_that_set_cookie(caller: Caller) -> str | None:
    found = _VALUE.fullmatch((caller.conversation_sign or "").removeprefix("cookie:"))
    return found[1] if found else None


class CookieSetter:
    """An endpoint in front of another. It sets the cookie on `server/discover`, and on no other response.

    A client that skips discovery would otherwise change sessions after its first call.
    """

    def __init__(self, inner: Endpoint, replica: str, is_needed: Callable[[], bool], *, has_tls: bool) -> None:
        """`is_needed` is asked once the response is there, because only then is the server's era known."""
        self._inner = inner
        self._replica = replica
        self._is_needed = is_needed
        self._has_tls = has_tls

    def handle(self, incoming: Incoming, reply: Reply) -> None:
        is_discovery = isinstance(incoming.message, dict) and incoming.message.get("method") == mcp.DISCOVER
        if is_discovery and incoming.headers is not None and incoming.caller.conversation_sign is None:
            # With no path, a client scopes it to the address that it used, whatever a proxy makes of that.
            cookie = f"{COOKIE_NAME}=1.{self._replica}.{secrets.token_urlsafe(16)}; HttpOnly; SameSite=Strict"
            if self._has_tls or incoming.headers.get("X-Forwarded-Proto") == "https":
                cookie += "; Secure"
            reply = _ReplyWithCookie(reply, cookie, self._is_needed)
        self._inner.handle(incoming, reply)


class _ReplyWithCookie(ForwardingReply):
    def __init__(self, inner: Reply, cookie: str, is_needed: Callable[[], bool]) -> None:
        super().__init__(inner)
        self._cookie = cookie
        self._is_needed = is_needed

    def finish(
        self,
        data: bytes | None,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
        event_id: str | None = None,
    ) -> None:
        if status == 200 and data is not None and self._is_needed() and "result" in codec.loads(data):
            headers = {**(headers or {}), "Set-Cookie": self._cookie}
        super().finish(data, status, headers, event_id)
