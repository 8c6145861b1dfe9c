"""Decides which parameters of a client's query string reach the server."""

import re
from dataclasses import replace
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from gateway.auth.identity import variant_of
from gateway.config.settings import RouteSettings
from gateway.core.exchange.call import Caller
from gateway.core.log import log

_MAX_LOGGED_NAMES = 64
# Any other name may be a key that was pasted with no name of its own.
_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.\[\]-]{0,23}")


class QueryAllowlist:
    """A server may read its options from the query, as in `?read_only=true`, so none is dropped without a word."""

    def __init__(self, route: str, settings: RouteSettings) -> None:
        urls = [server.url for server in settings.servers if server.url is not None]
        self._route = route
        self._is_http = bool(urls)
        self._operators_names = {name for url in urls for name, _ in _parameters(urlsplit(url).query)}
        self._crossing = set(settings.auth.forward_query) - self._operators_names if self._is_http else set()
        self._logged: set[str] = set()

    def add_to(self, caller: Caller, query: str) -> Caller:
        """Requests that differ in what crosses are different callers, because a session may keep the first query."""
        crossing = []
        for name, value in _parameters(query):
            if name in self._crossing:
                crossing.append((name, value))
            else:
                self._log_once(name if _PLAIN_NAME.fullmatch(name) else "(not shown)")
        if not crossing:
            return caller
        # It is written anew, so that no server can find a second parameter inside a value, as some do after `;`.
        written = urlencode(sorted(crossing, key=lambda pair: pair[0]), quote_via=quote, errors="surrogateescape")
        return replace(caller, id=variant_of(caller.id, written), query=written)

    def _log_once(self, name: str) -> None:
        if name in self._logged or len(self._logged) >= _MAX_LOGGED_NAMES:
            return
        self._logged.add(name)
        if not self._is_http:
            cause = "A stdio server has no query string."
        elif name in self._operators_names:
            cause = "The upstream's URL sets it, and clients cannot change that."
        else:
            cause = "List it in auth.forward_query if the server should get it."
        log.warning("query_parameter_dropped", route=self._route, name=name, error=cause)


def _parameters(query: str) -> list[tuple[str, str]]:
    return parse_qsl(query, keep_blank_values=True, errors="surrogateescape")
