"""Matches a retry to the round that it answers, where a modern client drives a modern server's rounds itself.

Each round is a call of its own there. The gateway holds nothing open, and the retry may never come.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

from gateway.core.exchange.call import Call
from gateway.core.wire import codec, jsonrpc, mcp
from gateway.core.wire.codec import Json

T = TypeVar("T")


def round_key(call: Call, message: Json) -> str:
    """It is the same for an `input_required` result and for the retry that answers it."""
    params = {name: value for name, value in call.params.items() if name != "_meta"}
    return codec.digest([call.route, call.caller.owner, call.method, params, message.get("requestState")])


def requests_in(result: Json) -> dict[str, Json]:
    """The questions of an `input_required` result, by the server's keys."""
    requests = jsonrpc.object_at(result, "inputRequests").items()
    known = tuple(mcp.QUESTION_KINDS)
    return {key: request for key, request in requests if isinstance(request, dict) and request.get("method") in known}


@dataclass(slots=True, eq=False)
class OpenRound(Generic[T]):
    key: str
    details: T


class OpenRounds(Generic[T]):
    """Rounds that may still get a retry, oldest first."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._in_order: dict[OpenRound[T], None] = {}
        self._by_key: dict[str, list[OpenRound[T]]] = {}

    def all(self) -> list[OpenRound[T]]:
        return list(self._in_order)

    def add(self, round_: OpenRound[T]) -> OpenRound[T] | None:
        """At the limit, the oldest round is dropped and returned."""
        self._in_order[round_] = None
        self._by_key.setdefault(round_.key, []).append(round_)
        if len(self._in_order) <= self._limit:
            return None
        self.remove(oldest := next(iter(self._in_order)))
        return oldest

    def find(self, key: str) -> list[OpenRound[T]]:
        """Equal calls of one caller share a key if the server gives them no state, or the same."""
        return list(self._by_key.get(key, ()))

    def remove(self, round_: OpenRound[T]) -> None:
        if round_ in self._in_order:
            del self._in_order[round_]
            self._by_key[round_.key].remove(round_)
            if not self._by_key[round_.key]:
                del self._by_key[round_.key]
