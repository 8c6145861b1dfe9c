from gateway.config.settings import RouteSettings
from gateway.exchange.clock import Clock
from gateway.exchange.ports import Handler
from gateway.wire.sealing import Sealer


class Tasks:
    def __init__(self, settings: RouteSettings, clock: Clock, sealer: Sealer, replica: str) -> None:
        self.held = 0
        self.unfinished = 0

    def stage(self, inner: Handler) -> Handler:
        return inner

    def close(self) -> None:
        pass
