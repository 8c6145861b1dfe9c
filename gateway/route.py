"""One server behind the gateway, wired from its endpoint to its upstream."""

from collections.abc import Sequence

from gateway.config.settings import Settings
from gateway.downstream.context import Context
from gateway.downstream.endpoint import DualEndpoint
from gateway.exchange.clock import Clock
from gateway.pipeline import Pipeline, Stage
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.observer import Observer
from gateway.wire.sealing import Sealer


class Route:
    def __init__(
        self,
        name: str,
        settings: Settings,
        replica: str,
        clock: Clock,
        sealer: Sealer,
        metrics: Metrics,
        stages: Sequence[Stage] = (),
    ) -> None:
        self.name = name
        self.settings = settings.routes[name]
        self.observer = observer = Observer(name, metrics, clock)
        self.pipeline = Pipeline(name, settings, clock, sealer, observer.fired, [observer.stage, *stages])
        self.context = Context(name, replica, self.settings, clock, sealer, self.pipeline.handler, observer.refused)
        self.endpoint = DualEndpoint(self.context)
        pool = self.pipeline.upstream.target.pool
        metrics.parked_calls.labels(name).set_function(lambda: len(self.endpoint.modern.lot.parked))
        metrics.client_sessions.labels(name).set_function(lambda: len(self.endpoint.legacy.sessions))
        metrics.upstream_sessions.labels(name, "idle").set_function(lambda: pool.idle_count)
        metrics.upstream_sessions.labels(name, "busy").set_function(lambda: len(pool) - pool.idle_count)

    async def close(self) -> None:
        self.endpoint.close()
        await self.pipeline.close()
