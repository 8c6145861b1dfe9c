"""Fetches the small JSON documents of OAuth: metadata and key sets."""

import ssl

import aiohttp
from yarl import URL

from gateway import __version__
from gateway.auth.proxies import proxy_for
from gateway.config.upstream import UpstreamSettings
from gateway.config.values import ConfigError
from gateway.core.network_errors import describe_os_error
from gateway.core.wire import codec

_MAX_BYTES = 2**20
_MAX_REDIRECTS = 3
_SECONDS = 5.0
# Kubernetes serves its keys under the second type only.
_HEADERS = {"Accept": "application/json, application/jwk-set+json", "User-Agent": f"mcp-era-gateway/{__version__}"}


class UnavailableError(Exception):
    """The document could not be had, and may exist all the same."""


class NoDocumentError(UnavailableError):
    """The server answered, but not with a document."""


def session_for(
    url: URL, tls: ssl.SSLContext | None, upstream: UpstreamSettings | None = None
) -> aiohttp.ClientSession:
    """For a few requests to one origin. Give headers to each request: aiohttp shows a session's to the proxy too."""
    if upstream is not None and upstream.socket and url.origin() == URL(upstream.url or "").origin():
        return aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(upstream.socket)))
    proxy = proxy_for(url, upstream.proxy if upstream else None)
    connector = aiohttp.TCPConnector(ssl=tls or True)
    return aiohttp.ClientSession(connector=connector, proxy=proxy)


async def fetch_document(
    address: str, tls: ssl.SSLContext | None, upstream: UpstreamSettings | None = None
) -> codec.Json | None:
    """None if the server has no such document."""
    try:
        return await require_document(address, tls, upstream=upstream)
    except NoDocumentError:
        return None


async def require_document(
    address: str, tls: ssl.SSLContext | None, token: str | None = None, upstream: UpstreamSettings | None = None
) -> codec.Json:
    """Redirects are followed only within the origin, so `token` never leaves it.

    `upstream` is given for the documents of a route's server, so that its proxy and its socket are used.
    """
    headers = _HEADERS | ({"Authorization": f"Bearer {token}"} if token else {})
    timeout = aiohttp.ClientTimeout(total=_SECONDS)
    try:
        url = URL(address)
        async with session_for(url, tls, upstream) as session:
            for _ in range(_MAX_REDIRECTS + 1):
                async with session.get(url, headers=headers, timeout=timeout, allow_redirects=False) as response:
                    if not 300 <= response.status < 400:
                        return await _read(response)
                    target = url.join(URL(response.headers.get("Location", "")))
                    if (target.scheme, target.host, target.port) != (url.scheme, url.host, url.port):
                        raise NoDocumentError(f"it answered HTTP {response.status}, a redirect to another origin")
                    url = target
    except TimeoutError:
        raise UnavailableError(f"no answer within {_SECONDS:g} s") from None
    except (aiohttp.ClientError, OSError, ValueError, ConfigError) as error:
        raise UnavailableError(cause_of(error)) from None
    raise NoDocumentError(f"it redirected more than {_MAX_REDIRECTS} times")


def cause_of(error: Exception) -> str:
    """aiohttp's own messages are not used, because some quote the URL with its secrets."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"its certificate was refused: {error.certificate_error}"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered HTTP {error.status}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return describe_os_error(error.os_error)
    return str(error) if isinstance(error, ConfigError) else f"the request failed with {type(error).__name__}"


async def _read(response: aiohttp.ClientResponse) -> codec.Json:
    if response.status >= 500 or response.status == 429:
        raise UnavailableError(f"it answered HTTP {response.status}")
    if response.status != 200:
        raise NoDocumentError(f"it answered HTTP {response.status}")
    body = bytearray()
    while chunk := await response.content.readany():
        body += chunk
        if len(body) > _MAX_BYTES:
            raise UnavailableError(f"the document is larger than {_MAX_BYTES} bytes")
    try:
        document = codec.loads(bytes(body))
    except codec.InvalidJsonError:
        document = None
    if not isinstance(document, dict):
        raise NoDocumentError("it answered HTTP 200, but not with a JSON object")
    return document
