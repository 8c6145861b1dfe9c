"""Settings for the console on the admin port."""

from pydantic import Field

from gateway.config.values import Count, Section, Size


class ConsoleSettings(Section):
    enabled: bool = Field(default=True, description="Serves the console at /console on the admin port.")
    token: str | None = Field(
        default=None,
        min_length=16,
        repr=False,
        description="The console's password, of 16 characters or more. Off loopback, the console is off without one.",
    )
    payloads: bool = Field(
        default=False,
        description="Shows arguments, questions and results. Never credentials, answers or `requestState`.",
    )
    error_text: bool = Field(
        default=False,
        description="Shows why a call failed, in the server's words, after an approval too. It keeps no other payload.",
    )
    max_payload_bytes: Size = Field(default=16 * 1024, description="The payload text that is kept for one call.")
    max_calls: Count = Field(
        default=200,
        description="How many ended calls are kept of each kind: with or without questions, failed or not.",
    )
    max_clients: Count = Field(
        default=1000, description="Rows of traffic by client. Beyond it, the longest unseen are summed as others."
    )
