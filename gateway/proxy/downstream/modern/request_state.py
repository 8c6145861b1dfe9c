"""`requestState`: what it binds, and why one is refused."""

from typing import Any, NamedTuple, Self

from gateway.auth import scopes
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import StateFault
from gateway.core.wire import codec, mcp
from gateway.core.wire.codec import Json
from gateway.core.wire.sealing import BrokenSealError, Sealer, UnknownKeyError

_PURPOSE = "requestState"


class RequestState(NamedTuple):
    """What the token holds. The field names are a stored format: add to them, with defaults, but change none."""

    route: str
    caller: str
    method: str
    params: str
    expires: float
    # Set for a call that is parked in a gateway.
    replica: str | None = None
    call: str | None = None
    round: int = 0
    # For a replayable call: each earlier question's digest with its answer. The client carries them; no store does.
    answers: list[list[Any]] | None = None
    # Otherwise: a modern server's own state, if it gave any, sealed to the caller.
    server_state: str | None = None
    # What the operator's rules required of the first request.
    needed_scopes: list[str] | None = None
    # Which of the route's servers asked, if it had several.
    server: str | None = None
    # For a call that moves with its review: `case_id`, `number`, and the `key` of the link if this round asks it.
    review: Json | None = None
    # Set on a modern server's own round if the server alone checks the caller, whose token may then be refreshed.
    server_checks_caller: bool | None = None

    @classmethod
    def of(cls, call: Call, params: Json, expires: float) -> Self:
        """Binds a state to the call's route, caller and method, and to the parameters as the client sent them."""
        needed = list(scopes.needed_by(call)) or None
        bound = call.route, call.caller.owner, call.method, digest_of(params), round(expires, 3)
        return cls(*bound, needed_scopes=needed, server=call.placement.server)

    def seal(self, sealer: Sealer) -> str:
        members = {name: value for name, value in zip(self._fields, self, strict=True) if value is not None}
        return sealer.seal(_PURPOSE, codec.dumps(members))

    def check(self, retry: Call) -> None:
        if self.route != retry.route:
            raise StateFault("wrong_route", "The requestState was issued for another server behind this gateway.")
        may_have_new_token = self.server_checks_caller and not retry.caller.verified
        if self.caller != retry.caller.owner and not may_have_new_token:
            raise StateFault(
                "wrong_caller",
                "The requestState was issued to other credentials. If your token was refreshed, start the call again; "
                "the operator can avoid this by letting the gateway verify tokens by JWKS.",
            )
        if self.method != retry.method or self.params != digest_of(retry.params):
            raise StateFault(
                "wrong_request", "The requestState belongs to another request. Retry with the original parameters."
            )
        scopes.require(retry.caller, self.needed_scopes or ())


def digest_of(params: Json) -> str:
    """`_meta` is left out, because progress tokens and trace context change from round to round."""
    return codec.digest(mcp.apart_from_meta(params))


def open_state(sealer: Sealer, token: str) -> RequestState:
    try:
        members = codec.loads(sealer.open(_PURPOSE, token))
    except UnknownKeyError:
        raise StateFault(
            "unknown_key",
            "The requestState was sealed with a key that this gateway does not have: it was restarted, or its replicas "
            "do not share MCP_GATEWAY_STATE_KEYS. Start the call again.",
        ) from None
    except BrokenSealError:
        raise StateFault("tampered", "The requestState was altered. Send it back exactly as it was given.") from None
    return RequestState(**{name: members[name] for name in RequestState._fields if name in members})


def expired() -> StateFault:
    return StateFault(
        "expired", "The requestState has expired: the answer came too late (--park-timeout). Start again."
    )
