"""The cookies of one upstream session. Load balancers use them to keep a session on its server."""

import re

from gateway.proxy.upstream.transports.http_response import Response

_MAX_COOKIES = 50
_EXPIRED = re.compile(r";\s*max-age\s*=\s*(-\d+|0+)\s*(;|$)", re.IGNORECASE)


class Cookies:
    """A session talks to one origin, so domains and paths decide nothing."""

    __slots__ = ("header", "values")

    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self.header: dict[str, str] = {}

    def take(self, response: Response) -> None:
        if "Set-Cookie" not in response.headers:
            return
        for line in response.headers.getall("Set-Cookie"):
            name, _, value = map(str.strip, line.partition(";")[0].partition("="))
            if not (name + value).isprintable():
                continue  # it could not be sent back
            if value in ("", '""') or _EXPIRED.search(line):
                self.values.pop(name, None)
            elif name in self.values or len(self.values) < _MAX_COOKIES:
                self.values[name] = value
        self.restore(self.values)

    def restore(self, values: dict[str, str]) -> None:
        self.values = values
        text = "; ".join(f"{name}={value}" for name, value in self.values.items())
        self.header = {"cookie": text} if text else {}


def joined_cookies(given: str, session: str) -> str:
    """Two `Cookie` headers as one. Of two cookies with one name, the session's is the newer."""
    names = {pair.partition("=")[0] for pair in session.split("; ")}
    kept = [pair for pair in map(str.strip, given.split(";")) if pair and pair.partition("=")[0] not in names]
    return "; ".join([*kept, session])
