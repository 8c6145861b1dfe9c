"""Passes a request for one of a server's own pages to it, and keeps that request from reaching anything else there."""

import asyncio
import re
import unicodedata
from collections.abc import Awaitable, Iterable
from typing import TypeVar
from urllib.parse import quote, unquote, urlsplit

from aiohttp import web
from multidict import CIMultiDict, MultiMapping

from gateway.auth.challenges import token_in
from gateway.auth.secret_sources import OwnHeaders, SeenSecrets
from gateway.auth.tls import client_context
from gateway.config.auth import AuthSettings
from gateway.config.settings import Settings
from gateway.config.upstream import UpstreamSettings, UpstreamTlsSettings, is_under
from gateway.core.clock import Clock
from gateway.core.exchange.faults import Fault, LimitFault, UnknownOutcome, invalid_request
from gateway.core.log import log
from gateway.proxy.listeners.http_io import BodyReader
from gateway.proxy.upstream.transports.http_client import HttpClient
from gateway.proxy.upstream.transports.http_response import Response

_MAX_DECODINGS = 3
# A separator, a control character, or a dot segment. Some servers end a segment at `;`, or trim spaces from it.
_LEAVES_SEGMENT = re.compile(r"[/\\\x00-\x1f\x7f]|^\s*\.(\.|$|[\s;?#])")
_JSON_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})|\\(/)")
_MESSAGE = re.compile(r'"jsonrpc"\s*+:|"method"\s*+:\s*+"(initialize"|\w++/\w)')
_MESSAGE_AS_FORM = re.compile(r"(^|&)\[?jsonrpc\]?=")
_CHARSET = re.compile(r"charset\s*=\s*\"?([^\s;\"]*)", re.IGNORECASE)
_READABLE_CHARSETS = frozenset({"utf-8", "utf8", "us-ascii", "iso-8859-1"})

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

T = TypeVar("T")

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


def is_plain_path(raw_path: str) -> bool:
    """Whether the path stays where it appears to be, however a server or a proxy before it decodes it."""
    return "//" not in raw_path and all(map(_is_plain_segment, raw_path.split("/")))


def _is_plain_segment(segment: str) -> bool:
    for _ in range(_MAX_DECODINGS):
        if _LEAVES_SEGMENT.search(segment) or "%u" in segment.lower():
            return False
        try:
            decoded = unicodedata.normalize("NFKC", unquote(segment, errors="strict"))
        except UnicodeError:  # an overlong form may stand for a dot
            return False
        if decoded == segment:
            return True
        segment = decoded
    return False


def may_be_mcp(body: bytes, content_type: str) -> bool:
    """Some servers take MCP at any path, where it would pass no rule.

    The text is searched and not parsed, because servers' parsers accept more than the gateway's: UTF-16, names in
    any case, and whatever follows the first value.
    """
    if not _READABLE_CHARSETS.issuperset(charset.lower() for charset in _CHARSET.findall(content_type)):
        return True
    text = body.replace(b"\0", b"").decode(errors="ignore")
    unescaped = _JSON_ESCAPE.sub(lambda escape: escape[2] or chr(int(escape[1], 16)), text)
    return bool(_MESSAGE.search(unescaped.casefold()) or _MESSAGE_AS_FORM.search(unquote(text)))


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


def _without_credentials(upstream: UpstreamSettings) -> UpstreamSettings:
    """Anyone may ask for a page, so it must not come with the gateway's headers or its client certificate."""
    tls = upstream.tls and UpstreamTlsSettings(ca_file=upstream.tls.ca_file)
    return UpstreamSettings.model_construct(url=upstream.url, tls=tls, proxy=upstream.proxy, socket=upstream.socket)


