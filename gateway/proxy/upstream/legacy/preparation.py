"""Gives a legacy server what a legacy client would have given it before a call: a stream, a log level and roots."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from gateway.core.clock import resolve
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import NotDelivered
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Channel, Question
from gateway.core.wire import mcp
from gateway.core.wire.codec import Json
from gateway.proxy.upstream.legacy.session import LegacySession

# Servers take in new roots with I/O of their own, and nothing tells when they are done.
_ROOTS_SETTLE_SECONDS = 0.1

Send = Callable[[str, Json], Awaitable[Outcome]]


async def prepare(session: LegacySession, call: Call, channel: Channel, send: Send) -> bool:
    """Returns whether the client was asked anything, after which the call cannot move to a new session."""
    await session.open_link.listen()
    if session.client_session is not None:
        return False
    level, current = call.log_level, session.log_level
    # The client's side filters by level, so the server only has to send enough.
    is_needed = level is not None and (current is None or not mcp.reaches_level(level, current))
    if is_needed and "logging" in session.server.capabilities:
        await send(mcp.SET_LEVEL, {"level": level})
        session.log_level = level
    needs_roots = call.method in mcp.ASKING and "roots" in call.client.capabilities
    if not needs_roots or not session.router.pending_roots:
        return False
    await _supply_roots(session, call, channel)
    await send(mcp.PING, {})
    await asyncio.sleep(_ROOTS_SETTLE_SECONDS)
    return True


async def _supply_roots(session: LegacySession, call: Call, channel: Channel) -> None:
    """Calls that start together each ask, so that none runs before the server has roots. The first answer is sent."""
    pending = session.router.pending_roots

    async def deliver(message: Json, answer: Outcome) -> None:
        if pending.pop(message["id"], None) is not None:
            try:
                await session.router.send_answer(message, call, answer)
            except NotDelivered:
                pending[message["id"]] = message
                raise

    questions, settled = [], []
    for message in list(pending.values()):
        questions.append(question := Question(mcp.LIST_ROOTS, message.get("params") or {}, partial(deliver, message)))
        settled.append(done := asyncio.get_running_loop().create_future())
        question.when_settled(partial(lambda future, _: resolve(future), done))
        channel.ask(question)
    try:
        for done in settled:
            await asyncio.wait([done, session.retired], return_when=asyncio.FIRST_COMPLETED)
    finally:
        for question in questions:
            question.withdraw()
