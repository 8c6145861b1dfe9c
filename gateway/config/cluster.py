"""Settings for running several replicas, and for stopping one."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, model_validator

from gateway.config.values import Duration, DurationOrZero, Section


def _store_url(url: str) -> str:
    if not re.match(r"rediss?(\+sentinel|\+cluster)?://", url):
        raise ValueError(
            "expected a URL that starts with redis://, redis+sentinel:// or redis+cluster://, which serve Valkey too, "
            "or with rediss for TLS"
        )
    return url


class StoreSettings(Section):
    url: Annotated[str, AfterValidator(_store_url)] | None = Field(
        default=None,
        repr=False,
        description="Redis or Valkey: `redis://[:PASSWORD@]HOST:PORT/DB`, `redis+sentinel://HOST:PORT,…/NAME` or "
        "`redis+cluster://HOST:PORT,…`. For TLS, write `rediss`.",
    )
    password: str | None = Field(default=None, repr=False, description="The store's password, if not in the URL.")
    sentinel_password: str | None = Field(default=None, repr=False, description="The password of the Sentinels.")
    allow_eviction: bool = Field(default=False, description="Ends the warning about a store that drops keys when full.")
    ca_file: Path | None = Field(default=None, description="A private certificate authority for `rediss://`.")
    prefix: str = Field(default="mcp-era-gateway", description="Starts every key, so that gateways can share a store.")
    lease: Duration = Field(default=6, description="A replica that has not renewed its lease for this long is dead.")
    timeout: Duration = Field(default=2, description="For one operation on the store.")

    @model_validator(mode="before")
    @classmethod
    def _bare_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value


class DrainSettings(Section):
    delay: DurationOrZero = Field(
        default=0, description="How long an unready replica still takes new calls, while load balancers catch up."
    )
    grace: DurationOrZero = Field(default=25, description="How long running and parked calls get to finish.")
    wait_for_answers: bool = Field(
        default=True, description="With a store, the grace period starts only when no call here waits for an answer."
    )
