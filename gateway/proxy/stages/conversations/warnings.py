"""Says at start-up where the settings cannot keep a legacy server's state."""

from gateway.config.settings import Settings
from gateway.config.values import is_loopback
from gateway.core.log import log

_ANONYMOUS = (
    "Clients with no credentials keep a legacy server's state only if they return cookies. "
    "For the others use sessions.state: handles, or sessions.state: none if the server keeps no state."
)
_REPLICAS = (
    "Each replica has its own sessions with a legacy server, so a conversation's state is split among them. "
    "Use sessions.state: kept or handles, or sessions.state: none if the server keeps no state."
)


def warn_where_state_is_not_kept(settings: Settings, route: str) -> None:
    own = settings.routes[route]
    if own.upstream.era == "modern":
        return
    sessions, is_local = own.sessions, is_loopback(settings.listen.host) and settings.public_url is None
    has_strangers = sessions.anonymous == "isolated" or (sessions.anonymous == "auto" and not is_local)
    if own.auth.mode == "forward" and has_strangers and sessions.state in ("auto", "kept"):
        log.warning("state_not_kept", route=route, error=_ANONYMOUS)
    if settings.store.url is not None and sessions.state in ("auto", "shared"):
        log.warning("state_not_kept", route=route, error=_REPLICAS)
