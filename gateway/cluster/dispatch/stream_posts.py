"""Takes an HTTP+SSE client's POST to the replica that holds its stream."""

from gateway.cluster.dispatch.services import Services
from gateway.core.background import spawn
from gateway.core.exchange.faults import as_fault
from gateway.core.exchange.reply import Endpoint, Incoming, Reply, refuse


class StreamPosts:
    """An endpoint for such POSTs. A stream's id starts with the name of its replica."""

    def __init__(self, services: Services, local: Endpoint) -> None:
        self._services = services
        self._local = local

    def handle(self, incoming: Incoming, reply: Reply) -> None:
        holder, dot, _ = (incoming.session_id or "").partition(".")
        if dot and holder != self._services.replica:
            spawn(self._forward(holder[:64], incoming, reply))
        else:
            self._local.handle(incoming, reply)

    async def _forward(self, holder: str, incoming: Incoming, reply: Reply) -> None:
        try:
            if not await self._services.forward_if_alive(holder, incoming, reply):
                self._local.handle(incoming, reply)
        except Exception as error:
            fault = as_fault(error)
            fault.status = max(fault.status, 400)  # with a success, the client would wait on its stream for ever
            refuse(reply, None, fault)
