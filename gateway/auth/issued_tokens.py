"""The latest tokens that this process got for its servers, so that whatever stores traffic can leave them out."""

from collections import OrderedDict, deque

from gateway.core.bounded import drop_oldest
from gateway.core.exchange.call import Caller

_MAX_OWNERS = 10_000
# An earlier token stays in use for as long as a call that was sent with it.
_TOKENS_KEPT = 8

# By the server's URL for the tokens that all callers share, and by the caller for exchanged ones.
_shared: dict[str, deque[str]] = {}
_of_caller: OrderedDict[str, deque[str]] = OrderedDict()


def note_shared_token(server: str, token: str) -> None:
    tokens = _shared.setdefault(server, deque(maxlen=_TOKENS_KEPT))
    if token not in tokens:
        tokens.append(token)


def note_callers_token(caller: Caller, token: str) -> None:
    _of_caller.setdefault(caller.id, deque(maxlen=_TOKENS_KEPT)).append(token)
    _of_caller.move_to_end(caller.id)
    drop_oldest(_of_caller, keep=_MAX_OWNERS)


def issued_tokens(caller: Caller | None = None) -> list[str]:
    """Those that a server may echo in this caller's calls."""
    own = _of_caller.get(caller.id, ()) if caller else ()
    return [token for tokens in (*_shared.values(), own) for token in tokens]
