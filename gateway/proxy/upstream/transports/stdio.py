"""A link to a child process, one message a line."""

from codecs import BOM_UTF8
from typing import TYPE_CHECKING

from gateway.config.limits import LimitSettings
from gateway.core.exchange.faults import LimitFault, Stale, UnknownOutcome
from gateway.core.log import log
from gateway.core.wire import codec, large_json
from gateway.core.wire.codec import Json
from gateway.proxy.upstream.transports.link import LinkOwner, PipeLink, Sender, messages_in, too_large
from gateway.proxy.upstream.transports.process import Process

if TYPE_CHECKING:
    from gateway.telemetry.redaction.wire_log import WireLog

_RETRY_MEMBERS = frozenset({"inputResponses", "requestState"})


class StdioLink(PipeLink):
    """Writes to a child's standard input, and reads its standard output."""

    def __init__(self, process: Process, owner: LinkOwner, limits: LimitSettings, wire_log: "WireLog | None") -> None:
        super().__init__(owner)
        self.process = process
        self._limits = limits
        self._wire_log = wire_log
        process.on_line = self._take
        process.silent.add_done_callback(lambda _: self._end(UnknownOutcome(f"the server process {process.ending}")))

    def next_id(self) -> int:
        """Nothing crosses from one process to another, so small ids are safe. Some servers take only 32 bits."""
        return next(self.process.request_ids)

    async def send(self, message: Json, sender: Sender) -> None:
        self._check_open()
        if not self.process.is_writable:
            fault = Stale("session_lost", f"The server process {self.process.ending}.")
            self._owner.lost(fault)
            raise fault
        # Answers and cancellations are never held back: they are what frees a stuck server.
        if "id" in message and "method" in message and self.process.unwritten_bytes > self._limits.max_backlog_bytes:
            raise LimitFault("backlog", "The server is not reading its input (limits.max_backlog_bytes).", status=503)
        if self._wire_log is not None:
            self._wire_log.to_server(message, sender.caller, pid=self.process.pid)
        if "method" not in message or not _RETRY_MEMBERS.isdisjoint(message.get("params") or ()):
            self.process.note_answers(message)
        self.process.write_line(codec.dumps(message))

    def _take(self, line: bytes | None) -> None:
        # A message that cannot be read names no request, so every request that waits for one must end.
        if line is None:
            self._end(too_large(self._limits.max_message_bytes))
            return
        line = line.removeprefix(BOM_UTF8)
        looks_like_message = line.lstrip().startswith((b"{", b"[{")) and b'"jsonrpc"' in line
        try:
            messages = messages_in(large_json.loads_from_server(line)) if looks_like_message else []
        except codec.InvalidJsonError as error:
            self._end(UnknownOutcome(f"the server sent a message that is not valid JSON ({error})"))
            return
        for message in messages:
            if self._wire_log is not None:
                self._wire_log.from_server(message, pid=self.process.pid)
            self.dispatch(message)
        if b'"jsonrpc"' not in line:
            self.process.log_output("server_stdout_noise", line)
        elif not messages:  # its text may hold answers
            log.warning("server_message_skipped", pid=self.process.pid, bytes=len(line))

    def detach(self) -> Process:
        """Gives the process up, for another link to take."""
        self._ended, self.process.on_line = True, lambda line: None
        return self.process

    async def close(self) -> None:
        await self.process.stop()
