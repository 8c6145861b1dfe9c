"""Settings for the console on the admin port."""

from pydantic import Field

from gateway.config.values import Section


class ConsoleSettings(Section):
    token: str | None = Field(default=None, repr=False, description="Needed to serve the console off loopback.")
