"""Builds a route's source of tokens. Each kind is imported only where it is used."""

from gateway.config.settings import RouteSettings
from gateway.core.clock import Clock
from gateway.core.exchange.ports import Upstream
from gateway.proxy.upstream.oauth.source import TokenSource


def token_source_for(settings: RouteSettings, clock: Clock) -> TokenSource | None:
    grant = settings.upstream.oauth_grant
    if grant == "authorization_code":
        from gateway.proxy.upstream.oauth.personal import PersonalTokens

        return PersonalTokens(settings.upstream, clock)
    if grant != "none":
        from gateway.proxy.upstream.oauth.unattended import UnattendedTokens

        return UnattendedTokens(settings, clock)
    return None


def allowing_for_sign_in(upstream: Upstream, tokens: TokenSource | None) -> Upstream:
    if tokens is None:
        return upstream
    from gateway.proxy.upstream.oauth.personal import PersonalTokens, UpstreamWithSignIn

    return UpstreamWithSignIn(upstream, tokens) if isinstance(tokens, PersonalTokens) else upstream
