"""One server behind the gateway, wired from its endpoint to its upstream."""

from collections.abc import Sequence

from gateway.auth.admission import Admission
from gateway.downstream.context import Context
from gateway.downstream.endpoint import DualEndpoint
from gateway.pipeline import Pipeline, Shared, Stage
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.observer import Observer


class Route:
    def __init__(
        self, name: str, shared: Shared, metrics: Metrics, outer: Sequence[Stage] = (), inner: Sequence[Stage] = ()
    ) -> None:
        self.name = name
        self.settings = settings = shared.settings.routes[name]
        self.observer = observer = Observer(name, metrics, shared.clock)
        admission = Admission(settings.limits, shared.clock)
        self.pipeline = Pipeline(name, shared, observer.fired, outer, inner, gates=[observer.stage, admission.stage])
        self.context = Context(
            name, shared.replica, settings, shared.clock, shared.sealer, self.pipeline.handler, observer.refused
        )
        self.endpoint = DualEndpoint(self.context)
        pool = self.pipeline.upstream.target.pool
        metrics.parked_calls.labels(name).set_function(lambda: len(self.endpoint.modern.lot.parked))
        metrics.client_sessions.labels(name).set_function(lambda: len(self.endpoint.legacy.sessions))
        metrics.tasks.labels(name).set_function(lambda: self.pipeline.tasks.held)
        metrics.upstream_sessions.labels(name, "idle").set_function(lambda: pool.idle_count)
        metrics.upstream_sessions.labels(name, "busy").set_function(lambda: len(pool) - pool.idle_count)

    @property
    def is_busy(self) -> bool:
        return self.endpoint.is_busy or self.pipeline.tasks.unfinished > 0

    async def close(self) -> None:
        self.endpoint.close()
        await self.pipeline.close()
