"""The cookies of one upstream session. Load balancers use them to keep a session on its server."""

from gateway.upstream.transports.http_connection import Response

_MAX_COOKIES = 50


class Cookies:
    """A session talks to one origin, so domains and paths decide nothing."""

    __slots__ = ("header", "values")

    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self.header: dict[str, str] = {}

    def take(self, response: Response) -> None:
        if (lines := response.header(b"set-cookie")) is None:
            return
        for line in lines.split("\n"):
            pair, *attributes = (part.strip() for part in line.split(";"))
            name, _, value = pair.partition("=")
            if value in ("", '""') or "max-age=0" in map(str.lower, attributes):
                self.values.pop(name, None)
            elif name in self.values or len(self.values) < _MAX_COOKIES:
                self.values[name] = value
        self.restore(self.values)

    def restore(self, values: dict[str, str]) -> None:
        self.values = values
        text = "; ".join(f"{name}={value}" for name, value in self.values.items())
        self.header = {"cookie": text} if text else {}
