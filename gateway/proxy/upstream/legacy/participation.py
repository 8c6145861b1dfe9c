"""Tells a session's `Ownership` and `Turns` what one call is doing, and makes the call wait for its turn."""

import asyncio
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from gateway.core.background import spawn
from gateway.core.clock import resolve
from gateway.core.exchange.call import Call
from gateway.core.log import log
from gateway.core.wire import mcp
from gateway.proxy.upstream.legacy.ownership import BURST_SECONDS
from gateway.proxy.upstream.legacy.router import Recipient, needs_own_questions
from gateway.proxy.upstream.legacy.session import LegacySession
from gateway.proxy.upstream.legacy.turns import Tool

_MAX_LIST_PAGES = 100
_LONGEST_NAME = 200


class Phase(Enum):
    OUTSIDE = auto()  # the call's request is not open on the server
    RUNNING = auto()
    WAITING = auto()  # for an answer


class Participation:
    """One call's part in the turns of its session, and in the question of who asked."""

    def __init__(self, recipient: Recipient, session: LegacySession, has_open_question: Callable[[], bool]) -> None:
        call, settings = recipient.call, session.target.settings.sessions
        self._recipient: Recipient = recipient
        self._session = session
        self._ownership, self._turns = session.router.ownership, session.router.turns
        self._has_open_question = has_open_question
        # Only one session has calls of several callers. A conversation stays one caller's when its token changes.
        self._group = ((call.conversation, call.caller.id) if session.is_for_all_callers else None, call.needed_scopes)
        # Under `none` a call is a candidate for as long as it lasts, so nothing is assumed.
        self._is_exact = settings.state == "none"
        self._takes_turns = (
            not self._is_exact
            and (session.is_for_all_callers or needs_own_questions(call))
            and ("elicitation" in call.client.capabilities or "sampling" in call.client.capabilities)
            and call.method in mcp.ASKING
            and may_change_state(call)
            and not settings.multiplexes(call.method, call.name)
        )
        self._phase = Phase.OUTSIDE
        self._turn: asyncio.Future[None] | None = None
        self._burst_timer: asyncio.TimerHandle | None = None

    async def before_request(self) -> None:
        await self._wait_for_turn(self._turns.before_request)
        self._run()

    async def before_answer(self) -> bool:
        """False if the call ended while its answer waited for a turn."""
        if self._phase not in (Phase.RUNNING, Phase.WAITING):
            return True  # the question is a task's, or its legacy client answers after the call has ended
        await self._wait_for_turn(self._turns.before_answer)
        if self._phase in (Phase.RUNNING, Phase.WAITING):
            self._run()
        return self._phase is Phase.RUNNING

    async def _wait_for_turn(self, enter: Callable[[Recipient, Tool, Callable[[], object]], None]) -> None:
        if not self._takes_turns:
            return
        if self._turn is None or self._turn.done():  # else another answer of this call has queued for both
            self._turn = asyncio.get_running_loop().create_future()
            enter(self._recipient, self._recipient.tool, partial(resolve, self._turn))
        if not self._turn.done():
            log.debug("waiting_for_turn", route=self._session.target.route, about=self._recipient.call)
            habits = self._session.habits
            if habits.has_asked_loosely and not habits.has_seen_list:
                habits.has_seen_list = True
                spawn(_find_read_only_tools(self._session))
            await asyncio.shield(self._turn)

    def _run(self) -> None:
        self._stop_burst_timer()
        self._phase = Phase.RUNNING
        self._ownership.running(self._recipient, self._group)

    def asked(self) -> None:
        """The call counts as waiting a moment later, since it may be asking several things at once."""
        if self._phase is Phase.RUNNING and not self._is_exact:
            self._stop_burst_timer()
            self._burst_timer = asyncio.get_running_loop().call_later(BURST_SECONDS, self._wait_if_unanswered)

    def _wait_if_unanswered(self) -> None:
        if self._has_open_question():
            self._wait()

    def _wait(self) -> None:
        self._phase = Phase.WAITING
        self._ownership.waiting(self._recipient, self._group)
        self._turns.end(self._recipient)

    def question_withdrawn(self) -> None:
        if self._phase is Phase.WAITING:
            self._run()

    def answered(self, *, goes_on: bool) -> None:
        """The server has answered the call's request."""
        self._step_outside()
        self.server_ended_call()
        if goes_on:  # its later messages name it, but any that does not is its own if nothing else runs
            (self._ownership.running if self._is_exact else self._ownership.waiting)(self._recipient, self._group)

    def server_ended_call(self) -> None:
        self._ownership.ended(self._recipient)
        self._turns.end(self._recipient)

    def leave(self, *, may_still_run: bool) -> None:
        self._step_outside()
        if may_still_run:
            self._ownership.cancelled(self._recipient, self._group)
            self._turns.cancelled(self._recipient)
        else:
            self.server_ended_call()

    def _step_outside(self) -> None:
        self._stop_burst_timer()
        self._phase = Phase.OUTSIDE
        if self._turn is not None:
            resolve(self._turn)

    def _stop_burst_timer(self) -> None:
        if self._burst_timer is not None:
            self._burst_timer.cancel()
            self._burst_timer = None


async def _find_read_only_tools(session: LegacySession) -> None:
    """For a client that calls tools without listing them."""
    cursor = None
    for _ in range(_MAX_LIST_PAGES):
        page = await session.ask_server(mcp.LIST_TOOLS, {"cursor": cursor} if cursor else {})
        session.habits.note_list(page.body)
        if not (cursor := page.body.get("nextCursor")):
            break
    session.router.turns.advance()


def may_change_state(call: Call) -> bool:
    """False for what only looks at the server: lists, pings, and the views of Apps."""
    if call.method == mcp.CALL_TOOL:
        return not call.is_notification
    is_view = call.method == mcp.READ_RESOURCE and (call.name or "").startswith("ui://")
    return call.method not in mcp.HARMLESS and not call.is_notification and not is_view


def tool_of(call: Call) -> Tool:
    has_name = call.name is not None and call.method != mcp.READ_RESOURCE
    return call.method[:_LONGEST_NAME], (call.name or "")[:_LONGEST_NAME] if has_name else None
