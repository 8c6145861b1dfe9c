"""`log.wire`: one log line for each message between a route and its clients or its server."""

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gateway.config.settings import Settings
from gateway.core.bounded import drop_oldest
from gateway.core.clock import Clock
from gateway.core.exchange.call import Caller
from gateway.core.exchange.reply import Endpoint, ForwardingReply, Incoming, Reply
from gateway.core.log import log
from gateway.core.wire import codec, headers, jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.telemetry.echoes import values_in
from gateway.telemetry.redaction.payloads import HIDDEN, BoundedCopy, PayloadFilter
from gateway.telemetry.redaction.secrets import SHORTEST_SECRET

# About this many characters of a message are shown.
_ROOM = 8 * 1024
# A longer string is neither shown nor remembered. Showing its start would mean searching all of it for secrets.
_LONGEST_STRING = 16 * 1024
# A longer message to a client is not parsed a second time for the log.
_LONGEST_REPLY_BYTES = 256 * 1024
_REMEMBERED = 512
_LONGEST_BATCH = 100
_FRAME = ("jsonrpc", "id", "method")
# The protocol's own words in an answer, which must not be hidden in every later message.
_PROTOCOL_MEMBERS = ("role", "type", "model", "stopReason", "mimeType", "code", "_meta")
_COOKIE_HEADERS = ("cookie", "set-cookie")


class WireLog:
    """Headers are never shown. Their secrets, and answers, are remembered, because a server may repeat them later."""

    def __init__(self, settings: Settings, route: str, clock: Clock) -> None:
        self._route = route
        self._filter = PayloadFilter(settings, clock, "… [cut]")
        # Kept apart, so that many sessions do not push out an answer.
        self._credentials = _RecentSecrets()
        self._answers = _RecentSecrets()

    def watch(self, endpoint: Endpoint) -> Endpoint:
        return _LoggedEndpoint(endpoint, self)

    def note_secrets(self, fields: Iterable[tuple[str, str]], others: Iterable[str] = ()) -> None:
        """Remembers the credentials, cookies and session ids in these HTTP header fields."""
        found = list(others)
        for name, value in fields:
            if name.lower() in _COOKIE_HEADERS:
                cookies = value.split(";")
                found += [cookie.partition("=")[2] for cookie in (cookies if name.lower() == "cookie" else cookies[:1])]
            elif name.lower() == headers.SESSION.lower() or self._filter.is_secret(name):
                found += [value, value.rpartition(" ")[2]]
        self._credentials.add(secret for secret in found if len(secret) >= SHORTEST_SECRET)

    def from_client(self, incoming: Incoming, **fields: object) -> None:
        self.note_secrets(incoming.headers.items() if incoming.headers else (), [incoming.session_id or ""])
        self._credentials.add(self._filter.credentials(self._route, incoming.caller))
        if incoming.verb == "POST":
            self._write("from_client", incoming.message, fields)
        else:
            self._write("from_client", None, fields | {"verb": incoming.verb})

    def to_client(self, data: bytes, **fields: object) -> None:
        message = f"[a message of {len(data)} bytes]"
        if len(data) <= _LONGEST_REPLY_BYTES:
            with contextlib.suppress(codec.InvalidJsonError):  # a result that crossed unparsed may nest too deeply
                message = codec.loads(data)
        self._write("to_client", message, fields)

    def to_server(self, message: Json, caller: Caller, **fields: object) -> None:
        self._credentials.add(self._filter.credentials(self._route, caller))
        self._write("to_server", message, fields)

    def from_server(self, message: object, **fields: object) -> None:
        self._write("from_server", message, fields)

    def _write(self, direction: str, value: object, fields: Mapping[str, object]) -> None:
        messages = value[:_LONGEST_BATCH] if isinstance(value, list) else [value]
        if direction in ("from_client", "to_server"):
            messages = [self._without_answers(message) for message in messages]
        secrets = sorted([*self._credentials, *self._answers], key=len, reverse=True)
        copy = _ShortStringsCopy(self._filter, secrets, _ROOM)
        shown = [self._shown(message, copy) for message in messages]
        line = {"route": self._route, "direction": direction, **fields}
        if value is not None:
            line["message"] = shown if isinstance(value, list) else shown[0]
        log.info("wire", **line)

    def _shown(self, message: object, copy: BoundedCopy) -> object:
        """The id and the method come first, so they are there however much of the rest is cut."""
        if not isinstance(message, dict):
            return copy.of(message)
        frame = {name: message[name] for name in _FRAME if name in message}
        rest = {name: value for name, value in message.items() if name not in frame}
        return _ShortStringsCopy(self._filter, [], _ROOM).of(frame) | copy.of(rest)

    def _without_answers(self, message: Any) -> Any:
        """Remembers the answers that a message brings. The filter itself hides `inputResponses` and `requestState`."""
        if not isinstance(message, dict):
            return message
        if "method" not in message:  # a response to one of the server's questions
            return {name: value if name in _FRAME else self._hide_answer(value) for name, value in message.items()}
        params = jsonrpc.object_at(message, "params")
        for answer in itertools.islice(jsonrpc.object_at(params, "inputResponses").values(), _REMEMBERED):
            self._hide_answer(answer)
        if isinstance(state := params.get("requestState"), str) and len(state) >= SHORTEST_SECRET:
            self._credentials.add([state])
        if params.get("name") == mcp.ANSWER_REVIEW and "arguments" in params:
            arguments = jsonrpc.object_at(params, "arguments")
            answer = {name: arguments[name] for name in ("action", "content") if name in arguments}
            return message | {"params": params | {"arguments": self._hide_answer(answer)}}
        return message

    def _hide_answer(self, answer: object) -> object:
        """Only an elicitation's action, and an error's code, are left."""
        if not isinstance(answer, dict):
            return HIDDEN
        if answer.get("action") in mcp.ELICIT_ACTIONS:
            self._answers.add(values_in(answer.get("content"), longest=_LONGEST_STRING))
            return {"action": answer["action"]} | ({"content": HIDDEN} if "content" in answer else {})
        self._answers.add(values_in(answer, _PROTOCOL_MEMBERS, longest=_LONGEST_STRING))
        if isinstance(answer.get("code"), int):
            return {"code": answer["code"], "message": HIDDEN}
        return HIDDEN if answer else {}


