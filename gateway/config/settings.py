"""The whole configuration, after flags, variables and the file are merged."""

import base64
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from gateway.config.audit import AuditSettings
from gateway.config.auth import AuthSettings
from gateway.config.cluster import DrainSettings, StoreSettings
from gateway.config.console import ConsoleSettings
from gateway.config.limits import LimitSettings
from gateway.config.listener import HttpSettings
from gateway.config.record import RecordSettings
from gateway.config.review import ReviewSettings
from gateway.config.sessions import SessionSettings
from gateway.config.shadow import ShadowSettings
from gateway.config.tracing import TracingSettings
from gateway.config.upstream import TimeoutSettings, UpstreamSettings
from gateway.config.values import Address, HostPort, HttpUrl, Section, Words

DEFAULT_ROUTE = "default"
VARIABLE_PREFIX = "MCP_GATEWAY_"
STATE_KEY_BYTES = 32


def _route_name(name: str) -> str:
    if not re.fullmatch(r"[^\s/?#%.][^/?#%]*", name) or not name.isprintable():
        raise ValueError("a route's name becomes part of its path, so it cannot start with a dot or hold / ? # %")
    return name


def _path(path: str) -> str:
    if not re.fullmatch(r"(/[^/?#]+)*/?", path):
        raise ValueError("expected a path such as /github")
    return path.rstrip("/")


def decode_state_key(text: str) -> bytes:
    return base64.b64decode(text.replace("-", "+").replace("_", "/").rstrip("=") + "=", validate=True)


def _state_keys(keys: list[str]) -> list[str]:
    for number, key in enumerate(keys, 1):
        try:
            size = len(decode_state_key(key))
        except ValueError:
            size = 0
        if size != STATE_KEY_BYTES:
            raise ValueError(f"key {number} is not {STATE_KEY_BYTES} bytes in base64")
    return keys


class RouteSettings(Section):
    """One server. At the top level of a file, every section but the servers is the default for all routes."""

    prefix: Annotated[str, AfterValidator(_path)] | None = Field(
        default=None, description="The route is served at PREFIX/mcp and PREFIX/sse. The default is /NAME."
    )
    upstream: UpstreamSettings
    candidate: UpstreamSettings | None = Field(
        default=None, description="A second server, with the settings of `upstream`. Rules send calls to it."
    )
    hidden_tools: Words = Field(default=[], description="Globs of tools to hide, whatever the rules say.")
    only_tools: Words | None = Field(default=None, description="Globs of tools. If given, all others are hidden.")
    keep_tool_errors: bool = Field(
        default=False, description="A tool that fails because its client cannot be asked keeps its error, not -32021."
    )
    sessions: SessionSettings = SessionSettings()
    timeouts: TimeoutSettings = TimeoutSettings()
    limits: LimitSettings = LimitSettings()
    auth: AuthSettings = AuthSettings()
    shadow: ShadowSettings = ShadowSettings()

    @property
    def servers(self) -> list[UpstreamSettings]:
        return [self.upstream] if self.candidate is None else [self.upstream, self.candidate]

    def for_server(self, server: UpstreamSettings) -> Self:
        """The route as one of its servers sees it. The other sections are shared, so they follow a reload."""
        return self.model_copy(update={"upstream": server, "candidate": None})

    @model_validator(mode="after")
    def _one_process_has_one_environment(self) -> Self:
        if self.sessions.state == "shared" and self.auth.header_env and any(each.command for each in self.servers):
            raise ValueError(
                "sessions.state: shared runs one process for all callers, which would get the first caller's "
                "variables from auth.header_env. Remove one of the two"
            )
        if self.sessions.state == "shared" and self.auth.forward_query and any(each.url for each in self.servers):
            raise ValueError(
                "sessions.state: shared opens one session for all callers, which may keep the first caller's "
                "parameters from auth.forward_query. Remove one of the two"
            )
        return self


class LogSettings(Section):
    level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="The least level that is written."
    )
    format: Literal["auto", "json", "text"] = Field(
        default="auto", description="`auto`: text on a terminal, else JSON."
    )
    wire: bool = Field(default=False, description="Logs each message on both sides, without its secrets.")


class Settings(Section):
    listen: Address = Field(default=HostPort("127.0.0.1", 8080), description="Where clients connect.")
    admin_listen: Address = Field(default=HostPort("127.0.0.1", 9464), description="Health checks and metrics.")
    public_url: HttpUrl | None = Field(default=None, description="The address that clients use, behind a proxy.")
    state_keys: Annotated[Words, AfterValidator(_state_keys)] = Field(
        default=[], repr=False, description="Base64 32-byte keys for `requestState`. The first seals, and all open."
    )
    rules: Path | None = Field(default=None, description="The operator's rule file.")
    watch_config: bool = Field(default=True, description="Reloads the configuration file when it changes.")
    review: ReviewSettings = ReviewSettings()
    store: StoreSettings = StoreSettings()
    drain: DrainSettings = DrainSettings()
    record: RecordSettings = RecordSettings()
    audit: AuditSettings = AuditSettings()
    console: ConsoleSettings = ConsoleSettings()
    tracing: TracingSettings = TracingSettings()
    http: HttpSettings = HttpSettings()
    log: LogSettings = LogSettings()
    routes: dict[Annotated[str, AfterValidator(_route_name)], RouteSettings]

    @property
    def public_base(self) -> str | None:
        """The public URL that a route's prefix follows. People give it with or without `/mcp`."""
        return self.public_url and self.public_url.rstrip("/").removesuffix("/mcp")

    def prefix_of(self, name: str) -> str:
        prefix = self.routes[name].prefix
        if prefix is not None:
            return prefix
        return "" if name == DEFAULT_ROUTE else f"/{name}"

    @model_validator(mode="after")
    def _distinct_paths(self) -> Self:
        taken: dict[str, str] = {}
        for name in self.routes:
            other = taken.setdefault(self.prefix_of(name), name)
            if other != name:
                raise ValueError(f"the routes {other!r} and {name!r} have the same prefix")
        return self
