"""What can go wrong, whose fault it is, and the error that a client sees for it."""

from collections.abc import Mapping
from typing import Self

from gateway.core.log import log
from gateway.core.wire import jsonrpc
from gateway.core.wire.codec import Json


class Fault(Exception):
    """An error that the gateway itself reports to a client.

    `reason` is one of a fixed set of words, for metrics and programs. `message` holds no secret.
    `status` is for modern clients. Legacy clients get errors with HTTP 200, apart from a `Challenge`.
    """

    code = jsonrpc.INTERNAL_ERROR
    status = 200

    def __init__(
        self,
        reason: str,
        message: str,
        *,
        code: int | None = None,
        status: int | None = None,
        data: Json | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.code = self.code if code is None else code
        self.status = status or self.status
        self.data = data
        self.headers = headers
        self.call_id: str | None = None

    def of_call(self, call_id: str) -> Self:
        """The same fault, naming the call. It is a copy, because one fault may end several calls."""
        named = type(self).__new__(type(self), *self.args)
        vars(named).update(vars(self), call_id=call_id)
        return named

    def as_error(self) -> Json:
        """Where the protocol defines an error's `data`, it holds nothing else."""
        own = {"reason": self.reason} if self.call_id is None else {"reason": self.reason, "call_id": self.call_id}
        return {"code": self.code, "message": self.message, "data": self.data or own}


class ClientFault(Fault):
    """The client's request is wrong, and nothing was sent to the server."""

    code = jsonrpc.INVALID_PARAMS
    status = 400


class StateFault(ClientFault):
    """A retry whose `requestState` cannot be honoured."""


class MissingCapability(ClientFault):
    """Error -32021. The client also gets what the tool said, which `message` leaves out because it is logged."""

    def __init__(
        self, required: Json, *, message: str = "", tool_text: str = "", tool_data: Json | None = None
    ) -> None:
        super().__init__(
            "missing_capability",
            message or f"The server needs a capability that the client did not declare: {', '.join(required)}.",
            code=jsonrpc.MISSING_CAPABILITY,
            data={"requiredCapabilities": required} | (tool_data or {}),
        )
        self.tool_text = tool_text

    def as_error(self) -> Json:
        said = f" The server said: {self.tool_text}" if self.tool_text else ""
        return super().as_error() | {"message": self.message + said}


class LimitFault(Fault):
    """Nothing was sent, and the same request may succeed later."""

    def __init__(self, reason: str, message: str, *, status: int = 429) -> None:
        super().__init__(reason, message, status=status, headers={"Retry-After": "1"})


class NotDelivered(Fault):
    """The server provably did not act on the message."""

    status = 502


class Challenge(NotDelivered):
    """The caller's credentials were refused with 401 or 403."""

    def __init__(self, status: int, challenge: str | None, message: str) -> None:
        reason = "unauthorized" if status == 401 else "forbidden"
        super().__init__(reason, message, status=status, headers={"WWW-Authenticate": challenge} if challenge else None)


class ServerBusy(NotDelivered):
    """The server asked to be tried later, with 429 or 503. That says nothing about its era or its transport."""


class ExpiredToken(Challenge):
    """The token was a good one, so this is no guess at credentials."""


class Stale(NotDelivered):
    """The session is gone or the server changed its era, so a new connection may succeed."""


class HandshakeRefused(NotDelivered):
    """The server does not speak the era that was tried."""

    def __init__(self, message: str) -> None:
        super().__init__("handshake_refused", message)


class UnknownOutcome(Fault):
    """The server may have acted. The status is 200, because proxies repeat a request after a 5xx."""

    def __init__(self, cause: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(
            "outcome_unknown",
            f"The outcome is unknown: {cause}. The server may have acted on the request; check before you repeat it.",
            headers=headers,
        )
        self.cause = cause


def for_harmless_request(fault: Fault) -> Fault:
    """A request that changes nothing, such as a list, has simply failed: there is no outcome to be unsure of."""
    cause = getattr(fault, "cause", None)
    if fault.reason != "outcome_unknown" or cause is None:
        return fault
    return Fault("upstream_failed", f"The request failed: {cause}.", status=502, headers=fault.headers)


def method_not_found(method: str, hint: str = "") -> ClientFault:
    return ClientFault(
        "method_not_found", f"Method not found: {method[:100]!r}{hint}", code=jsonrpc.METHOD_NOT_FOUND, status=404
    )


def invalid_request(message: str, *, status: int = 400, reason: str = "invalid_request") -> ClientFault:
    return ClientFault(reason, message, code=jsonrpc.INVALID_REQUEST, status=status)


def header_mismatch(cause: str) -> ClientFault:
    return ClientFault("header_mismatch", f"Header mismatch: {cause}.", code=jsonrpc.HEADER_MISMATCH)


def foreign_state() -> StateFault:
    return StateFault("foreign", "The requestState was not issued by this gateway. Start the call again without it.")


def shutting_down() -> UnknownOutcome:
    return UnknownOutcome("the gateway shut down before the call ended")


def refused_while_closing() -> NotDelivered:
    return NotDelivered("shutting_down", "The gateway is shutting down.", status=503)


def as_fault(error: Exception) -> Fault:
    """Any other exception is a bug in the gateway: the log gets the traceback, and the client does not."""
    if isinstance(error, Fault):
        return error
    log.error("internal_error", exc_info=error)
    return Fault("internal_error", "The gateway hit an internal error, so the outcome is unknown. Its log has details.")
