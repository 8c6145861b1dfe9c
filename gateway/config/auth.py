"""Settings for who may call a route."""

from typing import Literal

from pydantic import Field

from gateway.config.values import Section, Words


class AuthSettings(Section):
    mode: Literal["forward"] = Field(
        default="forward", description="`forward`: the server checks each request's credentials."
    )
    forward_headers: Words = Field(
        default=["Authorization"], description="The request headers that cross to the server. They identify the caller."
    )
    allow_unauthenticated: bool = Field(
        default=False,
        description="Lets a stdio server be served on a listener other than loopback with no authentication.",
    )
