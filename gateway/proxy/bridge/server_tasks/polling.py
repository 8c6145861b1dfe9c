"""Polls a server's task in either era, and cancels it if the call ends first."""

import asyncio
from typing import Any

from gateway.config.settings import RouteSettings
from gateway.core.background import spawn
from gateway.core.clock import Clock, back_off, resolve
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Challenge, Fault, NotDelivered, UnknownOutcome
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Connection
from gateway.core.wire import jsonrpc, tasks
from gateway.core.wire.codec import Json
from gateway.proxy.bridge.relay import Relay
from gateway.telemetry.redaction.scrubber import REDACTED
from gateway.telemetry.redaction.secrets import ServerSecrets

_USUAL_PAUSE_SECONDS = 1.0
_SHORTEST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 60.0
_CANCEL_SECONDS = 2.0
# For a poll that reached the server and failed there.
_ATTEMPTS = 3


class Polling:
    """The latest state of a server's task, and the requests that keep it current.

    The tool has started, so no fault from here says that it was not delivered: that would invite a second run.
    """

    def __init__(self, call: Call, connection: Connection, relay: Relay, settings: RouteSettings, clock: Clock) -> None:
        self.task_id = ""
        self.state: Json = {}
        self._call = call
        self._connection = connection
        self._relay = relay
        self._timeouts = settings.timeouts
        self._secrets = ServerSecrets(settings.upstream)
        self._clock = clock
        self._deadline = clock.now() + settings.timeouts.task_ttl
        self._woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def status(self) -> object:
        return self.state.get("status")

    def begin(self, task: Json) -> None:
        if not isinstance(task_id := task.get("taskId"), str):
            self._connection.abandon()
            raise UnknownOutcome("the server started a task and gave it no id")
        self.task_id = task_id
        self._call.server_asks_by = "task"
        self.take(task)

    def take(self, state: Json) -> None:
        if self.status in tasks.TERMINAL and state.get("status") not in tasks.TERMINAL:
            return  # a poll that a notification overtook
        self.state, message = state, state.get("statusMessage")
        if self._call.task_observer is not None and isinstance(message, str):
            self._call.task_observer.server_reported(message, is_last=self.status in tasks.TERMINAL)

    def wake(self) -> None:
        resolve(self._woken)

    async def pause(self, *others: "asyncio.Future[Any]") -> None:
        """Waits as long as the server suggests, or until `wake` is called or one of the others is done."""
        if self._clock.now() >= self._deadline:
            ttl = self._timeouts.task_ttl
            raise Fault("expired", f"The server's task was cancelled after {ttl:g} s (timeouts.task_ttl).")
        hint = self.state.get("pollIntervalMs", self.state.get("pollInterval"))
        milliseconds = hint if isinstance(hint, int | float) else _USUAL_PAUSE_SECONDS * 1000
        seconds = max(_SHORTEST_PAUSE_SECONDS, min(milliseconds, _LONGEST_PAUSE_SECONDS * 1000) / 1000)
        self._relay.allow_silence(seconds)
        await asyncio.wait([self._woken, *others], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if self._woken.done():
            self._woken = asyncio.get_running_loop().create_future()

    async def refresh(self) -> None:
        for attempt in range(_ATTEMPTS):
            outcome = await self.request(tasks.GET)
            if not outcome.is_error:
                self.take(outcome.body)
                return
            if outcome.code == jsonrpc.INVALID_PARAMS:
                break
            await asyncio.sleep(back_off(attempt))
        said = self._secrets.of(self._call.caller).text(outcome.body["message"], REDACTED)
        raise UnknownOutcome(f"the server no longer reports on its task ({said[:300]})")

    async def request(self, method: str, more: Json | None = None) -> Outcome:
        """Tries again while the server is away. An answer is sent again only if it provably did not arrive."""
        call, since, attempt, lost = self._call, self._clock.now(), 0, 0
        while True:
            try:
                return await self._connection.request(method, {"taskId": self.task_id} | (more or {}))
            except NotDelivered as fault:
                timeout = self._timeouts.startup
                if isinstance(fault, Challenge):  # the client's next request may bring a fresh token
                    timeout = call.rules.park_timeout or self._timeouts.park
                    call.caller = call.session.caller if call.session is not None else call.caller
                if self._clock.now() - since >= timeout:
                    raise UnknownOutcome(f"the server's task could not be followed ({fault.message})") from None
            except Fault:
                if method == tasks.UPDATE or (lost := lost + 1) >= _ATTEMPTS:
                    raise
            self._relay.allow_silence(pause := back_off(attempt))
            await asyncio.sleep(pause)
            attempt += 1

    async def leave(self) -> None:
        """Cancels a task that still runs, while the call holds its connection."""
        if not self.task_id or self.status in tasks.TERMINAL:
            return
        self._connection.abandon()
        cancelling = spawn(self._connection.request(tasks.CANCEL, {"taskId": self.task_id}))
        try:
            await asyncio.wait([cancelling], timeout=_CANCEL_SECONDS)
        finally:
            cancelling.cancel()
