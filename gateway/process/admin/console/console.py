"""Switches the console on or off, and joins its stage to its pages."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING

from aiohttp import web

from gateway.config.settings import Settings
from gateway.config.values import is_loopback
from gateway.core.clock import Clock
from gateway.core.exchange.ports import Handler
from gateway.process.admin.console.access import ConsoleAccess
from gateway.process.admin.console.journal import Journal
from gateway.process.admin.front import Page
from gateway.proxy.route import Route
from gateway.telemetry.redaction.secrets import Secrets

if TYPE_CHECKING:
    from gateway.migration.shadow.tally import ShadowRow
    from gateway.process.admin.console.pages import ConsolePages

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; base-uri 'none'; "
        "form-action 'self'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Console:
    def __init__(self, settings: Settings, clock: Clock, secrets: Secrets) -> None:
        is_local, token = is_loopback(settings.admin_listen.host), settings.console.token
        is_on = settings.console.enabled and (is_local or token is not None)
        self._settings = settings
        self._access = ConsoleAccess(is_local, token)
        self._journal = Journal(settings, clock, secrets) if is_on else None

    def stage(self, inner: Handler) -> Handler:
        return inner if self._journal is None else self._journal.stage(inner)

    def pages(self, routes: Mapping[str, Route], shadows: "Callable[[], list[ShadowRow]]" = list) -> dict[str, Page]:
        if (journal := self._journal) is None:
            return {"/console": _needs_token} if self._settings.console.enabled else {}

        @cache
        def loaded() -> "ConsolePages":
            from gateway.process.admin.console.pages import ConsolePages  # Jinja loads at the first visit

            return ConsolePages(self._settings, routes, journal, shadows)

        views = {
            "/": lambda request: web.Response(status=302, headers={"Location": "/console"}),
            "/console": lambda request: loaded().overview(request),
            "/console/call": lambda request: loaded().call(request),
            "/console/console.css": lambda request: loaded().static_file("console.css"),
            "/console/console.js": lambda request: loaded().static_file("console.js"),
        }
        return {path: partial(self._serve, view) for path, view in views.items()}

    async def _serve(
        self, view: Callable[[web.BaseRequest], web.Response], request: web.BaseRequest
    ) -> web.StreamResponse:
        if (response := self._access.refusal(request)) is None:
            response = view(request)
        response.headers.update(_HEADERS)
        return response


async def _needs_token(request: web.BaseRequest) -> web.StreamResponse:
    return web.Response(status=404, text="Off loopback, the console is off until console.token is set.\n")
