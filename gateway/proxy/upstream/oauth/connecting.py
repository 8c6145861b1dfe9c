"""Keeps the time that a person takes to sign in out of the handshake's time limits."""

from gateway.core.exchange.call import Call
from gateway.core.exchange.ports import Connection, Upstream
from gateway.core.exchange.question import Channel
from gateway.proxy.upstream.oauth.personal import PersonalTokens


class UpstreamWithSignIn:
    """A handshake that meets a sign-in starts again after it. That is safe, because the call has not been sent."""

    def __init__(self, upstream: Upstream, tokens: PersonalTokens) -> None:
        self._upstream = upstream
        self._tokens = tokens

    async def connect(self, call: Call, channel: Channel) -> Connection:
        await self._tokens.wait_for_sign_in()
        async with self._tokens.until_sign_in_starts():
            return await self._upstream.connect(call, channel)
        await self._tokens.wait_for_sign_in()
        return await self._upstream.connect(call, channel)
