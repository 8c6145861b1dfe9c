"""The cookie that tells one connection of a modern client from the next."""

import re
import secrets

from gateway.core.exchange.call import Caller

COOKIE_NAME = "mcp-era-gateway-conversation"
# The version, the replica that set it, and 128 random bits. Version 2 came with a call that may have left state.
_VALUE = re.compile(r"[12]\.([\w-]{1,32})\.[\w-]{22}", re.ASCII)


def new_cookie(replica: str, *, expects_state: bool) -> str:
    return f"{2 if expects_state else 1}.{replica}.{secrets.token_urlsafe(16)}"


def set_cookie_header(value: str) -> str:
    """With no path, a client scopes the cookie to the address that it used, whatever a proxy makes of that."""
    return f"{COOKIE_NAME}={value}; HttpOnly; SameSite=Strict"


def split_cookies(header: str) -> tuple[str | None, str]:
    """Returns the gateway's own cookie if it is well formed, and a header of the others."""
    own, others = None, []
    for pair in map(str.strip, header.split(";")):
        name, _, value = pair.partition("=")
        if name != COOKIE_NAME:
            others.append(pair)
        elif own is None and _VALUE.fullmatch(value):  # the one with the longest path comes first
            own = value
    return own, "; ".join(others)


def cookie_of(caller: Caller) -> str | None:
    kind, _, value = (caller.conversation_sign or "").partition(":")
    return value if kind == "cookie" else None


def replica_of_cookie(value: str) -> str:
    return value.split(".")[1]


def expects_state(value: str) -> bool:
    return value.startswith("2.")
