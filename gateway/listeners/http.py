"""The HTTP front: finds a request's route and transport, checks where it came from, and who sent it."""

import ssl
from collections.abc import Iterable
from typing import Protocol
from urllib.parse import quote, urlsplit

from aiohttp import web

from gateway.config.settings import Settings
from gateway.exchange.call import Caller
from gateway.exchange.clock import Clock
from gateway.exchange.faults import Fault, as_fault, invalid_request
from gateway.listeners.http_io import fault_response
from gateway.listeners.old_sse import OldSseMessages, OldSseStreams
from gateway.listeners.origins import OriginGuard
from gateway.listeners.site import Site
from gateway.listeners.streamable import StreamableListener
from gateway.wire import jsonrpc


class _Listener(Protocol):
    site: Site

    @property
    def methods(self) -> tuple[str, ...]: ...

    async def serve(self, request: web.BaseRequest, caller: Caller) -> web.StreamResponse: ...


class HttpFront:
    def __init__(self, settings: Settings, sites: Iterable[Site], clock: Clock) -> None:
        self.tls: ssl.SSLContext | None = None
        self.scheme = "http"
        self._guard = OriginGuard(settings)
        self._listeners: dict[str, _Listener] = {}
        self._old_streams: list[OldSseStreams] = []
        keep_alive, public_path = settings.http.keep_alive, urlsplit(settings.public_base or "").path
        for site in sites:
            streams = OldSseStreams(site, clock, keep_alive, f"{public_path}{quote(site.prefix)}/messages")
            self._old_streams.append(streams)
            self._listeners[f"{site.prefix}/mcp"] = StreamableListener(site, clock, keep_alive)
            self._listeners[f"{site.prefix}/sse"] = streams
            self._listeners[f"{site.prefix}/messages"] = OldSseMessages(streams)

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        listener = self._listeners.get(request.path.removesuffix("/"))
        try:
            self._guard.check(request.headers.get("Host", ""), request.headers.get("Origin"))
            if listener is None:
                where = "/mcp" if "/mcp" in self._listeners else "/NAME/mcp, where NAME is the route"
                raise invalid_request(f"Nothing is served at this path. The endpoint is {where}.", status=404)
            if request.method not in listener.methods:
                allow = {"Allow": ", ".join(listener.methods)}
                cause = f"This path takes {allow['Allow']}."
                raise Fault("invalid_request", cause, code=jsonrpc.INVALID_REQUEST, status=405, headers=allow)
            return await listener.serve(request, await listener.site.authenticator.identify(request.headers))
        except Exception as error:
            fault = as_fault(error)
            if listener is not None:
                listener.site.on_refusal(fault)
            return fault_response(fault)

    async def close(self) -> None:
        for streams in self._old_streams:
            streams.close()
