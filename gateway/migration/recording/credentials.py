"""The credentials that a command gives its server."""

from gateway.config.settings import Settings
from gateway.core.exchange.call import LOCAL_CALLER
from gateway.telemetry.redaction.secrets import Secrets


def own_credentials(settings: Settings) -> frozenset[str]:
    [route] = settings.routes
    return Secrets(settings).of(route, LOCAL_CALLER, only_certain=True).values
