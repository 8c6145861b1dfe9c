"""How many upstream sessions there are, whose they are, and how long they last."""

from typing import Literal

from pydantic import Field

from gateway.config.values import Count, Duration, DurationOrZero, Section, Words


class SessionSettings(Section):
    max_per_caller: Count | None = Field(
        default=None, description="Upstream sessions for one caller: 256 over HTTP, 16 over stdio."
    )
    max_total: Count | None = Field(
        default=None,
        description="Upstream sessions in all: 10,000 over HTTP, 32 over stdio. 1 runs the server only once.",
    )
    wait: DurationOrZero = Field(default=5, description="How long a call waits for a session at a cap.")
    idle_timeout: Duration = Field(
        default=600, description="An upstream session that nobody uses is closed after this."
    )
    client_idle_timeout: Duration = Field(
        default=1800, description="A legacy client's session with no request and no stream ends after this."
    )
    anonymous: Literal["auto", "shared", "isolated"] = Field(
        default="auto",
        description="Whether requests with no credentials are one caller. `auto`: only when they are local.",
    )
    multiplex: bool | Words = Field(
        default=False, description="Lets calls share a session: `true` for all, or a list of tool names (globs)."
    )
    resume_get_stream: bool = Field(
        default=False,
        description="Resumes a server's dropped GET stream. Safe only if each session has an event store of its own.",
    )
    spare: bool = Field(
        default=True, description="Keeps one stdio process started, so that a new session need not wait."
    )
