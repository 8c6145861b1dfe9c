from gateway.config.record import RecordSettings
from gateway.exchange.clock import Clock
from gateway.exchange.ports import Handler


class Recorder:
    def __init__(self, settings: RecordSettings, clock: Clock) -> None:
        pass

    def stage(self, inner: Handler) -> Handler:
        return inner

    def close(self) -> None:
        pass
