"""The stages that a route's calls pass between the downstream and the upstream."""

from collections.abc import Callable, Sequence

from gateway.bridge.bridge import Bridge
from gateway.config.settings import Settings
from gateway.exchange.call import Call
from gateway.exchange.clock import Clock
from gateway.exchange.ports import Handler
from gateway.upstream.detection import DetectingUpstream
from gateway.wire.sealing import Sealer
from gateway_rules import Rule

Stage = Callable[[Handler], Handler]


class Pipeline:
    """Everything of a route that faces the server. `stages` are given outermost first."""

    def __init__(
        self,
        route: str,
        settings: Settings,
        clock: Clock,
        sealer: Sealer,
        fired: Callable[[Call, Rule], None],
        stages: Sequence[Stage] = (),
    ) -> None:
        own = settings.routes[route]
        self.upstream = DetectingUpstream(route, own, clock)
        self.bridge = Bridge(self.upstream, own, clock, fired)
        self.handler: Handler = self.bridge
        for stage in reversed(stages):
            self.handler = stage(self.handler)

    async def close(self) -> None:
        await self.upstream.close()
