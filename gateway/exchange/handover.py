"""What lets another replica carry on a call whose own replica has gone."""

from collections.abc import Awaitable, Callable

from gateway.exchange.call import Call
from gateway.wire.codec import Json


class Handover:
    """This form is for a gateway with no store, whose calls never move. cluster/handover.py has the other."""

    # A request that is open on a legacy server. Another replica can resume its stream.

    def offer_request(self, call: Call, describe: Callable[[], Json | None]) -> None:
        """`describe` says how to pick the request up as it then stands, or gives None if that is impossible."""

    def withdraw_request(self, call: Call) -> Callable[[], Awaitable[bool]] | None:
        """Ends the offer. If this returns a check, the server may hear no more of the call unless the check passes."""
        return None

    def inherited_request(self, call: Call) -> Json | None:
        """Another replica's description. The request is then already running, and must not be sent again."""
        return None

    def was_sent_elsewhere(self, call: Call) -> bool:
        return self.inherited_request(call) is not None


NO_HANDOVER = Handover()
