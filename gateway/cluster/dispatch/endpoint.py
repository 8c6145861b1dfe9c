"""Decides which replica serves a request. A plain modern call passes straight through, and never needs the store."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from gateway.core.background import spawn
from gateway.core.exchange.faults import Challenge, ClientFault, as_fault
from gateway.core.exchange.reply import Incoming, Reply, refuse
from gateway.core.wire import jsonrpc
from gateway.proxy.downstream.endpoint import is_modern
from gateway.proxy.route import Route


class Dispatcher(Protocol):
    """Finds the owner of one kind of thing that lives in a single replica, such as a parked call or a task."""

    def recognises(self, incoming: Incoming) -> bool:
        """Whether the message is about such a thing. It may be malformed. This does no I/O and never raises."""

    async def dispatch(self, incoming: Incoming, reply: Reply) -> None:
        """Serves it here or has the owner serve it. A fault becomes its response. Cancelling this is a hang-up."""


class ClusterEndpoint:
    """Gives each message to the first dispatcher that recognises it, or else to the route's own endpoint.

    A relayed message passes here again on the replica that it was sent to, with `hops` above 0.
    """

    def __init__(self, route: Route, dispatchers: Sequence[Dispatcher]) -> None:
        self.dispatching: set[asyncio.Task[None]] = set()
        self._route = route
        self._dispatchers = dispatchers

    def handle(self, incoming: Incoming, reply: Reply) -> None:
        # A message without headers is from an HTTP+SSE client, whose session lives and dies with one connection.
        dispatchers = () if incoming.headers is None else self._dispatchers
        if (dispatcher := next((each for each in dispatchers if each.recognises(incoming)), None)) is None:
            self._route.endpoint.handle(incoming, reply)
            return
        self.dispatching.add(task := spawn(self._dispatch(dispatcher, incoming, reply)))
        task.add_done_callback(self.dispatching.discard)
        # An answer, a cancellation or a DELETE counts even if its client does not wait for the receipt.
        if incoming.verb == "GET" or is_request(incoming.message):
            reply.on_hang_up = task.cancel

    async def _dispatch(self, dispatcher: Dispatcher, incoming: Incoming, reply: Reply) -> None:
        try:
            await dispatcher.dispatch(incoming, reply)
        except Exception as error:
            fault, message = as_fault(error), incoming.message
            self._route.context.on_refusal(fault)
            if is_request(message) and not is_modern(incoming) and not isinstance(fault, Challenge | ClientFault):
                fault.status = 200  # some legacy clients drop their whole connection at any other
            refuse(reply, jsonrpc.id_of(message) if is_request(message) else None, fault)


def is_request(message: object) -> bool:
    return isinstance(message, dict) and "method" in message and "id" in message


def modern_method(incoming: Incoming) -> str | None:
    """The method of a modern client's well-formed request. None for any other message."""
    message = incoming.message
    is_modern_request = is_request(message) and jsonrpc.problem(message) is None and is_modern(incoming)
    return message["method"] if is_modern_request else None
