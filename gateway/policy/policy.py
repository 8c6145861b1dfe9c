from gateway.config.settings import Settings
from gateway.exchange.clock import Clock
from gateway.exchange.ports import Handler


class Policy:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        pass

    def stage(self, inner: Handler) -> Handler:
        return inner

    def close(self) -> None:
        pass
