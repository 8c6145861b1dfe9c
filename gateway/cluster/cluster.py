"""This process's part in a group of replicas."""

from collections.abc import Mapping
from dataclasses import replace

from gateway.cluster.endpoint import ClusterEndpoint
from gateway.cluster.membership import Membership
from gateway.cluster.records import Records
from gateway.cluster.relay import Relay
from gateway.cluster.services import Services
from gateway.cluster.store import Store, StoreDown
from gateway.cluster.stream_posts import StreamPosts
from gateway.config.settings import Settings
from gateway.config.values import ConfigError
from gateway.exchange.faults import Fault
from gateway.exchange.reply import Endpoint, Incoming, Reply, refuse
from gateway.listeners.site import Site
from gateway.pipeline import Shared
from gateway.route import Route
from gateway.telemetry.metrics import Metrics
from gateway.wire import jsonrpc


def open_store(settings: Settings) -> Store:
    if not settings.state_keys:
        raise ConfigError(
            "replicas that share a store must share a state key. "
            "Make one with `mcp-era-gateway keygen`, and give it to each in MCP_GATEWAY_STATE_KEYS."
        )
    try:
        from gateway.cluster.redis_store import RedisStore
    except ImportError:
        raise ConfigError("--store needs the redis extra: install the gateway as '.[redis]'") from None
    return RedisStore(settings.store)


class Cluster:
    def __init__(self, store: Store, shared: Shared, routes: Mapping[str, Route], metrics: Metrics) -> None:
        self._store = store
        self._streams: dict[str, Endpoint] = {}
        self._timeout = shared.settings.store.timeout
        self.membership = Membership(store, shared.replica, shared.settings.store.lease)
        self.records = Records(store, shared.sealer)
        self.relay = Relay(store, shared.sealer, self.membership, self._serve_relayed)
        self.endpoints = {
            name: ClusterEndpoint(Services(route, self.records, self.membership, self.relay, metrics))
            for name, route in routes.items()
        }
        metrics.store_up.set_function(lambda: store.is_up)

    def join(self, site: Site) -> Site:
        def join_streams(local: Endpoint) -> Endpoint:
            self._streams[site.name] = local
            return StreamPosts(self.endpoints[site.name].services, local)

        prefix = f"{self.membership.replica}."
        return replace(site, endpoint=self.endpoints[site.name], stream_id_prefix=prefix, join_streams=join_streams)

    def _serve_relayed(self, route: str, incoming: Incoming, reply: Reply) -> None:
        if incoming.headers is None and route in self._streams:
            self._streams[route].handle(incoming, reply)
        elif route in self.endpoints:
            self.endpoints[route].handle(incoming, reply)
        else:
            refuse(reply, jsonrpc.id_of(incoming.message), Fault("wrong_route", "The replicas have different routes."))

    @property
    def is_busy(self) -> bool:
        return any(endpoint.dispatching for endpoint in self.endpoints.values())

    async def begin_drain(self) -> bool:
        """Whether the other replicas heard. They now take over this one's sessions, as their next requests come."""
        self.membership.is_draining = True
        try:
            await self.membership.renew()
        except StoreDown:
            return False
        return True

    def hand_over(self) -> None:
        self.membership.is_draining = True
        for endpoint in self.endpoints.values():
            endpoint.retries.hand_over()

    async def close(self) -> None:
        for endpoint in self.endpoints.values():
            endpoint.sessions.records.close()
        await self.records.flush(self._timeout)
        await self.relay.close(self._timeout)
        await self.membership.leave()
        await self._store.close()
