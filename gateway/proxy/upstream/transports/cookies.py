"""The cookies of one upstream session. Load balancers use them to keep a session on its server."""

import time
from http.cookiejar import parse_ns_headers  # type: ignore[attr-defined]
from typing import Any

from gateway.auth.secret_sources import SeenSecrets
from gateway.core.exchange.call import Caller
from gateway.proxy.upstream.transports.http_response import Response

_MAX_COOKIES = 50


class Cookies:
    """A session talks to one origin, so domains and paths decide nothing."""

    __slots__ = ("header", "values")

    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self.header: dict[str, str] = {}

    def take(self, response: Response, caller: Caller, seen: SeenSecrets) -> None:
        if "Set-Cookie" not in response.headers:
            return
        for (name, value), *attributes in parse_ns_headers(response.headers.getall("Set-Cookie")):
            value = value or ""
            if not (name + value).isprintable():
                continue  # it could not be sent back
            if value in ("", '""') or _has_expired(dict(attributes)):
                self.values.pop(name, None)
            elif name in self.values or len(self.values) < _MAX_COOKIES:
                self.values[name] = value
                seen.note_callers_token(caller, value.strip('"'), is_cookie=True)
        self.restore(self.values)

    def restore(self, values: dict[str, str]) -> None:
        self.values = values
        text = "; ".join(f"{name}={value}" for name, value in self.values.items())
        self.header = {"cookie": text} if text else {}


def _has_expired(attributes: dict[str, Any]) -> bool:
    """`Max-Age` beats `Expires`, and either is ignored where it cannot be read."""
    try:
        return int(attributes["max-age"]) <= 0
    except (KeyError, TypeError, ValueError):
        return attributes.get("expires") is not None and attributes["expires"] <= time.time()


def joined_cookies(given: str, session: str) -> str:
    """Two `Cookie` headers as one. Of two cookies with one name, the session's is the newer."""
    names = {pair.partition("=")[0] for pair in session.split("; ")}
    kept = [pair for pair in map(str.strip, given.split(";")) if pair and pair.partition("=")[0] not in names]
    return "; ".join([*kept, session])
