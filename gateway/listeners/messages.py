"""Turns a client's bytes into a message, within the limits."""

from typing import Any

from gateway.config.limits import LimitSettings
from gateway.exchange.faults import ClientFault, invalid_request
from gateway.wire import codec, jsonrpc
from gateway.wire.lines import TooLargeError


def parse(data: bytes, limits: LimitSettings) -> Any:
    try:
        message = codec.loads(data)
    except codec.InvalidJsonError as error:
        raise ClientFault("parse_error", f"The message is not JSON: {error}.", code=jsonrpc.PARSE_ERROR) from None
    limit = limits.max_nesting
    could_be_deep = len(data) > 2 * limit and data.count(b"[") + data.count(b"{") > limit
    if could_be_deep and codec.nests_deeper_than(limit, message):
        raise invalid_request(f"The message nests more than {limit} levels (limits.max_nesting).", reason="too_deep")
    return message


def too_large(limits: LimitSettings) -> ClientFault:
    cause = TooLargeError(limits.max_message_bytes)
    return invalid_request(f"The request was refused: {cause}.", status=413, reason="message_too_large")
