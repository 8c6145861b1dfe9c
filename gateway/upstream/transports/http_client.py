"""HTTP toward one server. Every failure says whether the request may have been delivered."""

import asyncio
import base64
import contextlib
import ssl
from collections.abc import Mapping

from yarl import URL

from gateway import __version__
from gateway.auth.secret_sources import OwnHeaders
from gateway.config.settings import RouteSettings
from gateway.exchange.call import Caller
from gateway.exchange.faults import Challenge, Fault, NotDelivered, UnknownOutcome
from gateway.upstream.transports.cookies import joined_cookies
from gateway.upstream.transports.http_connection import Response
from gateway.upstream.transports.http_pool import ConnectionPool
from gateway.wire import codec, jsonrpc
from gateway.wire.lines import TooLargeError

_MAX_REDIRECTS = 3
_MAX_ERROR_TEXT = 300
_READINESS_SECONDS = 1.0
_ERROR_BODY_SECONDS = 10.0
# A modern server also sends these with the error of a tool that has run, and only the body tells.
_MAY_CARRY_OUTCOME = (400, 404)
_FRAMING_HEADERS = ("content-length", "transfer-encoding")
_CONTROLS = bytes([*range(0x09), *range(0x0A, 0x20), 0x7F])


class HttpError(Fault):
    """A status that is neither success nor a challenge."""

    def __init__(self, status: int, body: codec.Json | None, retry_after: str | None) -> None:
        self.http_status = status
        self.body = body
        self.error = jsonrpc.object_at(body, "error")
        said = f" ({str(self.error['message'])[:_MAX_ERROR_TEXT]})" if "message" in self.error else ""
        self.cause = f"the server answered HTTP {status}{said}"
        if status >= 500:
            super().__init__("outcome_unknown", UnknownOutcome(self.cause).message)
        else:
            super().__init__(
                "upstream_refused",
                f"The request was refused: {self.cause}.",
                status=status if status in (413, 429) else 502,
                headers={"Retry-After": retry_after} if retry_after else None,
            )


