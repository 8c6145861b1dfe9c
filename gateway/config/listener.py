"""Settings for the HTTP listener."""

from pydantic import Field

from gateway.config.values import Duration, Section, Words


class HttpSettings(Section):
    allowed_hosts: Words = Field(
        default=[],
        description="`Host` names to accept besides loopback and the public URL. Off loopback, empty accepts any.",
    )
    allowed_origins: Words = Field(
        default=[], description="Browser origins to accept besides loopback and the public URL."
    )
    keep_alive: Duration = Field(
        default=15,
        description="The gap between keep-alive comments, and the longest that a response's status is held back.",
    )