class _RecentSecrets:
    def __init__(self) -> None:
        self._secrets: OrderedDict[str, None] = OrderedDict()

    def add(self, secrets: Iterable[str]) -> None:
        for secret in itertools.islice(secrets, _REMEMBERED):
            if len(secret) <= _LONGEST_STRING:
                self._secrets[secret] = None
                self._secrets.move_to_end(secret)
        drop_oldest(self._secrets, keep=_REMEMBERED)

    def __iter__(self) -> Iterator[str]:
        return iter(self._secrets)


class _ShortStringsCopy(BoundedCopy):
    def of(self, value: Any, depth: int = 0, *, is_schema: bool = False) -> Any:
        if isinstance(value, str) and len(value) > _LONGEST_STRING:
            value = f"[a string of {len(value)} characters]"
        elif isinstance(value, int | float) and str(value) in self.credentials:
            value = HIDDEN
        return super().of(value, depth, is_schema=is_schema)


class _LoggedEndpoint:
    """Numbers the requests, because clients choose their ids, and several may choose the same."""

    def __init__(self, inner: Endpoint, wire_log: WireLog) -> None:
        self._inner = inner
        self._wire_log = wire_log
        self._numbers = itertools.count(1)

    def handle(self, incoming: Incoming, reply: Reply) -> None:
        number = next(self._numbers)
        self._wire_log.from_client(incoming, request=number, caller=incoming.caller.label)
        self._inner.handle(incoming, _LoggedReply(reply, self._wire_log, number))


class _LoggedReply(ForwardingReply):
    def __init__(self, inner: Reply, wire_log: WireLog, number: int) -> None:
        super().__init__(inner)
        self._wire_log = wire_log
        self._number = number
        self._is_open = True

    def _hung_up(self) -> None:
        self._is_open = False
        super()._hung_up()

    def send(self, data: bytes, event_id: str | None = None) -> None:
        super().send(data, event_id)
        if self._is_open:
            self._wire_log.to_client(data, request=self._number)

    def finish(
        self,
        data: bytes | None,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
        event_id: str | None = None,
    ) -> None:
        was_open, self._is_open = self._is_open, False
        self._wire_log.note_secrets((headers or {}).items())
        if was_open and data is not None:
            self._wire_log.to_client(data, request=self._number, **({} if status == 200 else {"status": status}))
        super().finish(data, status, headers, event_id)
        self.on_hang_up = self.on_stream = None
