"""A link to a child process, one message a line: the child's pipes, and its end."""

import asyncio
import contextlib
import fcntl
import itertools
import os
import signal
import termios
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from gateway.config.limits import LimitSettings
from gateway.core.clock import resolve
from gateway.core.exchange.faults import LimitFault, Stale, UnknownOutcome
from gateway.core.log import log
from gateway.core.wire import codec, large_json
from gateway.core.wire.codec import Json
from gateway.core.wire.lines import LineSplitter
from gateway.limits.memory import LARGE_BYTES, POLL_SECONDS, MemoryBudget, MemoryTurn
from gateway.proxy.upstream.transports.link import LinkOwner, PipeLink, Sender, messages_in, too_large
from gateway.telemetry.redaction.scrubber import Scrubber
from gateway.telemetry.redaction.secrets import LONGEST_REMEMBERED, SHORTEST_ANSWER, RecentSecrets, answers_in

if TYPE_CHECKING:
    from gateway.telemetry.redaction.wire_log import WireLog

_MAX_LOGGED_TEXT = 4096
# More of a line is searched than is logged, so that no secret is cut in two.
_MAX_SEARCHED_BYTES = _MAX_LOGGED_TEXT + LONGEST_REMEMBERED
# Node prints the cause of a crash before its stack.
_LAST_LINES = 30
_EXIT_GRACE_SECONDS = 1.0
# For output that is still in the pipe when the process exits, or for the status when the pipe closes first.
_SETTLE_SECONDS = 0.25
_STDIN, _STDOUT = 0, 1

_RETRY_MEMBERS = frozenset({"inputResponses", "requestState"})


