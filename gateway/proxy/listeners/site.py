"""What a listener needs to serve one route."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.auth.authenticator import Authenticator
from gateway.config.limits import LimitSettings
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.reply import Endpoint


@dataclass(slots=True)
class Site:
    """One route, as the HTTP listeners see it."""

    name: str
    prefix: str
    endpoint: Endpoint
    authenticator: Authenticator
    limits: LimitSettings
    on_refusal: Callable[[Fault], None]
    # Among replicas, an HTTP+SSE stream's id names the one that holds it, and its POSTs may arrive at any.
    stream_id_prefix: str = ""
    join_streams: Callable[[Endpoint], Endpoint] = field(default=lambda local: local)
    # How long a legacy client should wait before it resumes a call's stream. None leaves that to the client.
    resume_delay: Callable[[], float | None] = field(default=lambda: None)
