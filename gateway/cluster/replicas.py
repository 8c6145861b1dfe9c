"""What a gateway needs of the other replicas."""

from typing import TYPE_CHECKING

from gateway.proxy.listeners.site import Site
from gateway.proxy.pipeline import Additions
from gateway.proxy.route import Route

if TYPE_CHECKING:
    from gateway.proxy.stages.reviews.status import OtherReplicas


class Replicas:
    """This form is for a gateway with no store, which owns every request. `Cluster` is the form with a store."""

    def add_links(self, route: str, added: Additions) -> Additions:
        """Adds the parts through which a route's work reaches other replicas."""
        return added

    def join(self, route: Route, site: Site) -> Site:
        """Returns a site that takes each request to the replica that owns it."""
        return site

    def share_reviews(self) -> "OtherReplicas | None":
        """The way to the reviews that other replicas hold."""
        return None

    async def start(self) -> None:
        """Tells the other replicas that this one is alive."""

    @property
    def has_joined(self) -> bool:
        """Whether this replica has ever reached its store. A later outage must not take all replicas out of service."""
        return True

    async def begin_drain(self) -> bool:
        """Returns whether other replicas have heard, and will relay retries and answers to this one."""
        return False

    def end_streams(self) -> None:
        """Ends the relayed streams that only wait for news."""

    @property
    def is_busy(self) -> bool:
        """Whether some request is still on its way to its owner, or being relayed."""
        return False

    def leave_waiting_calls(self) -> bool:
        """Leaves in the store the calls that wait with nothing open on the server. Returns whether there were any."""
        return False

    def hand_over(self) -> None:
        """Leaves to other replicas the calls that they can finish. It comes just before the routes close."""

    async def close(self) -> None:
        """Finishes its writes to the store, and leaves the group."""
