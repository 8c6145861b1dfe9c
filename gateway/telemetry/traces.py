from gateway.config.tracing import TracingSettings
from gateway.exchange.ports import Handler


class Traces:
    def __init__(self, settings: TracingSettings) -> None:
        pass

    def server_stage(self, inner: Handler) -> Handler:
        return inner

    def client_stage(self, inner: Handler) -> Handler:
        return inner

    def close(self) -> None:
        pass
