"""What tells a request's conversation from others: its connection, a header, a cookie, or else its caller."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Literal

from multidict import CIMultiDict

from gateway.auth.authenticator import Authenticator
from gateway.auth.identity import digest
from gateway.core.exchange.call import LOCAL_CALLER, Call, Caller, ClientSession
from gateway.core.exchange.conversation import Conversation
from gateway.core.wire import codec
from gateway.core.wire.codec import Json
from gateway.proxy.stages.conversations.cookies import COOKIE_NAME, split_cookies


class SignReader:
    """An authenticator in front of another, which adds the request's header or cookie to its caller."""

    def __init__(self, inner: Authenticator, header: str | None) -> None:
        self._inner = inner
        self._header = header

    async def identify(self, headers: Mapping[str, str]) -> Caller:
        sign = None
        if COOKIE_NAME in headers.get("Cookie", ""):
            # The gateway's own cookie is no credential, and never reaches the server.
            value, others = split_cookies(headers["Cookie"])
            sign = value and f"cookie:{value}"
            headers = CIMultiDict(headers)
            del headers["Cookie"]
            if others:
                headers["Cookie"] = others
        if self._header is not None and (named := headers.get(self._header)):
            sign = f"header:{digest(named)}"
        caller = await self._inner.identify(headers)
        return replace(caller, conversation_sign=sign) if sign else caller

    async def close(self) -> None:
        await self._inner.close()


def conversation_of_call(call: Call) -> Conversation | None:
    if call.session is not None:
        return conversation_of_session(call.session)
    own = call.client.own_capabilities
    return conversation_of_request(call.caller, call.client.capabilities if own is None else own)


def conversation_of_session(session: ClientSession) -> Conversation:
    return _conversation_of("session", session.id)


def conversation_of_request(caller: Caller, capabilities: Json) -> Conversation | None:
    """None for an anonymous caller whom nothing tells from the others."""
    sign = caller.conversation_sign or ""
    if sign == "connection":
        return Conversation("connection", digest(sign))
    if sign.startswith("header:"):
        return Conversation("header", digest(sign, caller.owner_and_query))
    if sign.startswith("cookie:"):
        return Conversation("cookie", digest(sign, caller.id if caller.verified else _apart_from_token(caller)))
    return None if caller.stranger else _conversation_of("caller", caller.id, codec.key_of(capabilities))


@lru_cache(1024)
def _conversation_of(sign: Literal["session", "caller"], *names: str) -> Conversation:
    return Conversation(sign, digest(sign, *names))


def _apart_from_token(caller: Caller) -> object:
    """An unverified caller is a digest of its credentials. The cookie outlives a new token, and no other change."""
    headers = sorted((name, name == "authorization" or value) for name, value in caller.headers.items())
    query = [caller.query] if caller.query else []  # the digest is a key in the store, which must stay as it was
    return headers, sorted(caller.environment.items()), *query, caller.stranger, caller.id == LOCAL_CALLER.id
