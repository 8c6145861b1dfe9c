"""The small requests of OAuth: for metadata, key sets and tokens. It is also where an issuer is discovered."""

import contextlib
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from yarl import URL

from gateway import __version__
from gateway.auth.proxies import proxy_for, why_unreachable
from gateway.config.upstream import UpstreamSettings
from gateway.config.values import ConfigError
from gateway.core.wire import codec

_MAX_BYTES = 2**20
_MAX_REDIRECTS = 3
_GET_SECONDS = 5.0
_POST_SECONDS = 15.0
_OAUTH_METADATA = "/.well-known/oauth-authorization-server"
_OPENID_METADATA = "/.well-known/openid-configuration"
# Kubernetes serves its keys under the second type only.
_HEADERS = {"Accept": "application/json, application/jwk-set+json", "User-Agent": f"mcp-era-gateway/{__version__}"}


class UnavailableError(Exception):
    """The document could not be had, and may exist all the same."""


class NoDocumentError(UnavailableError):
    """The server answered, but not with a document."""


class OtherIssuerError(UnavailableError):
    """The metadata gives its issuer another name than the address at which it was found."""

    def __init__(self, name: object) -> None:
        self.name = str(name)[:200]
        super().__init__(f"it names another issuer: its issuer is {self.name!r}")


async def discover_issuer(
    issuer: str,
    fetch: Callable[[str], Awaitable[codec.Json]],
    *,
    needs: str | None = None,
    only_openid: bool = False,
    alias: str | None = None,
) -> codec.Json:
    """The issuer's metadata (RFC 8414 and OpenID Connect), from the first usual place that has the member `needs`."""
    parts = urlsplit(issuer)
    origin, path = f"{parts.scheme}://{parts.netloc}", parts.path.rstrip("/")
    # With no path, `https://host` and `https://host/` are one address, and issuers mix them up.
    names = [issuer] if path else [origin, f"{origin}/"]
    names += [alias] if alias else []
    places = [] if only_openid else [_OAUTH_METADATA + path, _OPENID_METADATA + path]
    problems: dict[str, UnavailableError] = {}
    for place in dict.fromkeys([*places, path + _OPENID_METADATA]):
        try:
            metadata = await fetch(origin + place)
            if metadata.get("issuer") not in names:
                raise OtherIssuerError(metadata.get("issuer"))
            if needs is None or isinstance(metadata.get(needs), str):
                return metadata
            raise UnavailableError(f"it has no {needs}")
        except UnavailableError as error:
            problems[place] = error
    for problem in problems.values():
        if isinstance(problem, OtherIssuerError):
            raise problem
    is_absent = all(isinstance(error, NoDocumentError) for error in problems.values())
    causes = "; ".join(f"{place}: {error}" for place, error in problems.items())
    raise NoDocumentError(causes) if is_absent else UnavailableError(causes)


async def fetch_document(
    address: str, tls: ssl.SSLContext | None, upstream: UpstreamSettings | None = None, token: str | None = None
) -> codec.Json:
    """Redirects are followed only within the origin, so `token` never leaves it.

    `upstream` is given for the documents of a route's server, so that its proxy and its socket are used.
    """
    headers = _HEADERS | ({"Authorization": f"Bearer {token}"} if token else {})
    async with _session_for(address, tls, upstream, _GET_SECONDS) as session:
        url = URL(address)
        for _ in range(_MAX_REDIRECTS + 1):
            async with session.get(url, headers=headers, allow_redirects=False) as response:
                if response.status >= 500 or response.status == 429:
                    raise UnavailableError(f"it answered HTTP {response.status}")
                if response.status == 200:
                    if (document := await _object_in(response)) is None:
                        raise NoDocumentError("it answered HTTP 200, but not with a JSON object")
                    return document
                if not 300 <= response.status < 400:
                    raise NoDocumentError(f"it answered HTTP {response.status}")
                target = url.join(URL(response.headers.get("Location", "")))
                if (target.scheme, target.host, target.port) != (url.scheme, url.host, url.port):
                    raise NoDocumentError(f"it answered HTTP {response.status}, a redirect to another origin")
                url = target
    raise NoDocumentError(f"it redirected more than {_MAX_REDIRECTS} times")


async def post(
    address: str, tls: ssl.SSLContext | None, upstream: UpstreamSettings | None, headers: Mapping[str, str], **body: Any
) -> tuple[aiohttp.ClientResponse, codec.Json]:
    """Returns the response, and its JSON object or an empty one. No redirect is followed."""
    headers = {**_HEADERS, "Accept": "application/json", **headers}
    async with (
        _session_for(address, tls, upstream, _POST_SECONDS) as session,
        session.post(address, headers=headers, allow_redirects=False, **body) as response,
    ):
        return response, await _object_in(response) or {}


@contextlib.asynccontextmanager
async def _session_for(
    address: str, tls: ssl.SSLContext | None, upstream: UpstreamSettings | None, seconds: float
) -> AsyncIterator[aiohttp.ClientSession]:
    """For a few requests to one origin. Give headers to each request: aiohttp shows a session's to the proxy too."""
    try:
        url, timeout = URL(address), aiohttp.ClientTimeout(total=seconds)
        if upstream is not None and upstream.socket and url.origin() == URL(upstream.url or "").origin():
            session = aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(upstream.socket)), timeout=timeout)
        else:
            proxy = proxy_for(url, upstream.proxy if upstream else None)
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=tls or True), proxy=proxy, timeout=timeout
            )
        async with session:
            yield session
    except TimeoutError:
        raise UnavailableError(f"no answer within {seconds:g} s") from None
    except (aiohttp.ClientError, OSError, ValueError, ConfigError) as error:
        cause = str(error) if isinstance(error, ConfigError) else why_unreachable(error)
        raise UnavailableError(cause or f"the request failed with {type(error).__name__}") from None


async def _object_in(response: aiohttp.ClientResponse) -> codec.Json | None:
    if response.content_type == "text/event-stream":  # it may never end
        return None
    body = bytearray()
    while chunk := await response.content.readany():
        body += chunk
        if len(body) > _MAX_BYTES:
            raise UnavailableError(f"the document is larger than {_MAX_BYTES} bytes")
    try:
        document = codec.loads(bytes(body))
    except codec.InvalidJsonError:
        return None
    return document if isinstance(document, dict) else None
