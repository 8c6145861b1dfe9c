"""What a listener needs to serve one route."""

from collections.abc import Callable
from dataclasses import dataclass

from gateway.auth.authenticator import Authenticator
from gateway.config.limits import LimitSettings
from gateway.exchange.faults import Fault
from gateway.exchange.reply import Endpoint


@dataclass(slots=True)
class Site:
    name: str
    prefix: str
    endpoint: Endpoint
    authenticator: Authenticator
    limits: LimitSettings
    on_refusal: Callable[[Fault], None]
