"""What both eras of an upstream share: the route's settings, its way to the server, and its sessions."""

import asyncio
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from yarl import URL

from gateway import __version__
from gateway.auth.proxies import proxy_for
from gateway.auth.secret_sources import OwnHeaders, SeenSecrets, child_credentials
from gateway.auth.tls import client_context
from gateway.config.settings import RouteSettings
from gateway.core.background import cancel_and_wait
from gateway.core.clock import Clock
from gateway.core.exchange.call import Client
from gateway.core.exchange.conversation import LostStates
from gateway.core.exchange.faults import NotDelivered
from gateway.core.exchange.ports import Upstream
from gateway.core.wire import codec
from gateway.limits.memory import budget_for
from gateway.proxy.upstream.oauth.source import TokenSource
from gateway.proxy.upstream.pool import Pool
from gateway.proxy.upstream.transports.http_client import HttpClient
from gateway.proxy.upstream.transports.launcher import Launcher
from gateway.telemetry.redaction.secrets import ServerSecrets
from gateway_rules import Translation

if TYPE_CHECKING:
    from gateway.telemetry.redaction.wire_log import WireLog

T = TypeVar("T")

GATEWAY_INFO = {"name": "mcp-era-gateway", "version": __version__}
# How long a cancelled call may take to tell its server.
CANCEL_SECONDS = 3.0


def token_source_for(settings: RouteSettings, clock: Clock, seen: SeenSecrets) -> TokenSource | None:
    grant = settings.upstream.oauth_grant
    if grant == "authorization_code":
        from gateway.proxy.upstream.oauth.personal import PersonalTokens

        return PersonalTokens(settings.upstream, clock, seen)
    if grant != "none":
        from gateway.proxy.upstream.oauth.unattended import UnattendedTokens

        return UnattendedTokens(settings, clock, seen)
    return None


def allowing_for_sign_in(upstream: Upstream, tokens: TokenSource | None) -> Upstream:
    if tokens is None:
        return upstream
    from gateway.proxy.upstream.oauth.personal import PersonalTokens, UpstreamWithSignIn

    return UpstreamWithSignIn(upstream, tokens) if isinstance(tokens, PersonalTokens) else upstream


def declared_capabilities(client: Client, revision: str) -> codec.Json:
    """What a server of this revision is told that the client can do."""
    if client.revision == revision:
        return client.capabilities
    translation = Translation(client.revision, revision, dumps=codec.dumps_text, fired=lambda rule: None)
    declared = translation.client_capabilities(client.capabilities)
    # A review can show the modes that the client's revision does not have.
    return declared | {"elicitation": client.capabilities["elicitation"]} if client.reviewed_modes else declared


def _with_credentials(settings: RouteSettings, seen: SeenSecrets) -> RouteSettings:
    """A child gets the gateway's own secrets among its variables."""
    upstream = settings.upstream.model_copy(
        update={"env": settings.upstream.env | child_credentials(settings.upstream, seen)}
    )
    return settings.model_copy(update={"upstream": upstream})


def check_target(settings: RouteSettings, clock: Clock) -> None:
    """Raises the `ConfigError` that a `Target` would, and leaves nothing open."""
    client_context("upstream.tls", settings.upstream.tls, clock)
    seen = SeenSecrets()
    token_source_for(settings, clock, seen)
    budget_for(settings.limits)
    if settings.upstream.url:
        OwnHeaders(settings.upstream, clock, seen)
        proxy_for(URL(settings.upstream.url), settings.upstream.proxy)
    else:
        child_credentials(settings.upstream, seen)


class Target:
    """The server behind a route. Exactly one of `http` and `launcher` is set."""

    def __init__(
        self,
        route: str,
        settings: RouteSettings,
        clock: Clock,
        wire_log: "WireLog | None",
        lost_states: LostStates,
        seen: SeenSecrets,
    ) -> None:
        self.secrets = ServerSecrets(settings.upstream, seen)
        self.route = route
        self.wire_log = wire_log
        self.settings = settings
        self.clock = clock
        # Turns pace calls as the pauses for I/O do, so they follow the event loop's own time.
        self.pacing_clock = Clock()
        self.pool = Pool(settings, clock)
        self.lost_states = lost_states
        # Something shows that another server may now be at the address, such as a session that it does not know.
        self.may_have_changed = False
        tls = client_context("upstream.tls", settings.upstream.tls, clock)
        self.tokens = token_source_for(settings, clock, seen)
        self.http = None
        if settings.upstream.url:
            self.http = HttpClient(settings, OwnHeaders(settings.upstream, clock, seen), tls, self.tokens, wire_log)
        self.launcher = (
            None if self.http else Launcher(route, _with_credentials(settings, seen), self.pool.max_total, clock)
        )

    def follow_limits(self) -> None:
        """After a reload."""
        self.pool.follow_limits()
        if self.launcher is not None:
            self.launcher.set_max_processes(self.pool.max_total)

    async def within_startup(self, handshake: Coroutine[Any, Any, T]) -> T:
        budget = self.settings.timeouts.startup
        task = asyncio.ensure_future(handshake)
        try:
            if await self.clock.wait(budget, task):
                return task.result()
        finally:
            await cancel_and_wait(task)
        raise NotDelivered(
            "startup_timeout", f"The server did not finish its handshake within {budget:g} s (timeouts.startup)."
        )

    async def close(self) -> None:
        if self.launcher is not None:  # or each session that ends would be followed by a spare
            self.launcher.stop_keeping_spare()
        await self.pool.close(CANCEL_SECONDS)
        if self.http is not None:
            await self.http.close()
        if self.tokens is not None:
            await self.tokens.close()
        if self.launcher is not None:
            await self.launcher.close()
