"""What one route uses of the cluster."""

from dataclasses import dataclass

from gateway.cluster.membership import Membership
from gateway.cluster.records import Records
from gateway.cluster.relay import Relay
from gateway.exchange.reply import Incoming, Reply
from gateway.route import Route
from gateway.telemetry.metrics import Metrics


@dataclass(slots=True)
class Services:
    route: Route
    records: Records
    membership: Membership
    relay: Relay
    metrics: Metrics

    @property
    def replica(self) -> str:
        return self.membership.replica

    async def forward(self, replica: str, incoming: Incoming, reply: Reply, *, is_stream: bool = False) -> None:
        self.metrics.relayed.labels(self.route.name).inc()
        await self.relay.forward(replica, self.route.name, incoming, reply, is_stream=is_stream)