class HttpClient:
    def __init__(self, settings: RouteSettings, own_headers: OwnHeaders, tls: ssl.SSLContext | None = None) -> None:
        assert settings.upstream.url is not None
        self.url = url = URL(settings.upstream.url)
        self.path = url.raw_path_qs
        self.max_bytes = settings.limits.max_message_bytes
        self._own_headers = own_headers
        has_certificate = settings.upstream.tls is not None and settings.upstream.tls.cert_file is not None
        has_user_info = bool(url.user or url.password)
        self._has_own_credentials = bool(own_headers.current() or has_user_info or has_certificate)
        self._pool = ConnectionPool(url, tls, settings.timeouts.connect)
        self._defaults = {
            "host": url.host_port_subcomponent or "",
            "user-agent": f"mcp-era-gateway/{__version__}",
            "accept-encoding": "identity",  # without it, a server may choose any compression
        }
        if has_user_info:
            basic = base64.b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
            self._defaults["authorization"] = f"Basic {basic}"

    async def open(
        self, method: str, path: str, caller: Caller, headers: Mapping[str, str], body: bytes | None = None
    ) -> Response:
        """Returns a 2xx response whose body is still to be read, and which must be released."""
        own = self._own_headers.current()
        if own or caller.headers:
            headers = _merged({**caller.headers, **own}, headers)
        sent = {**self._defaults, **headers}
        if body is not None:
            sent["content-length"] = str(len(body))
        fields = _encoded(sent)
        for _ in range(_MAX_REDIRECTS + 1):
            connection = self._pool.take_idle() or await self._pool.connect()
            response = connection.send(b"".join((f"{method} {path} HTTP/1.1\r\n".encode(), fields, body or b"")))
            try:
                while not response.status:
                    if response.failure is not None:
                        raise UnknownOutcome(response.failure)
                    await response.changed()
                if response.status < 300:
                    return response
                path = await self._redirect_or_raise(response, method, path, caller)
            except BaseException:
                response.release()
                raise
            response.release()
        raise NotDelivered("upstream_refused", f"The server redirected more than {_MAX_REDIRECTS} times.")

    def resolve(self, path: str, reference: str) -> str | None:
        """The path that a reference at `path` leads to, or None if it leaves the server's origin."""
        base = URL(f"{self.url.origin()}{path}", encoded=True)
        try:
            target = base.join(URL(reference))
            same = (target.scheme, target.host, target.port) == (base.scheme, base.host, base.port)
        except ValueError:
            return None
        return target.raw_path_qs if reference and same else None

    async def _redirect_or_raise(self, response: Response, method: str, path: str, caller: Caller) -> str:
        status = response.status
        if status in (307, 308) and (target := self.resolve(path, response.header(b"location") or "")) is not None:
            return target
        if status == 303 and method == "POST":
            raise UnknownOutcome("the server answered HTTP 303, which says that the result is elsewhere")
        if status < 400:
            raise NotDelivered(
                "upstream_refused",
                f"The server redirected with HTTP {status}; only 307 and 308 within its origin are followed. "
                "Give its final URL as the upstream.",
            )
        if status in (401, 403):
            raise self._refused_credentials(response, caller)
        body = None
        try:
            async with asyncio.timeout(_ERROR_BODY_SECONDS):
                with contextlib.suppress(codec.InvalidJsonError):
                    body = codec.loads(await self.read(response))
        except (Fault, TimeoutError):
            if method == "POST" and status in _MAY_CARRY_OUTCOME:
                raise UnknownOutcome(f"the server answered HTTP {status}, and its reason could not be read") from None
        retry_after = (response.header(b"retry-after") or "").partition("\n")[0]
        raise HttpError(status, body if isinstance(body, dict) else None, retry_after)

    def _refused_credentials(self, response: Response, caller: Caller) -> NotDelivered:
        if caller.hidden_from_server or (self._has_own_credentials and not caller.headers):
            return NotDelivered(
                "upstream_credentials",
                f"The server refused the gateway's own credentials with HTTP {response.status}. "
                "The operator should check upstream.credentials and upstream.headers.",
            )
        challenge = (response.header(b"www-authenticate") or "").replace("\n", ", ")
        return Challenge(response.status, challenge, f"The server refused the request with HTTP {response.status}.")

    async def read(self, response: Response, first: bytes = b"") -> bytes:
        chunks, size = [first], len(first)
        while size <= self.max_bytes and (chunk := await response.read()):
            chunks.append(chunk)
            size += len(chunk)
        if size > self.max_bytes:
            raise too_large(self.max_bytes)
        return b"".join(chunks)

    async def is_reachable(self) -> bool:
        try:
            async with asyncio.timeout(_READINESS_SECONDS):
                _, writer = await asyncio.open_connection(self.url.raw_host, self.url.port)
        except (OSError, UnicodeError):
            return False
        writer.close()
        return True

    async def close(self) -> None:
        await self._pool.close()


def _merged(given: dict[str, str], protocol: Mapping[str, str]) -> dict[str, str]:
    """`given` has the caller's and the operator's headers, in lower case. They give way to the protocol's."""
    cookie = given.get("cookie")
    for name in (*map(str.lower, protocol), *_FRAMING_HEADERS):
        given.pop(name, None)
    given.update(protocol)
    if cookie and "cookie" in protocol:  # a load balancer's cookie must not displace the one that signs in
        given["cookie"] = joined_cookies(cookie, protocol["cookie"])
    return given


def _encoded(headers: Mapping[str, str]) -> bytes:
    """With the empty line that ends them."""
    try:
        fields = ("\r\n".join(map(": ".join, headers.items())) + "\r\n\r\n").encode(errors="surrogateescape")
    except UnicodeEncodeError:
        pass
    else:
        if len(fields) - len(fields.translate(None, _CONTROLS)) == 2 * len(headers) + 2:  # only the ends of lines
            return fields
    raise NotDelivered("illegal_header", "A header for the server holds illegal characters.")


def too_large(limit: int) -> Fault:
    return Fault("message_too_large", f"The server's reply was dropped: {TooLargeError(limit)}.")
