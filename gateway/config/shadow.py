"""How calls are copied to a route's candidate server, and compared."""

from pathlib import Path

from pydantic import Field

from gateway.config.values import Count, Duration, Section, Size, Words


class ShadowSettings(Section):
    baseline: Path | None = Field(default=None, description="A file from `replay --learn`, of what may differ.")
    ignore: Words = Field(default=[], description="Paths that may differ, as in `replay --ignore`.")
    max_calls: Count = Field(default=16, description="Shadows in flight. Further calls get none.")
    timeout: Duration = Field(default=30, description="How long a shadow may take.")
    max_bytes: Size = Field(default=256 * 2**10, description="Larger results are not compared.")
