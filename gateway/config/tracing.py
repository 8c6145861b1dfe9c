"""Settings for OpenTelemetry traces."""

from pydantic import Field

from gateway.config.values import HttpUrl, Section


class TracingSettings(Section):
    endpoint: HttpUrl | None = Field(default=None, description="An OTLP/HTTP collector. Traces are off without one.")
