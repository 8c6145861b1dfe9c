"""What a gateway needs of the other replicas. `Cluster` is the form with a store, and is loaded only then."""

from typing import Protocol

from gateway.listeners.site import Site
from gateway.route import ReplicaLinks, Route


class Replicas(Protocol):
    def links(self, route: str) -> ReplicaLinks:
        """The parts that a route is built with."""

    def join(self, route: Route, site: Site) -> Site:
        """Returns a site that takes each request to the replica that owns it."""

    async def start(self) -> None: ...

    async def begin_drain(self) -> bool:
        """Returns whether other replicas have heard, and will relay retries and answers to this one."""

    def end_streams(self) -> None:
        """Ends the relayed streams that only wait for news."""

    @property
    def is_busy(self) -> bool:
        """Whether some request is still on its way to its owner, or being relayed."""

    def hand_over(self) -> None:
        """Leaves to other replicas the calls that they can finish. It comes just before the routes close."""

    async def close(self) -> None: ...


class NoReplicas:
    """For a gateway with no store, which owns every request."""

    is_busy = False

    def links(self, route: str) -> ReplicaLinks:
        return ReplicaLinks()

    def join(self, route: Route, site: Site) -> Site:
        return site

    async def start(self) -> None:
        pass

    async def begin_drain(self) -> bool:
        return False

    def end_streams(self) -> None:
        pass

    def hand_over(self) -> None:
        pass

    async def close(self) -> None:
        pass
