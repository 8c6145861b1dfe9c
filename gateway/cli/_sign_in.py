"""A person's sign-in to a server, for the commands that a person runs."""

from collections.abc import Iterable

from gateway.auth.secret_sources import own_header_names
from gateway.config.oauth import OAuthSettings
from gateway.config.settings import Settings
from gateway.config.upstream import UpstreamSettings
from gateway.config.values import ConfigError


def with_sign_in(settings: Settings, header_names: Iterable[str] = ()) -> Settings:
    """For settings with one route. A server that was given no `Authorization` may ask for a sign-in in a browser."""
    [(name, route)] = settings.routes.items()
    upstream = route.upstream
    if upstream.url is None:
        return settings
    oauth = upstream.oauth or OAuthSettings()
    if "authorization" in {*header_names, *own_header_names(upstream.model_copy(update={"oauth": None}))}:
        oauth = OAuthSettings(grant="none")
    elif oauth.grant == "authorization_code" and oauth.open_browser is None:
        oauth = oauth.model_copy(update={"open_browser": True})
    route = route.model_copy(update={"upstream": upstream.model_copy(update={"oauth": oauth})})
    return settings.model_copy(update={"routes": {name: route}})


def upstream_to_sign_in_to(settings: Settings) -> UpstreamSettings:
    """For `login` and `logout`."""
    [route] = with_sign_in(settings).routes.values()
    if (oauth := route.upstream.oauth) is None:
        raise ConfigError("a sign-in is for --upstream URL. Give a command its credentials with --env.")
    if oauth.grant != "authorization_code":
        raise ConfigError("this server gets other credentials than a sign-in: see upstream.oauth.grant and its headers")
    return route.upstream
