"""HTTP toward one server. Every failure says whether the request may have been delivered."""

import asyncio
import contextlib
import ssl
from collections.abc import Mapping

import aiohttp
from yarl import URL

from gateway import __version__
from gateway.auth.secret_sources import OwnHeaders
from gateway.config.settings import RouteSettings
from gateway.exchange.call import Caller
from gateway.exchange.faults import Challenge, Fault, NotDelivered, UnknownOutcome
from gateway.wire import codec, jsonrpc
from gateway.wire.lines import TooLargeError

Response = aiohttp.ClientResponse

_MAX_REDIRECTS = 3
_MAX_HEADER_BYTES = 64 * 1024
_MAX_ERROR_TEXT = 300
# Below the two seconds after which the most impatient common servers drop an idle connection. A request that races
# with that drop has an unknown outcome, and cannot be sent again.
_IDLE_CONNECTION_SECONDS = 1.5
_READINESS_SECONDS = 1.0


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
        self.url = URL(settings.upstream.url)
        self.max_bytes = settings.limits.max_message_bytes
        self._own_headers = own_headers
        has_certificate = settings.upstream.tls is not None and settings.upstream.tls.cert_file is not None
        self._has_own_credentials = bool(own_headers.current() or self.url.user or has_certificate)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_CONNECTION_SECONDS, ssl=tls or True),
            timeout=aiohttp.ClientTimeout(total=None, connect=settings.timeouts.connect),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": f"mcp-era-gateway/{__version__}"},
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )

    @property
    def place(self) -> str:
        """The server's address, without the parts that can hold secrets."""
        return str(self.url.with_user(None).origin())

    async def open(
        self, method: str, url: URL, caller: Caller, headers: Mapping[str, str], body: bytes | None = None
    ) -> Response:
        """Returns a 2xx response whose body is still to be read, and must be released."""
        sent = {**caller.headers, **self._own_headers.current(), **headers}
        for _ in range(_MAX_REDIRECTS + 1):
            response = await self._send(method, url, sent, body)
            if response.status < 300:
                return response
            try:
                url = await self._redirect_or_raise(response, url, caller)
            finally:
                response.release()
        raise NotDelivered("upstream_refused", f"The server redirected more than {_MAX_REDIRECTS} times.")

    async def _send(self, method: str, url: URL, headers: Mapping[str, str], body: bytes | None) -> Response:
        try:
            return await self._session.request(method, url, headers=headers, data=body, allow_redirects=False)
        except aiohttp.ConnectionTimeoutError:
            raise self._unreachable("no connection within timeouts.connect") from None
        except aiohttp.ClientConnectorCertificateError as error:
            raise self._unreachable(f"its certificate was refused: {error.certificate_error}") from None
        except aiohttp.ClientConnectorError as error:
            refused = isinstance(error.os_error, ConnectionRefusedError)
            raise self._unreachable("connection refused" if refused else str(error.os_error)) from None
        except aiohttp.ClientResponseError:
            raise UnknownOutcome("the server's reply was not HTTP") from None
        except (aiohttp.ClientError, OSError):
            raise UnknownOutcome("the server closed the connection without a response") from None
        except ValueError:
            raise NotDelivered("illegal_header", "A header for the server holds illegal characters.") from None

    def _unreachable(self, cause: str) -> NotDelivered:
        return NotDelivered(
            "upstream_unreachable", f"Cannot reach the server at {self.place}: {cause}. Check that it is running."
        )

    async def _redirect_or_raise(self, response: Response, url: URL, caller: Caller) -> URL:
        status = response.status
        if status in (307, 308) and (target := same_origin(url, response.headers.get("Location", ""))) is not None:
            return target
        if status < 400:
            raise NotDelivered(
                "upstream_refused",
                f"The server redirected with HTTP {status}; only 307 and 308 within its origin are followed. "
                "Give its final URL as the upstream.",
            )
        if status in (401, 403):
            raise self._refused_credentials(response, caller)
        body = None
        with contextlib.suppress(Fault, codec.InvalidJsonError):
            body = codec.loads(await self.read(response))
        raise HttpError(status, body if isinstance(body, dict) else None, response.headers.get("Retry-After"))

    def _refused_credentials(self, response: Response, caller: Caller) -> NotDelivered:
        if caller.hidden_from_server or (self._has_own_credentials and not caller.headers):
            return NotDelivered(
                "upstream_credentials",
                f"The server refused the gateway's own credentials with HTTP {response.status}. "
                "The operator should check upstream.credentials and upstream.headers.",
            )
        challenge = ", ".join(response.headers.getall("WWW-Authenticate", ()))
        return Challenge(response.status, challenge, f"The server refused the request with HTTP {response.status}.")

    async def read(self, response: Response, first: bytes = b"") -> bytes:
        chunks, size = [first], len(first)
        while size <= self.max_bytes and (chunk := await read_chunk(response)):
            chunks.append(chunk)
            size += len(chunk)
        if size > self.max_bytes:
            response.close()
            raise too_large(self.max_bytes)
        return b"".join(chunks)

    async def is_reachable(self) -> bool:
        try:
            async with asyncio.timeout(_READINESS_SECONDS):
                _, writer = await asyncio.open_connection(self.url.host, self.url.port)
        except OSError:
            return False
        writer.close()
        return True

    async def close(self) -> None:
        await self._session.close()


class StreamCut(UnknownOutcome):
    def __init__(self) -> None:
        super().__init__("the server's stream ended without a response")


async def read_chunk(response: Response) -> bytes:
    """Empty at the end of the body."""
    try:
        return await response.content.readany()
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
        raise StreamCut from None


def too_large(limit: int) -> Fault:
    return Fault("message_too_large", f"The server's reply was dropped: {TooLargeError(limit)}.")


def same_origin(base: URL, reference: str) -> URL | None:
    try:
        target = base.join(URL(reference))
        same = (target.scheme, target.host, target.port) == (base.scheme, base.host, base.port)
    except ValueError:
        return None
    return target if reference and same else None
