"""Asks a server whether it is modern, without harming one that is not."""

import asyncio

from gateway.core.background import spawn
from gateway.core.exchange.call import Caller
from gateway.core.exchange.faults import Fault
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.proxy.upstream.modern.carriers import PROBE_PARAMS, HttpCarrier
from gateway.proxy.upstream.modern.revisions import refuses_what_it_lists, revisions_offered
from gateway.proxy.upstream.target import GATEWAY_INFO, Target
from gateway.proxy.upstream.transports.stdio import StdioLink
from gateway_rules import LATEST, LATEST_LEGACY

_INITIALIZE = {"protocolVersion": LATEST_LEGACY, "capabilities": {}, "clientInfo": GATEWAY_INFO}
# A slow server may answer two waiting requests in either order.
_REORDER_SECONDS = 0.5


class Probe:
    """One attempt. Its processes serve nobody afterwards, because some refuse `initialize` once probed."""

    def __init__(self, target: Target, caller: Caller) -> None:
        self.caller = caller
        self._target = target
        self._links: list[StdioLink] = []
        self._requests: list[asyncio.Task[Json]] = []

    def receive(self, message: Json) -> None:
        """Only responses matter."""

    def lost(self, fault: Fault) -> None:
        """The open request fails by itself."""

    async def modern_revisions(self) -> list[str]:
        """Empty for a legacy server. Raises a `Fault` if the server gave no answer that settles it."""
        if self._target.http is not None:
            return await self._target.within_startup(self._over_http(HttpCarrier(self._target.http)))
        try:
            revisions = await self._target.within_startup(self._over_stdio())
        finally:
            for request in self._requests:
                request.cancel()
            closing = [spawn(link.close()) for link in self._links]
        await asyncio.wait(closing)  # a server that can run only once must be gone before it starts again
        return revisions

    async def _over_http(self, carrier: HttpCarrier) -> list[str]:
        for _ in range(2):
            request = jsonrpc.request(carrier.next_id(), mcp.DISCOVER, PROBE_PARAMS)
            response = await carrier.carry(request, self, self.receive, None)
            if not refuses_what_it_lists(response, LATEST):
                break
        return revisions_offered(response, LATEST)

    async def _over_stdio(self) -> list[str]:
        assert self._target.launcher is not None
        link = await self._start()
        discover = self._request(link, 1, mcp.DISCOVER, PROBE_PARAMS)
        if await self._target.clock.wait(self._target.settings.timeouts.probe, discover):
            return _revisions_in(discover)
        # Silence is either a slow start or a legacy server that ignores the probe. Whatever answers first tells.
        if not self._target.launcher.runs_once:
            initialize = self._request(await self._start(), 1, mcp.INITIALIZE, _INITIALIZE)
            await asyncio.wait([discover, initialize], return_when=asyncio.FIRST_COMPLETED)
            if "result" in _response_of(initialize):
                await asyncio.wait([discover], timeout=_REORDER_SECONDS)
                return _revisions_in(discover)
            if discover.done() or _response_of(initialize):
                await asyncio.wait([discover])
                return _revisions_in(discover)
        # The server can run only once, or its second process died.
        await asyncio.wait([discover, self._request(link, 2, mcp.PING, {})], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([discover], timeout=_REORDER_SECONDS)
        return _revisions_in(discover)

    async def _start(self) -> StdioLink:
        assert self._target.launcher is not None
        process = await self._target.launcher.start(self.caller.environment)
        process.is_probe = True
        self._links.append(link := StdioLink(process, self, self._target.settings.limits, self._target.wire_log))
        return link

    def _request(self, link: StdioLink, request_id: int, method: str, params: Json) -> "asyncio.Task[Json]":
        self._requests.append(
            task := spawn(link.request(jsonrpc.request(request_id, method, params), self, self.receive))
        )
        return task


def _response_of(request: "asyncio.Task[Json]") -> Json:
    """Empty while the request is open, and if its process died."""
    return request.result() if request.done() and request.exception() is None else {}


def _revisions_in(request: "asyncio.Task[Json]") -> list[str]:
    return revisions_offered(_response_of(request), LATEST)
