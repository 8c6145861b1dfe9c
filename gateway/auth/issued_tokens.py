"""The latest secrets that this process read or was issued for its servers, so that its output can leave them out."""

from collections import OrderedDict, deque
from collections.abc import Iterator

from yarl import URL

from gateway.config.upstream import CredentialSettings, UpstreamSettings
from gateway.core.bounded import drop_oldest
from gateway.core.exchange.call import Caller

_MAX_CALLERS = 10_000
# An earlier secret stays in use for as long as a call that was sent with it.
_VERSIONS_KEPT = 8
# A caller may have many sessions, each with cookies of its own.
_COOKIES_KEPT = 32

# By a credential's file or variable, or by the server's URL for the tokens that all callers share.
_shared: dict[object, deque[str]] = {}
_of_caller: OrderedDict[tuple[str, str], deque[str]] = OrderedDict()


def note_credential(source: CredentialSettings, secret: str) -> None:
    _note(_shared.setdefault(source.file or source.env, deque(maxlen=_VERSIONS_KEPT)), secret)


def note_shared_token(server: str, token: str) -> None:
    _note(_shared.setdefault(_key_of(server), deque(maxlen=_VERSIONS_KEPT)), token)


def note_callers_token(caller: Caller, token: str, *, is_cookie: bool = False) -> None:
    key, kept = ((caller.id, "cookie"), _COOKIES_KEPT) if is_cookie else ((caller.id, "token"), _VERSIONS_KEPT)
    _note(_of_caller.setdefault(key, deque(maxlen=kept)), token)
    _of_caller.move_to_end(key)
    drop_oldest(_of_caller, keep=_MAX_CALLERS)


def recent_secrets(upstream: UpstreamSettings, caller: Caller) -> Iterator[str]:
    """Those that this server may repeat in this caller's calls."""
    sources = [source.file or source.env for source in upstream.credentials.values()]
    for key in (*sources, upstream.url and _key_of(upstream.url)):
        yield from _shared.get(key, ())
    for kind in ("token", "cookie"):
        yield from _of_caller.get((caller.id, kind), ())


def all_shared_secrets() -> list[str]:
    """For a command, whose servers are all there are."""
    return [secret for versions in _shared.values() for secret in versions]


def _key_of(server: str) -> URL:
    return URL(server).with_user(None).with_fragment(None)


def _note(versions: deque[str], secret: str) -> None:
    if secret not in versions:
        versions.append(secret)
