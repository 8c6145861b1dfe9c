"""Starts a route's child processes: a minimal environment, a warm spare, and back-off after crashes.

A start can take many seconds, so finding a server's era must not cost one. A process that has answered the probe, or
has refused `initialize`, is handed back here and goes to the next taker. Some servers do not survive that, and others
keep to the era of their first message. So when a handshake fails on such a used process, it is tried again on a new
one.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from gateway.config.child_environment import INHERITED
from gateway.config.settings import RouteSettings
from gateway.core.background import spawn, spawn_into
from gateway.core.clock import Clock, back_off
from gateway.core.exchange.call import Caller
from gateway.core.exchange.faults import Fault, HandshakeRefused, LimitFault, NotDelivered, refused_while_closing
from gateway.core.log import log
from gateway.core.wire import mcp
from gateway.core.wire.codec import Json
from gateway.limits.memory import budget_for
from gateway.proxy.upstream.transports.stdio import Process
from gateway.telemetry.redaction.secrets import ServerSecrets

T = TypeVar("T")

# A process that lived this long did not crash on start.
_HEALTHY_SECONDS = 10.0
_HANDOVER_SECONDS = 5.0
# A used process has already started, so it gets only this part of `timeouts.startup`.
_USED_SHARE = 0.25
_MAY_RUN_ONCE = " Another process of it is running. If it can run only once, set sessions.state: shared."


class ExitedAtStart(HandshakeRefused):
    """The process ended before its handshake did. Unlike a refusal, this may be a collision with another process."""


class Launcher:
    """Starts one route's children, and knows which of them are running."""

    def __init__(self, route: str, settings: RouteSettings, max_processes: int, clock: Clock) -> None:
        assert settings.upstream.command is not None
        self.keeps_spare = settings.sessions.spare
        # Two processes have served at once. Until then, the gateway starts none beside another without need.
        self.has_run_twice = False
        self.on_start: Callable[[], None] | None = None
        self._route = route
        self._settings = settings
        self._command = settings.upstream.command
        self._clock = clock
        self._secrets = ServerSecrets(settings.upstream)
        wanted = dict.fromkeys(INHERITED) | settings.upstream.env
        values = {name: os.environ.get(name) if value is None else value for name, value in wanted.items()}
        self._environment = {name: value for name, value in values.items() if value is not None}
        self._processes: set[Process] = set()
        self._serving: set[Process] = set()
        self._starting: set[asyncio.Task[Process]] = set()
        self._spare: asyncio.Task[Process] | None = None
        self._used: Process | None = None
        self._used_expiry: asyncio.TimerHandle | None = None
        self._turn = asyncio.Lock()
        self._crashes = 0
        self._closed = False
        self.set_max_processes(max_processes)

    def set_max_processes(self, most: int) -> None:
        self._max_processes = most
        self.runs_once = most == 1 or self._settings.sessions.state == "shared"
        if self.runs_once:
            self._stop_spare()

    def stop_keeping_spare(self) -> None:
        self.keeps_spare = False
        self._stop_spare()
        self._stop_used()

    def _stop_spare(self) -> None:
        spare, self._spare = self._spare, None
        if spare is not None:
            spawn(self._discard(spare))

    def hand_back(self, process: Process) -> None:
        """Keeps a used process for the next taker: as the spare, or else for a few seconds."""
        self._stop_used()
        self._used, process.is_probe = process, True
        if process.environment or not self.keeps_spare:
            self._used_expiry = asyncio.get_running_loop().call_later(_HANDOVER_SECONDS, self._stop_used)

    def _pop_used(self) -> Process | None:
        if self._used_expiry is not None:
            self._used_expiry.cancel()
        process, self._used, self._used_expiry = self._used, None, None
        return process

    def _stop_used(self) -> None:
        if (process := self._pop_used()) is not None:
            process.is_stopping = True
            spawn(process.stop())

    def take_used(self, environment: Mapping[str, str], initialize: Json | None = None) -> Process | None:
        """A process that has had an `initialize` suits only a taker who would send the same."""
        process = self._used
        if process is None or not process.is_writable or process.environment != environment:
            return None
        if process.greeting is not None and process.greeting[0] != initialize:
            return None
        return self._pop_used()

    async def open(
        self, environment: Mapping[str, str], shake_hands: Callable[[Process], Awaitable[T]], initialize: Json | None
    ) -> T:
        """`shake_hands` takes over each process that it is given. `initialize` is None for the modern era."""
        if (process := self.take_used(environment, initialize)) is not None:
            try:
                async with asyncio.timeout(self._settings.timeouts.startup * _USED_SHARE):
                    return self._note_serving(process, await shake_hands(process))
            except (Fault, TimeoutError):
                await process.stop()
        process = await self.start(environment)
        try:
            return self._note_serving(process, await shake_hands(process))
        except Fault:
            if process.is_writable and not process.silent.done():
                raise
            await asyncio.wait([process.silent], timeout=_HANDOVER_SECONDS)  # for its status
            method = mcp.DISCOVER if initialize is None else mcp.INITIALIZE
            cause = f"The server did not complete `{method}`: the server process {process.ending}."
            may_have_collided = not self.has_run_twice and any(other.is_writable for other in self._processes)
            raise ExitedAtStart(cause + (_MAY_RUN_ONCE if may_have_collided else "")) from None

    async def start(self, environment: Mapping[str, str]) -> Process:
        """A process that nobody has spoken to. The taker must stop it, or hand it back."""
        if self.on_start is not None:
            self.on_start()
        if not self.has_run_twice:
            self._stop_used()
        if self._crashes > 1:
            await asyncio.sleep(back_off(self._crashes - 2))
        if self.runs_once:
            async with self._turn:
                await self._wait_until_alone()
                return await self._claim(self._launch(environment))
        if not self.has_run_twice:
            await self._wait_for_those_stopping()
        if self._spare is not None and not (environment and self.has_run_twice):
            spare, self._spare = self._spare, None
            process = await self._claim(spare)
            if process.is_writable and not environment:
                return process
            await process.stop()
        return await self._claim(self._launch(environment))

    def _note_serving(self, process: Process, handshake: T) -> T:
        process.is_probe = False
        self._serving.add(process)
        self.has_run_twice |= sum(not other.is_stopping and other.is_writable for other in self._serving) > 1
        self.warm()
        return handshake

    def warm(self) -> None:
        """Starts a spare, unless it might collide with a process of a server that can run only once."""
        wanted = self.keeps_spare and not self.runs_once and not self._closed
        room = self._max_processes if self.has_run_twice else 1
        if wanted and self._spare is None and len(self._processes) + len(self._starting) < room:
            self._spare = self._launch({})

    async def _wait_for_those_stopping(self) -> None:
        await asyncio.sleep(0)  # a session that was just retired stops its process in a task of its own
        if stopping := [process.exited for process in self._processes if process.is_stopping]:
            await asyncio.wait(stopping, timeout=_HANDOVER_SECONDS)

    async def _wait_until_alone(self) -> None:
        if self._processes:
            await asyncio.wait([process.exited for process in self._processes], timeout=_HANDOVER_SECONDS)
        if any(not process.exited.done() for process in self._processes):
            setting = "sessions.max_total is 1" if self._max_processes == 1 else "sessions.state is shared"
            raise LimitFault("session_cap", f"The server runs only once ({setting}), and it is in use.")

    def _launch(self, environment: Mapping[str, str]) -> "asyncio.Task[Process]":
        return spawn_into(self._starting, self._exec(environment))

    async def _claim(self, launch: "asyncio.Task[Process]") -> Process:
        try:
            return await asyncio.shield(launch)
        except asyncio.CancelledError:
            spawn(self._discard(launch))
            raise

    async def _discard(self, launch: "asyncio.Task[Process]") -> None:
        await (await launch).stop()

    async def _exec(self, environment: Mapping[str, str]) -> Process:
        if self._closed:
            raise refused_while_closing()
        limits, scrubber = self._settings.limits, self._secrets.of(Caller("", environment=environment))
        try:
            _, process = await asyncio.get_running_loop().subprocess_exec(
                lambda: Process(self._route, limits.max_message_bytes, budget_for(limits), scrubber),
                *self._command,
                env=self._environment | dict(environment),
                cwd=self._settings.upstream.cwd,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "an argument or a variable is not valid"
            fault = NotDelivered("upstream_unreachable", f"Cannot start {self._command[0]!r}: {cause}.")
            log.warning("upstream_not_ready", route=self._route, error=fault.message)  # a spare has no caller to tell
            raise fault from None
        self._processes.add(process)
        process.environment = environment
        started = self._clock.now()
        process.exited.add_done_callback(lambda _: self._note_exit(process, started))
        return process

    def _note_exit(self, process: Process, started: float) -> None:
        self._processes.discard(process)
        if process in self._serving:
            self._serving.remove(process)
            if process.is_stopping:
                self.warm()
        if process.is_probe:
            return
        crashed = not process.is_stopping and self._clock.now() - started < _HEALTHY_SECONDS
        self._crashes = self._crashes + 1 if crashed else 0

    async def close(self) -> None:
        self._closed = True
        if self._starting:
            await asyncio.wait(self._starting)
        await asyncio.gather(*(process.stop() for process in list(self._processes)))
