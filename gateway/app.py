"""Wiring, start-up and shut-down."""

import asyncio
from typing import TYPE_CHECKING, Self

from gateway import __version__
from gateway.admin.console.console import Console
from gateway.admin.front import AdminFront
from gateway.auth.authenticator import build_authenticator
from gateway.cluster.replicas import Replicas
from gateway.config.settings import Settings
from gateway.config.values import ConfigError, HostPort
from gateway.drain import drain
from gateway.exchange.clock import Clock, resolve
from gateway.exchange.log import log
from gateway.listeners.http import HttpFront
from gateway.listeners.server import HttpServer
from gateway.listeners.site import Site
from gateway.migration.recorder import Recorder
from gateway.pipeline import Shared
from gateway.route import Route
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.traces import Traces

if TYPE_CHECKING:
    from gateway.cluster.store import Store


class Gateway:
    """Make it inside a running event loop. `async with` serves HTTP, and closes everything afterwards."""

    def __init__(self, settings: Settings, clock: Clock | None = None, store: "Store | None" = None) -> None:
        """`store` stands in for the one that `settings.store` names."""
        self.settings = settings
        self.shared = shared = Shared(settings, clock)
        self.clock = shared.clock
        self.metrics = Metrics()
        self.cluster = self._open_cluster(store)
        self._traces = Traces(settings.tracing)
        self._recorder = Recorder(settings.record, self.clock, settings)
        console = Console(settings, self.clock)
        outer, inner = [self._traces.server_stage, console.stage, self._recorder.stage], [self._traces.client_stage]
        self.routes = {
            name: Route(name, shared, self.metrics, self.cluster.links(name), outer, inner) for name in settings.routes
        }
        self.admin = AdminFront(self.metrics, {name: r.pipeline.upstream.is_ready for name, r in self.routes.items()})
        self.admin.pages |= console.pages(self.routes)
        self.address: HostPort | None = None
        self.admin_address: HostPort | None = None
        self._front: HttpFront | None = None
        self._servers: list[HttpServer] = []

    async def __aenter__(self) -> Self:
        try:
            await self.serve_http()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def url_of(self, route: str) -> str:
        return f"{self._front.scheme if self._front else 'http'}://{self.address}{self.settings.prefix_of(route)}/mcp"

    async def serve_http(self) -> None:
        await self.cluster.start()
        self._front = HttpFront(self.settings, [self._site(route) for route in self.routes.values()], self.clock)
        self._servers.append(server := HttpServer(self._front, self.settings.http))
        self.address = await server.start(self.settings.listen, "--listen", self._front.tls)
        await self.serve_admin()
        for route in self.routes.values():
            route.pipeline.upstream.warm()
            log.info("listening", route=route.name, url=self.url_of(route.name), version=__version__)

    def _open_cluster(self, store: "Store | None") -> Replicas:
        if store is None and self.settings.store.url is None:
            return Replicas()
        from gateway.cluster.cluster import Cluster, open_store  # a lone gateway never loads it

        return Cluster(store or open_store(self.settings), self.shared, self.metrics)

    def _site(self, route: Route) -> Site:
        prefix = self.settings.prefix_of(route.name)
        authenticator = build_authenticator(self.settings, route.name, self.clock)
        site = Site(route.name, prefix, route.endpoint, authenticator, route.settings.limits, route.observer.refused)
        return self.cluster.join(route, site)

    async def serve_admin(self) -> None:
        self._servers.append(server := HttpServer(self.admin))
        try:
            self.admin_address = await server.start(self.settings.admin_listen, "--admin-listen")
        except ConfigError as error:
            if "admin_listen" in self.settings.model_fields_set:
                raise
            # Nobody asked for this port, and a second gateway on one machine should still start.
            log.warning("no_admin_port", error=str(error))
        else:
            log.info("admin_listening", url=f"http://{self.admin_address}")

    async def drain(self) -> None:
        self.admin.is_draining = True
        await drain(self.settings.drain, self.clock, self.routes.values(), self._servers[0], self.cluster)
        await self._close_routes()

    async def _close_routes(self) -> None:
        if self.admin.drained.done():
            return
        self.admin.is_draining = True
        self.cluster.hand_over()
        await asyncio.gather(*(route.close() for route in self.routes.values()))
        await self.cluster.close()
        resolve(self.admin.drained)

    async def close(self) -> None:
        await self._close_routes()
        if self._front is not None:
            await self._front.close()
        await asyncio.gather(*(server.close() for server in self._servers))
        for part in (self.shared, self._recorder, self._traces):
            part.close()
