from gateway.config.limits import LimitSettings
from gateway.exchange.clock import Clock
from gateway.exchange.ports import Handler


class Admission:
    def __init__(self, limits: LimitSettings, clock: Clock) -> None:
        pass

    def stage(self, inner: Handler) -> Handler:
        return inner
