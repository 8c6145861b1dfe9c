"""The credentials that a command gives its server."""

import contextlib

from gateway.auth.secret_sources import child_credentials
from gateway.config.settings import Settings
from gateway.config.values import ConfigError
from gateway.core.exchange.call import LOCAL_CALLER
from gateway.telemetry.redaction.secrets import Secrets


def own_credentials(settings: Settings) -> frozenset[str]:
    [route] = settings.routes
    with contextlib.suppress(ConfigError):  # the upstream reports it
        child_credentials(settings.routes[route].upstream)
    return Secrets(settings).of(route, LOCAL_CALLER, only_certain=True).values
