from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web

from gateway.config.settings import Settings
from gateway.exchange.clock import Clock
from gateway.exchange.ports import Handler
from gateway.route import Route


class Console:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        pass

    def stage(self, inner: Handler) -> Handler:
        return inner

    def pages(
        self, routes: Mapping[str, Route]
    ) -> dict[str, Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]]:
        return {}