class ServerPages:
    """The pages of one route. The gateway checks no credentials for them, because people come there to sign in."""

    def __init__(self, settings: Settings, route: str, bodies: BodyReader, clock: Clock) -> None:
        self.route = route
        self.prefix = quote(settings.prefix_of(route))
        self._settings = own = settings.routes[route]
        self._upstream = own.upstream
        self._paths = own.upstream.pass_paths
        # Clients put a well-known name before an issuer's path (RFC 8414), where the server has it at its root.
        issuer_path = urlsplit(settings.public_base or "").path + self.prefix
        self._well_known = {path + issuer_path: path for path in self._paths if path.startswith("/.well-known/")}
        upstream = _without_credentials(own.upstream)
        tls = client_context("upstream.tls", upstream.tls, clock)
        self._client = HttpClient(
            own.model_copy(update={"upstream": upstream}), OwnHeaders(upstream, clock, SeenSecrets()), tls
        )
        self._bodies = bodies
        self._clock = clock
        self._in_flight = 0

    def is_current(self, settings: Settings) -> bool:
        is_same_server = settings.routes[self.route].upstream is self._upstream
        return is_same_server and quote(settings.prefix_of(self.route)) == self.prefix

    def server_path(self, raw_path: str) -> str | None:
        """None unless the path is one of these pages."""
        if raw_path in self._well_known:
            return self._well_known[raw_path]
        path = raw_path.removeprefix(self.prefix)
        return path if is_under(raw_path, self.prefix) and self._is_listed(path) and is_plain_path(path) else None

    def _is_listed(self, path: str) -> bool:
        return any(is_under(path, listed) for listed in self._paths)

    async def serve(self, request: web.BaseRequest, path: str, base: str) -> web.StreamResponse:
        """`base` is the gateway's address as clients know it."""
        if request.method not in _METHODS:
            raise invalid_request(f"A server's page takes {', '.join(_METHODS)}.", status=405)
        if self._in_flight >= self._settings.limits.max_calls:
            raise LimitFault("call_limit", "Too many pages are loading (limits.max_calls). Try again.", status=503)
        self._in_flight += 1
        try:
            response = await self._ask_server(request, path, base)
            try:
                return await self._pass_back(request, response, path, base)
            finally:
                response.release()
        finally:
            self._in_flight -= 1

    async def _ask_server(self, request: web.BaseRequest, path: str, base: str) -> Response:
        body = await self._bodies.read_bytes(request, self._settings.limits)
        headers, public = request_headers(request.headers, self._settings.auth), urlsplit(base)
        if body and may_be_mcp(body, headers.get("content-type", "")):
            cause = "A server's page takes no MCP message, and only UTF-8 (upstream.pass_paths). Use the MCP endpoint."
            raise invalid_request(cause, status=403)
        headers |= {"x-forwarded-host": public.netloc, "x-forwarded-proto": public.scheme}
        headers |= {"accept-encoding": "identity"}
        query = request.rel_url.raw_query_string
        target = f"{path}?{query}" if query else path
        return await self._unless_silent(self._client.send(request.method, target, headers, body or None))

    async def _pass_back(self, request: web.BaseRequest, given: Response, path: str, base: str) -> web.StreamResponse:
        headers = response_headers(given.headers)
        if "Location" in headers:
            headers["Location"] = self._public_location(headers["Location"], path, base)
        # The rest of the path and the query may hold a code or a link that grants something.
        listed = next(listed for listed in self._paths if is_under(path, listed))
        log.info("server_page", route=self.route, method=request.method, path=listed, status=given.status)
        response = web.StreamResponse(status=given.status, headers=headers)
        try:
            await response.prepare(request)
            while chunk := await self._unless_silent(given.read()):
                await response.write(chunk)
        except (Fault, ConnectionError):
            if request.transport is not None:
                request.transport.abort()  # so that half a page does not pass for the whole
        return response

    def _public_location(self, location: str, path: str, base: str) -> str:
        """The server may name its own address, which clients cannot reach."""
        target = self._client.resolve(path, location)
        if target is None or not self._is_listed(target.partition("?")[0]):
            return location
        _, hash_sign, fragment = location.partition("#")
        return f"{base}{self.prefix}{target}{hash_sign}{fragment}"

    async def _unless_silent(self, step: Awaitable[T]) -> T:
        limit, task = self._settings.timeouts.silence, asyncio.ensure_future(step)
        try:
            if await self._clock.wait(limit, task):
                return task.result()
        finally:
            task.cancel()
        raise UnknownOutcome(f"the server's page was silent for {limit:g} s (timeouts.silence)")

    async def close(self) -> None:
        await self._client.close()


class ServerPagesFront:
    """Finds the route whose server has a page."""

    def __init__(self, bodies: BodyReader, clock: Clock) -> None:
        self._bodies = bodies
        self._clock = clock
        self._routes: list[ServerPages] = []

    def follow(self, settings: Settings, routes: Iterable[str]) -> list[ServerPages]:
        """Serves the pages of these routes, as the settings are now. Returns those that it no longer uses."""
        names = [name for name in routes if settings.routes[name].upstream.pass_paths]
        names.sort(key=lambda name: len(settings.prefix_of(name)), reverse=True)
        earlier = self._routes
        kept = {pages.route: pages for pages in earlier if pages.is_current(settings)}
        self._routes = [kept.get(name) or ServerPages(settings, name, self._bodies, self._clock) for name in names]
        return [pages for pages in earlier if pages not in self._routes]

    def find(self, raw_path: str) -> tuple[ServerPages, str] | None:
        """The route's pages, and the path at its server."""
        return next(((pages, path) for pages in self._routes if (path := pages.server_path(raw_path))), None)

    async def close(self) -> None:
        await asyncio.gather(*(pages.close() for pages in self._routes))