class Process(asyncio.SubprocessProtocol):
    """A running child. `on_line` gets each line of standard output, or None for one over the limit."""

    def __init__(self, route: str, max_line_bytes: int, budget: MemoryBudget | None, scrubber: Scrubber) -> None:
        """`scrubber` knows the secrets that the child was started with."""
        loop = asyncio.get_running_loop()
        self.on_line: Callable[[bytes | None], None] = lambda line: None
        # No more output will come.
        self.silent: asyncio.Future[None] = loop.create_future()
        self.exited: asyncio.Future[None] = loop.create_future()
        self.is_stopping = False
        # It has been spoken to in an era that may not be its own, and serves nobody yet. It may complain, or die.
        self.is_probe = False
        # The variables of the caller for whom it was started.
        self.environment: Mapping[str, str] = {}
        # The parameters of an `initialize` that the probe sent it, and its response.
        self.greeting: tuple[Json, Json] | None = None
        self.request_ids = itertools.count(1)
        self._route = route
        self._stdout = LineSplitter(max_line_bytes)
        self._turn = MemoryTurn(budget)
        self._stdout_closed = False
        self._stderr = b""
        self._answers = RecentSecrets()
        self._started_with = _line_by_line(scrubber)
        # None after an answer. It is made again only if the child prints something, since most answers see no output.
        self._scrubber: Scrubber | None = self._started_with
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self.silent.add_done_callback(lambda _: self._report_failure())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(_STDIN))
        self.pid = self._transport.get_pid()

    @property
    def ending(self) -> str:
        status = self._transport.get_returncode()
        if status is None:
            return "closed its standard output"
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def _report_failure(self) -> None:
        """At the level of the call's own error. A client is not shown the text, which may hold the server's secrets."""
        if self._transport.get_returncode() and not self.is_stopping and not self.is_probe:
            text = "\n".join([*self._last_lines, self._shown(self._stderr)]).strip()
            log.warning("server_exited", route=self._route, pid=self.pid, error=f"The server {self.ending}.", text=text)

    @property
    def is_writable(self) -> bool:
        return not self._stdin.is_closing() and not self.exited.done()

    @property
    def unwritten_bytes(self) -> int:
        return self._stdin.get_write_buffer_size()

    @property
    def has_unread_input(self) -> bool:
        """A server that is still starting has not read its first message. False where the system cannot tell."""
        # asyncio gives a child a pipe, and uvloop a socket.
        socket = self._stdin.get_extra_info("socket")
        end, request = (socket, termios.TIOCOUTQ) if socket else (self._stdin.get_extra_info("pipe"), termios.FIONREAD)
        with contextlib.suppress(OSError, TypeError, ValueError):
            return self.is_writable and any(fcntl.ioctl(end, request, bytes(4)))
        return False

    def write_line(self, line: bytes) -> None:
        self._stdin.write(line + b"\n")

    def note_answers(self, message: Json) -> None:
        """Some servers copy their traffic to standard error, and others quote an answer there."""
        self._answers.add(answers_in(message))
        self._scrubber = None

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == _STDOUT:
            for line in self._stdout.feed(data):
                self.on_line(line)
            self._read_on_if_room()
            return
        *lines, unfinished = (self._stderr + data).split(b"\n")
        self._stderr = unfinished[:_MAX_SEARCHED_BYTES]
        self._last_lines.extend(self.log_output("server_stderr", line) for line in lines)

    def _read_on_if_room(self) -> None:
        """While memory is short, the rest of a large message stays in the pipe."""
        if not self._turn.size and self._stdout.unfinished_bytes <= LARGE_BYTES:
            return
        pipe = cast(asyncio.ReadTransport | None, self._transport.get_pipe_transport(_STDOUT))
        if pipe is None or pipe.is_closing():
            self._turn.end()
            return
        try:
            # A process that has exited has left no more than the pipe holds.
            has_room = self.exited.done() or self._turn.may_read_on(self._stdout.unfinished_bytes)
        except LimitFault as fault:
            log.warning("message_dropped", route=self._route, pid=self.pid, error=fault.message)
            self._stdout.drop_line()
            self._turn.end()
            self.on_line(None)
            has_room = True
        if has_room:
            pipe.resume_reading()
        else:
            pipe.pause_reading()
            asyncio.get_running_loop().call_later(POLL_SECONDS, self._read_on_if_room)

    def log_output(self, event: str, line: bytes) -> str:
        """Returns the text that was logged."""
        if text := self._shown(line):
            (log.debug if self.is_probe else log.info)(event, route=self._route, pid=self.pid, text=text)
        return text

    def _shown(self, line: bytes) -> str:
        if self._scrubber is None:
            # A short answer cannot be found by its value, but it can by its place in the message.
            scrubber = replace(self._started_with, names=(*self._started_with.names, "content"))
            self._scrubber = _line_by_line(scrubber.also(self._answers, SHORTEST_ANSWER))
        return self._scrubber.excerpt(line[:_MAX_SEARCHED_BYTES].decode(errors="replace").rstrip(), _MAX_LOGGED_TEXT)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == _STDOUT:
            for line in self._stdout.flush():
                self.on_line(line)
            self._stdout_closed = True
            self._turn.end()
            self._settle()
        elif fd != _STDIN:
            self.log_output("server_stderr", self._stderr)

    def process_exited(self) -> None:
        self._signal_group(signal.SIGKILL)  # whatever it left behind
        resolve(self.exited)
        self._settle()

    def _settle(self) -> None:
        if self._stdout_closed and self.exited.done():
            resolve(self.silent)
        else:
            asyncio.get_running_loop().call_later(_SETTLE_SECONDS, resolve, self.silent)

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    async def stop(self) -> None:
        """Closes its input, then sends TERM, then KILL, to the whole process group."""
        self.is_stopping = True
        try:
            self._stdin.close()
            for number in (signal.SIGTERM, signal.SIGKILL):
                if not (await asyncio.wait([self.exited], timeout=_EXIT_GRACE_SECONDS))[0]:
                    self._signal_group(number)
            await asyncio.wait([self.exited, self.silent], timeout=_EXIT_GRACE_SECONDS)
        finally:
            if not self.exited.done():
                self._signal_group(signal.SIGKILL)
            self._transport.close()


def _line_by_line(scrubber: Scrubber) -> Scrubber:
    """Output is logged a line at a time, so a secret of several lines never stands there whole."""
    return scrubber.also(line.strip() for value in scrubber.values for line in value.splitlines())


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
