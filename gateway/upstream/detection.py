"""Chooses the era in which to speak to a server, keeps only a choice that worked, and notices when it changes."""

import asyncio
import contextlib
from collections.abc import Awaitable

from gateway.config.settings import RouteSettings
from gateway.exchange.background import spawn
from gateway.exchange.call import LOCAL_CALLER, Call, Caller, Client, Era, Server
from gateway.exchange.clock import Clock
from gateway.exchange.faults import Challenge, Fault, HandshakeRefused, NotDelivered
from gateway.exchange.log import log
from gateway.exchange.ports import Connection
from gateway.exchange.question import Channel, NoChannel
from gateway.upstream.legacy.upstream import LegacyUpstream
from gateway.upstream.modern.upstream import ModernUpstream
from gateway.upstream.probe import Probe
from gateway.upstream.target import Target
from gateway.wire import mcp
from gateway_rules import LATEST

# How often a legacy HTTP server that serves modern clients is asked whether it has learnt their era.
RECHECK_SECONDS = 60.0
_START_RETRY_SECONDS = 10.0


class DetectingUpstream:
    """A server of both eras is spoken to in the client's own."""

    def __init__(self, route: str, settings: RouteSettings, clock: Clock) -> None:
        self.target = Target(route, settings, clock)
        self.legacy = LegacyUpstream(self.target)
        self.modern = ModernUpstream(self.target, self._forget_modern)
        # The server's era for each era of client.
        self.verdicts: dict[Era, Era] = {}
        self._pinned = settings.upstream.era
        self._probes: dict[str, asyncio.Task[bool]] = {}
        self._probed_at = 0.0
        self._warming: asyncio.Task[None] | None = None
        self._warmed_at = 0.0
        self._starts = False

    async def connect(self, call: Call, channel: Channel) -> Connection:
        if call.resume_from is not None:  # whatever the server speaks now, the call must not be sent again
            return await self.legacy.connect(call, channel)
        if self._warming is not None and not self._warming.done():
            await asyncio.wait([self._warming])
        era = call.client.era
        verdict = self.verdicts.get(era) if self._pinned == "auto" else self._pinned
        try:
            if verdict is not None:
                try:
                    connection = await self._connect(verdict, call, channel)
                except HandshakeRefused:
                    if self._pinned != "auto":
                        raise
                    self.verdicts.clear()
                    connection = await self._detect(call, channel)
            else:
                connection = await self._detect(call, channel)
        except NotDelivered:
            # Failing for one caller's own variables says nothing about the others.
            self._starts = self._starts and bool(call.caller.environment)
            raise
        self._starts = True
        return connection

    def _connect(self, era: Era, call: Call, channel: Channel) -> Awaitable[Connection]:
        if era == "modern":
            return self.modern.connect(call, channel)
        is_due = self.target.clock.now() - self._probed_at > RECHECK_SECONDS
        if is_due and call.client.era == "modern" and self._pinned == "auto" and self.target.http is not None:
            self._probe(call.caller)
        return self.legacy.connect(call, channel)

    async def _detect(self, call: Call, channel: Channel) -> Connection:
        faults: list[Fault] = []
        eras: tuple[Era, ...] = ("modern", "legacy") if call.client.era == "modern" else ("legacy", "modern")
        probe = None
        if call.client.era == "modern" and self.target.http is not None:
            probe = self._probe(call.caller)
            if not await self.target.clock.wait(self.target.settings.timeouts.probe, probe):
                eras = ("legacy", "modern")  # the probe runs on, and a late answer still settles it
        for era in eras:
            try:
                if era == "modern" and not await (asyncio.shield(probe) if probe else self._is_modern(call.caller)):
                    continue
                connection = await self._connect(era, call, channel)
            except Fault as fault:
                if fault.reason in ("upstream_unreachable", "session_cap", "shutting_down", "session_closed"):
                    raise
                if isinstance(fault, Challenge) and era == "legacy":
                    raise  # it says nothing of the era, and lets the client sign in
                faults.append(fault)
                continue
            if era == "modern" or self.verdicts.get(call.client.era) != "modern":
                self._decide(call.client.era, era)
            return connection
        raise _most_telling(faults)

    async def _is_modern(self, caller: Caller) -> bool:
        return self.verdicts.get("modern") == "modern" or await asyncio.shield(self._probe(caller))

    def _probe(self, caller: Caller) -> "asyncio.Task[bool]":
        """Callers share a probe only where their credentials play no part in it."""
        key = caller.owner if caller.environment or (caller.headers and self.target.http) else ""
        if key not in self._probes:
            self._probed_at = self.target.clock.now()
            self._probes[key] = spawn(self._run_probe(key, caller))
        return self._probes[key]

    async def _run_probe(self, key: str, caller: Caller) -> bool:
        try:
            revision = await Probe(self.target, caller).modern_revision()
        finally:
            del self._probes[key]
        if revision is not None:
            self.modern.server = Server("modern", revision)
            self._decide("modern", "modern")
        return revision is not None

    def _decide(self, client: Era, server: Era) -> None:
        if self.verdicts.get(client) != server:
            self.verdicts[client] = server
            log.info("upstream_detected", route=self.target.route, client_era=client, server_era=server)

    def _forget_modern(self) -> None:
        self.verdicts = {client: server for client, server in self.verdicts.items() if server != "modern"}

    def warm(self) -> None:
        """Finds a stdio server's era and starts its spare, so that the first call waits for neither."""
        if self.target.launcher is not None and (self._warming is None or self._warming.done()):
            self._warmed_at = self.target.clock.now()
            self._warming = spawn(self._warm())

    async def _warm(self) -> None:
        # As a stranger, so that the session is closed afterwards and nobody inherits it.
        caller = Caller(LOCAL_CALLER.id + "/warm-up", stranger=True)
        call = Call(self.target.route, mcp.DISCOVER, {}, caller, Client("modern", LATEST, {}))
        try:
            if self._pinned == "auto" and await self._is_modern(caller):
                assert self.target.launcher is not None
                self.target.launcher.warm()
                self._starts = True
                return
            (await self._connect("modern" if self._pinned == "modern" else "legacy", call, NoChannel())).release()
        except Fault as fault:
            log.warning("upstream_not_ready", route=self.target.route, error=fault.message)
            return
        self._starts = True
        if self._pinned == "auto":
            self._decide("modern", "legacy")

    async def is_ready(self) -> bool:
        if self.target.http is not None:
            return await self.target.http.is_reachable()
        if not self._starts and self.target.clock.now() - self._warmed_at > _START_RETRY_SECONDS:
            self.warm()
        return self._starts

    async def close(self) -> None:
        for task in [*self._probes.values(), *filter(None, [self._warming])]:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError, Fault):
                await task
        await self.target.close()


def _most_telling(faults: list[Fault]) -> Fault:
    """A challenge to the probe lets the client sign in. After that, `initialize` has the clearer errors."""
    for wanted in (Challenge, HandshakeRefused):
        for fault in faults:
            if isinstance(fault, wanted):
                return fault
    return NotDelivered(faults[-1].reason, faults[-1].message, status=502, headers=faults[-1].headers)
