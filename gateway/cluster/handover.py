"""Moves a call to another replica when its own has gone."""

from collections.abc import Awaitable, Callable
from weakref import WeakKeyDictionary

from gateway.exchange.call import Call
from gateway.exchange.handover import Handover
from gateway.wire.codec import Json


class StoreHandover(Handover):
    """The `Handover` of a gateway with a store."""

    def __init__(self) -> None:
        self._offers: dict[Call, Callable[[], Json | None]] = {}
        self._checks: dict[Call, Callable[[], Awaitable[bool]]] = {}
        self._requests: WeakKeyDictionary[Call, Json] = WeakKeyDictionary()

    # Requests that are open on a legacy server. `SharedCall` saves them, and `RetryDispatcher` takes them over.

    def offer_request(self, call: Call, describe: Callable[[], Json | None]) -> None:
        self._offers[call] = describe

    def describe_request(self, call: Call) -> Json | None:
        return self._offers[call]() if call in self._offers else None

    def guard_request(self, call: Call, is_still_ours: Callable[[], Awaitable[bool]]) -> None:
        """Another replica may take the request over from now on."""
        self._checks[call] = is_still_ours

    def unguard_request(self, call: Call) -> None:
        self._checks.pop(call, None)

    def withdraw_request(self, call: Call) -> Callable[[], Awaitable[bool]] | None:
        self._offers.pop(call, None)
        return self._checks.pop(call, None)

    def inherit_request(self, call: Call, description: Json) -> None:
        self._requests[call] = description

    def inherited_request(self, call: Call) -> Json | None:
        return self._requests.get(call)
