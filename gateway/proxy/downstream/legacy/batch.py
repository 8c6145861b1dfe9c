"""Regroups the responses to a 2025-03-26 batch."""

from collections.abc import Callable, Mapping

from gateway.core.exchange.reply import Reply


class Batch:
    """Gives each message a reply of its own, and responds once all of them have finished."""

    def __init__(self, reply: Reply, size: int) -> None:
        self.members = [_Member(self, reply) for _ in range(size)]
        self._reply = reply
        self._waiting = size
        self._challenge: tuple[int, Mapping[str, str] | None] | None = None
        self._has_success = False
        reply.on_hang_up = self._hung_up

    def _hung_up(self) -> None:
        for member in self.members:
            if not member.is_finished and member.on_hang_up is not None:
                member.on_hang_up()

    def member_finished(self, status: int, headers: Mapping[str, str] | None) -> None:
        if status in (401, 403):
            self._challenge = (status, headers)
        elif status == 200:
            self._has_success = True
        self._waiting -= 1
        if self._waiting:
            return
        responses = [member.response for member in self.members if member.response is not None]
        # A client sends the whole batch again after a challenge, so it may get one only if nothing ran.
        status, headers = self._challenge if self._challenge and not self._has_success else (200, None)
        if responses:
            self._reply.finish(b"[" + b",".join(responses) + b"]", status, headers)
        else:
            self._reply.finish(None, 202)


class _Member:
    def __init__(self, batch: Batch, reply: Reply) -> None:
        self.on_hang_up: Callable[[], object] | None = None
        self.on_stream: Callable[[], object] | None = None
        self.response: bytes | None = None
        self.is_finished = False
        self._batch = batch
        self._reply = reply

    def start_stream(self) -> None:
        self._reply.start_stream()

    def send(self, data: bytes, event_id: str | None = None) -> None:
        self._reply.send(data)

    def finish(
        self,
        data: bytes | None,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
        event_id: str | None = None,
    ) -> None:
        if not self.is_finished:
            self.is_finished, self.response = True, data
            self._batch.member_finished(status, headers)
