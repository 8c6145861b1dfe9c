"""Asks a server whether it is modern, without harming one that is not."""

import asyncio

from gateway.exchange.background import spawn
from gateway.exchange.call import Caller
from gateway.exchange.faults import Fault
from gateway.upstream.modern.carriers import PROBE, HttpCarrier
from gateway.upstream.modern.revisions import revisions_offered
from gateway.upstream.target import GATEWAY_INFO, Target
from gateway.upstream.transports.stdio import StdioLink
from gateway.wire import jsonrpc, mcp
from gateway.wire.codec import Json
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
            return await self._over_stdio()
        finally:
            for request in self._requests:
                request.cancel()
            for link in self._links:
                spawn(link.close())

    async def _over_http(self, carrier: HttpCarrier) -> list[str]:
        request = jsonrpc.request(carrier.next_id(), mcp.DISCOVER, PROBE)
        return revisions_offered(await carrier.carry(request, self, self.receive, None), LATEST)

    async def _over_stdio(self) -> list[str]:
        clock, timeouts, launcher = self._target.clock, self._target.settings.timeouts, self._target.launcher
        assert launcher is not None
        deadline = clock.now() + timeouts.startup
        link = await self._start()
        discover = self._request(link, 1, mcp.DISCOVER, PROBE)
        if not await clock.wait(timeouts.probe, discover):
            # Silence is either a slow start or a legacy server that ignores the probe. Whatever answers first tells.
            if launcher.runs_once:
                rival = self._request(link, 2, mcp.PING, {})
            else:
                rival = self._request(await self._start(), 1, mcp.INITIALIZE, _INITIALIZE)
            await clock.wait(max(0, deadline - clock.now()), discover, rival)
            if rival.done() and rival.exception() is None and (launcher.runs_once or "result" in rival.result()):
                await asyncio.wait([discover], timeout=_REORDER_SECONDS)
            else:
                await clock.wait(max(0, deadline - clock.now()), discover)
        return revisions_offered(discover.result(), LATEST) if discover.done() and discover.exception() is None else []

    async def _start(self) -> StdioLink:
        assert self._target.launcher is not None
        process = await self._target.launcher.start(self.caller.environment)
        process.is_probe = True
        self._links.append(link := StdioLink(process, self, self._target.settings.limits))
        return link

    def _request(self, link: StdioLink, request_id: int, method: str, params: Json) -> "asyncio.Task[Json]":
        self._requests.append(
            task := spawn(link.request(jsonrpc.request(request_id, method, params), self, self.receive))
        )
        return task
