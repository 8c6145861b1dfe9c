"""Asks a server whether it is modern, without harming one that is not.

Most legacy servers answer `server/discover` with an error, and their process then goes on to serve. Silence is harder.
A child that has not read the probe is still starting. One that has read it may ignore unknown methods, and then it
answers a `ping`. If that meets silence too, the child is slow or the probe has hung it, and only a second process can
tell which.
"""

import asyncio

from gateway.core.background import spawn
from gateway.core.exchange.call import Caller
from gateway.core.exchange.faults import Fault
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.proxy.upstream.modern.carriers import PROBE_PARAMS, HttpCarrier, discover
from gateway.proxy.upstream.modern.revisions import ask_once_more, revisions_offered
from gateway.proxy.upstream.target import GATEWAY_INFO, Target
from gateway.proxy.upstream.transports.launcher import Launcher
from gateway.proxy.upstream.transports.process import Process
from gateway.proxy.upstream.transports.stdio import StdioLink
from gateway_rules import LATEST, LATEST_LEGACY

_INITIALIZE = {"protocolVersion": LATEST_LEGACY, "capabilities": {}, "clientInfo": GATEWAY_INFO}
# A server may answer two waiting requests in either order.
_REORDER_SECONDS = 0.5
_POLL_SECONDS = 0.05
# A child that has read the probe gets this long to answer it, before it is pinged.
_PING_AFTER_SECONDS = 0.25


class Probe:
    """One attempt. `initialize` is what a legacy server would be sent next, so that a second process is not wasted."""

    def __init__(self, target: Target, caller: Caller, initialize: Json = _INITIALIZE) -> None:
        self.caller = caller
        self._target = target
        self._initialize = initialize
        self._links: list[StdioLink] = []
        self._requests: list[asyncio.Task[Json]] = []
        # A process answered, and was handed back to the launcher.
        self.has_survivor = False

    def receive(self, message: Json) -> None:
        """Only responses matter."""

    def lost(self, fault: Fault) -> None:
        """The open request fails by itself."""

    async def modern_revisions(self) -> list[str]:
        """Empty for a legacy server. Raises a `Fault` if the server gave no answer that settles it."""
        if self._target.http is not None:
            response = await self._target.within_startup(discover(HttpCarrier(self._target.http), self))
            return revisions_offered(response, LATEST)
        try:
            revisions = await self._target.within_startup(self._over_stdio())
        finally:
            for request in self._requests:
                request.cancel()
            closing = [spawn(link.close()) for link in self._links]
        if closing and not self.has_survivor:  # a server that can run only once must be gone before it starts again
            await asyncio.wait(closing)
        return revisions

    async def _over_stdio(self) -> list[str]:
        launcher, environment = self._target.launcher, self.caller.environment
        assert launcher is not None
        if (used := launcher.take_used(environment)) is not None:
            # It has refused `initialize`, and may take nothing else after that.
            link = self._link_to(used)
            probe = self._discover(link)
            await asyncio.wait([probe], timeout=self._target.settings.timeouts.probe)
            if revisions := _revisions_in(probe):
                launcher.hand_back(self._keep(link))
                return revisions
            await link.close()
        link = self._link_to(await launcher.start(environment))
        probe = self._discover(link)
        if (survivor := await self._first_to_answer(launcher, link, probe)) is not None:
            launcher.hand_back(self._keep(survivor))
        return _revisions_in(probe)

    async def _first_to_answer(
        self, launcher: Launcher, link: StdioLink, probe: "asyncio.Task[Json]"
    ) -> StdioLink | None:
        """Returns when the era is known, with the process that can serve in it, if there is one."""
        while not await _ends_within(_POLL_SECONDS, probe) and link.process.has_unread_input:
            pass
        if not await _ends_within(_PING_AFTER_SECONDS, probe):
            # With the modern envelope, it cannot turn a server of both eras legacy.
            ping = self._request(link, mcp.PING, PROBE_PARAMS)
            await self._target.clock.wait(self._target.settings.timeouts.probe, probe, ping)
            if not probe.done() and "result" not in _response_of(ping) and not launcher.runs_once:
                second = self._link_to(await launcher.start(self.caller.environment))
                initialize = self._request(second, mcp.INITIALIZE, self._initialize)
                await asyncio.wait([probe, initialize], return_when=asyncio.FIRST_COMPLETED)
                if "result" in _response_of(initialize):
                    second.process.greeting = self._initialize, initialize.result()
                    await _ends_within(_REORDER_SECONDS, probe)
                    return link if _revisions_in(probe) else second
                if _response_of(initialize):  # a refusal, so the server is modern
                    await asyncio.wait([probe])
            await asyncio.wait([probe, ping], return_when=asyncio.FIRST_COMPLETED)
            if not await _ends_within(_REORDER_SECONDS, probe):
                return link
        return link if _response_of(probe) else None

    def _link_to(self, process: Process) -> StdioLink:
        process.is_probe = True
        self._links.append(link := StdioLink(process, self, self._target.settings.limits, self._target.wire_log))
        return link

    def _keep(self, link: StdioLink) -> Process:
        self._links.remove(link)
        self.has_survivor = True
        return link.detach()

    def _discover(self, link: StdioLink) -> "asyncio.Task[Json]":
        self._requests.append(task := spawn(ask_once_more(lambda: self._request(link, mcp.DISCOVER, PROBE_PARAMS))))
        return task

    def _request(self, link: StdioLink, method: str, params: Json) -> "asyncio.Task[Json]":
        message = jsonrpc.request(link.next_id(), method, params)
        self._requests.append(task := spawn(link.request(message, self, self.receive)))
        return task


async def _ends_within(seconds: float, request: "asyncio.Task[Json]") -> bool:
    return request.done() or bool((await asyncio.wait([request], timeout=seconds))[0])


def _response_of(request: "asyncio.Task[Json]") -> Json:
    """Empty while the request is open, and if its process died."""
    return request.result() if request.done() and request.exception() is None else {}


def _revisions_in(request: "asyncio.Task[Json]") -> list[str]:
    return revisions_offered(_response_of(request), LATEST)
