"""Sends spans to an OTLP/HTTP collector, from a thread of the SDK's own. Needs the `otel` extra."""

import logging
import os
import threading
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

from gateway import __version__
from gateway.config.settings import TracingSettings
from gateway.config.values import ConfigError
from gateway.core.log import log

_NAME = "mcp-era-gateway"
_FLUSH_SECONDS = 3


class _SdkLogs(logging.Handler):
    """Keeps the SDK's complaints in the gateway's log format."""

    def emit(self, record: logging.LogRecord) -> None:
        # This logger quotes a client's malformed `tracestate`, which is the client's own business.
        if record.name != "opentelemetry.trace.span":
            log.warning("tracing_problem", error=record.getMessage())


_SDK_LOGS = _SdkLogs(logging.WARNING)


class Export:
    def __init__(self, settings: TracingSettings) -> None:
        sdk_logger = logging.getLogger("opentelemetry")
        sdk_logger.addHandler(_SDK_LOGS)
        sdk_logger.propagate = False
        own = Resource.create({"service.name": _NAME, "service.version": __version__})
        try:
            self._provider = TracerProvider(
                sampler=None if settings.sample_ratio is None else ParentBasedTraceIdRatio(settings.sample_ratio),
                resource=own.merge(OTELResourceDetector().detect()),
                shutdown_on_exit=False,
            )
            exporter = OTLPSpanExporter(settings.endpoint and _traces_url(settings.endpoint))
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        except ValueError as error:
            names = ", ".join(sorted(name for name in os.environ if name.startswith("OTEL_")))
            raise ConfigError(f"traces cannot start: {error} (check {names})") from None
        self.tracer = self._provider.get_tracer(_NAME, __version__)

    def close(self) -> None:
        """Sends the last spans. The SDK would wait 30 s for a collector that is down."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)


def _traces_url(endpoint: str) -> str:
    parts = urlsplit(endpoint)
    return endpoint if parts.path.strip("/") else parts._replace(path="/v1/traces").geturl()
