"""Settings for OpenTelemetry traces. The standard `OTEL_*` variables apply where these say nothing."""

from pydantic import Field

from gateway.config.values import HttpUrl, Section


class TracingSettings(Section):
    endpoint: HttpUrl | None = Field(
        default=None,
        repr=False,
        description="An OTLP/HTTP collector; `/v1/traces` is added to a URL with no path. "
        "Traces are off without this or `OTEL_EXPORTER_OTLP_ENDPOINT`.",
    )
    sample_ratio: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The share of new traces to keep; all by default. A client's own decision is followed.",
    )
