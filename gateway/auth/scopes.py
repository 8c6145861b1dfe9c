"""The scopes that a call needed. Whatever carries it on, or fetches its outcome, needs them too."""

from collections.abc import Sequence

from gateway.core.exchange.call import Call, Caller
from gateway.core.exchange.faults import Challenge


def holds(caller: Caller, scopes: Sequence[str]) -> bool:
    return not scopes or (caller.verified and caller.scopes.issuperset(scopes))


def require(caller: Caller, scopes: Sequence[str]) -> None:
    if holds(caller, scopes):
        return
    listed = " ".join(scopes)
    cause = f"This needs the scopes: {listed}."
    if not caller.verified:
        cause += " The gateway did not verify these credentials, so they hold none; the operator must set auth.mode."
    raise Challenge(403, f'Bearer error="insufficient_scope", scope="{listed}"', cause)


def guard(call: Call, scopes: Sequence[str]) -> None:
    """Requires the scopes of the caller, and notes them on the call: one subject's tokens can differ in scope."""
    if scopes:
        require(call.caller, scopes)
        call.needed_scopes = tuple(dict.fromkeys((*call.needed_scopes, *scopes)))
