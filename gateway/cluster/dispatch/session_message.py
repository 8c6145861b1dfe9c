"""What a legacy client's message is, as far as that decides which replica serves it. No I/O."""

import re
from dataclasses import replace
from enum import Enum, auto

from multidict import CIMultiDict

from gateway.core.exchange.reply import Incoming
from gateway.core.wire import headers, jsonrpc, mcp
from gateway.core.wire.sealing import Sealer
from gateway.core.wire.tasks import replica_of_task
from gateway.proxy.downstream.legacy.streams import OWN_STREAM

_SESSION_ID = re.compile(r"[\w-]{32,128}", re.ASCII)
_SETTINGS = frozenset({mcp.SET_LEVEL, mcp.SUBSCRIBE, mcp.UNSUBSCRIBE})
_LONGEST_REPLICA = 64


class Kind(Enum):
    CALL = auto()  # any other request or notification
    SETTING = auto()  # changes what the session remembers
    TASK = auto()  # a request about a task
    BATCH = auto()
    ANSWER = auto()
    CANCELLATION = auto()
    INITIALIZED = auto()
    OWN_STREAM = auto()
    CALL_STREAM = auto()  # resumes the stream of a call
    DELETE = auto()


def could_be_session(session_id: str | None) -> bool:
    """An id that no gateway issues is not worth a look in the store."""
    return session_id is not None and _SESSION_ID.fullmatch(session_id) is not None


class SessionMessage:
    """A message of a legacy session, with its kind and the replica that it refers to."""

    def __init__(self, incoming: Incoming, sealer: Sealer) -> None:
        assert incoming.session_id is not None and incoming.headers is not None
        self.incoming = incoming
        self.session_id = incoming.session_id
        self.last_event = incoming.headers.get(headers.LAST_EVENT, "") if incoming.verb == "GET" else ""
        self.params = jsonrpc.object_at(incoming.message, "params")
        self.kind = _kind_of(incoming, self.last_event)
        # The replica that issued the id of the question, event or task that it refers to.
        self.issuer = self._issuer(sealer)
        # The call's stream that it resumes, or that its question was asked on if that call can move.
        self.stream = self._stream()
        # Its cancellation came while it was still on the way.
        self.is_cancelled = False

    def _issuer(self, sealer: Sealer) -> str | None:
        if self.kind is Kind.TASK:
            return replica_of_task(sealer, self.params.get("taskId"))
        issued = self.incoming.message.get("id") if self.kind is Kind.ANSWER else self.last_event
        return issued.partition(".")[0][:_LONGEST_REPLICA] if isinstance(issued, str) and "." in issued else None

    def _stream(self) -> str:
        if self.kind is Kind.ANSWER and isinstance(asked := self.incoming.message.get("id"), str):
            return asked.rpartition("/")[0]
        return self.last_event.strip().rpartition("-")[0] if self.kind is Kind.CALL_STREAM else ""

    @property
    def needs_owner(self) -> bool:
        """Whether it needs the session's owner even toward a modern server, where a plain call can run anywhere."""
        return self.kind is not Kind.CALL or "task" in self.params

    def cancels(self, other: "SessionMessage") -> bool:
        if self.kind is not Kind.CANCELLATION or other.kind not in (Kind.CALL, Kind.SETTING, Kind.TASK):
            return False
        named, own = self.params.get("requestId"), jsonrpc.id_of(other.incoming.message)
        return own is not None and type(named) is type(own) and named == own

    def drop_last_event(self) -> None:
        """The session's own stream can do without its missed events. A call's stream cannot."""
        if self.kind is Kind.OWN_STREAM and self.last_event:
            rest = CIMultiDict(self.incoming.headers or {})
            del rest[headers.LAST_EVENT]
            self.incoming, self.last_event = replace(self.incoming, headers=rest), ""


def _kind_of(incoming: Incoming, last_event: str) -> Kind:
    message = incoming.message
    if incoming.verb == "DELETE":
        return Kind.DELETE
    if incoming.verb == "GET":
        is_own = not last_event or last_event.rpartition(".")[2].startswith(f"{OWN_STREAM}-")
        return Kind.OWN_STREAM if is_own else Kind.CALL_STREAM
    if isinstance(message, list):
        return Kind.BATCH
    if (method := message.get("method")) is None:
        return Kind.ANSWER
    if "id" not in message:
        return {mcp.CANCELLED: Kind.CANCELLATION, mcp.INITIALIZED: Kind.INITIALIZED}.get(method, Kind.CALL)
    return Kind.SETTING if method in _SETTINGS else Kind.TASK if method in mcp.TASK_METHODS else Kind.CALL
