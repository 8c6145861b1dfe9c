"""What one route uses of the cluster."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.cluster.dispatch.relay import ReplicaRelay
from gateway.cluster.store.membership import Membership
from gateway.cluster.store.records import Records
from gateway.cluster.takeover.claims import Claims
from gateway.cluster.takeover.takeover import Takeover
from gateway.core.exchange.reply import Incoming, Reply
from gateway.proxy.route import Route
from gateway.telemetry.metrics import Metrics


@dataclass(slots=True)
class Services:
    """A route, and the parts of the cluster that its dispatchers use."""

    route: Route
    records: Records
    membership: Membership
    relay: ReplicaRelay
    claims: Claims
    takeover: Takeover
    metrics: Metrics
    # Called when the store is back, and may have lost records.
    on_reconnect: list[Callable[[], object]] = field(default_factory=list)

    @property
    def replica(self) -> str:
        return self.membership.replica

    async def forward(self, replica: str, incoming: Incoming, reply: Reply, *, is_stream: bool = False) -> None:
        self.metrics.relayed.labels(self.route.name).inc()
        await self.relay.forward(replica, self.route.name, incoming, reply, is_stream=is_stream)

    async def forward_if_alive(self, owner: str, incoming: Incoming, reply: Reply, *, is_stream: bool = False) -> bool:
        """Returns False, and does nothing, if the owner is this replica or is dead. It may raise `RelayBroke`."""
        if owner == self.replica or await self.membership.status_of(owner) == "dead":
            return False
        await self.forward(owner, incoming, reply, is_stream=is_stream)
        return True
