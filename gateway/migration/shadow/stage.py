"""The stage that starts shadows. It sits inside the rules' confirmations, so a refused call is never copied."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

from gateway.config.settings import Settings
from gateway.config.watching import BeforeReading, Stamps, stamp
from gateway.core.background import spawn_into
from gateway.core.clock import Clock
from gateway.core.exchange.call import Call
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Handler
from gateway.core.exchange.question import Channel
from gateway.proxy.cutover.backend import server_id
from gateway.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from gateway.migration.shadow.comparison import ShadowComparison
    from gateway.migration.shadow.runner import ShadowRunner
    from gateway.migration.shadow.tally import ShadowRow


class Shadows:
    """Has a runner for each route with a candidate. A wrong baseline raises `ConfigError`."""

    def __init__(self, settings: Settings, clock: Clock, metrics: Metrics) -> None:
        self.first_read: Stamps = {}
        self._settings = settings
        self._clock = clock
        self._metrics = metrics
        self._runners: dict[str, ShadowRunner] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self.prepare(settings, lambda path: self.first_read.setdefault(path, stamp(path)))()

    def prepare(self, new: Settings, before_reading: BeforeReading) -> Callable[[], None]:
        """Call the result once the settings are in force."""
        comparisons = {}
        for name, route in new.routes.items():
            if route.candidate is not None and server_id(route.candidate) != server_id(route.upstream):
                from gateway.migration.shadow.comparison import ShadowComparison  # loaded only with a candidate

                comparisons[name] = ShadowComparison(route.shadow, before_reading)
        return partial(self._follow, comparisons)

    def _follow(self, comparisons: "dict[str, ShadowComparison]") -> None:
        for name, runner in list(self._runners.items()):
            if name not in comparisons or runner.candidate != self._settings.routes[name].candidate:
                spawn_into(self._closing, self._runners.pop(name).close())
        for name, comparison in comparisons.items():
            from gateway.migration.shadow.runner import ShadowRunner

            if name not in self._runners:
                route = self._settings.routes[name]
                self._runners[name] = ShadowRunner(name, route, comparison, self._clock, self._metrics)
            self._runners[name].comparison = comparison

    def stage(self, inner: Handler) -> Handler:
        # Not a coroutine, so that an ordinary call gains no frame.
        def copy_if_wanted(call: Call, channel: Channel) -> Awaitable[Outcome]:
            if call.placement.shadow and call.route in self._runners:
                return self._runners[call.route].run_beside(call, channel, inner)
            return inner(call, channel)

        return copy_if_wanted

    def rows(self) -> "list[ShadowRow]":
        return [row for runner in self._runners.values() for row in runner.tally.rows()]

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(runner.close() for runner in self._runners.values()))
