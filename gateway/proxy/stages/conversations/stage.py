"""The stage that gives each call its conversation, and reports the loss of a conversation's state."""

from collections.abc import Awaitable, Callable

from gateway.config.sessions import SessionSettings
from gateway.core.bounded import drop_oldest
from gateway.core.exchange.call import Call, Era
from gateway.core.exchange.conversation import Conversation, LostStates, StateLoss
from gateway.core.exchange.faults import Fault, method_not_found
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Handler
from gateway.core.exchange.question import Channel, NoChannel
from gateway.core.log import log
from gateway.core.wire import mcp
from gateway.proxy.stages.conversations.cookies import replica_that_set_cookie
from gateway.proxy.stages.conversations.handles import Handles
from gateway.proxy.stages.conversations.signs import conversation_of_call

META_STATE = "mcp-era-gateway/state"
_MAX_FOREIGN_COOKIES = 100_000
# Under `sessions.state: shared`, all callers who cannot be told apart.
_ANONYMOUS = Conversation("caller", "anonymous")
_NO_CONVERSATION = (
    "A client with no credentials and no cookie gets a new session for each call, so a server that keeps state "
    "loses it. Use sessions.state: handles, or sessions.state: none if the server keeps none."
)


async def always_stopped(replica: str) -> bool:
    """Without a store, no other gateway process can be reached."""
    return True


class ConversationStage:
    """Sets `call.conversation`, by which the legacy upstream chooses a session. A modern server is not affected."""

    def __init__(
        self,
        inner: Handler,
        settings: SessionSettings,
        replica: str,
        lost_states: LostStates,
        server_era: Callable[[Era], Era | None],
        has_stopped: Callable[[str], Awaitable[bool]],
    ) -> None:
        self._inner = inner
        self._settings = settings
        self._replica = replica
        self._lost_states = lost_states
        self._server_era = server_era
        self._has_stopped = has_stopped
        self._handles = Handles(settings, replica) if settings.state == "handles" else None
        self._foreign_cookies: dict[str, None] = {}
        self._has_warned = settings.state not in ("auto", "kept")

    async def __call__(self, call: Call, channel: Channel) -> Outcome:
        if call.method == mcp.DISCOVER and self._settings.prefer_legacy and not call.is_internal:
            raise method_not_found(call.method, "; use `initialize` (sessions.prefer_legacy)")
        call.conversation = conversation_of_call(call)
        if call.conversation is None and self._settings.state == "shared":
            call.conversation = _ANONYMOUS
        if self._handles is not None and await self._uses_handles(call):
            return await self._run_with_handle(self._handles, call, channel)
        if call.conversation is not None and call.conversation.sign == "cookie":
            await self._check_cookie(call, call.conversation.key)
        try:
            outcome = await self._inner(call, channel)
        except Fault as fault:
            if fault.reason == "state_lost":
                self._was_told(call)
            raise
        if call.conversation is None:
            self._warn_of_anonymous_call(call)
        if call.state_loss is None or outcome.is_error:  # an error has no `_meta`, so the next result says it
            return outcome
        self._was_told(call)
        return Outcome(mcp.with_meta(outcome.body, META_STATE, "lost"))

    def _was_told(self, call: Call) -> None:
        if call.conversation is not None and call.state_loss is not None:
            self._lost_states.remove(call.conversation.key, call.state_loss)

    async def _check_cookie(self, call: Call, key: str) -> None:
        """A cookie from a gateway process that has stopped shows a conversation whose session went with it."""
        replica = replica_that_set_cookie(call.caller)
        if replica is None or replica == self._replica or key in self._foreign_cookies:
            return
        if self._settings.state == "none" or call.method in mcp.HARMLESS:
            return
        if await self._has_stopped(replica) and key not in self._foreign_cookies:
            self._lost_states.add(key, StateLoss("gateway"))
        self._foreign_cookies[key] = None
        drop_oldest(self._foreign_cookies, keep=_MAX_FOREIGN_COOKIES)

    def _warn_of_anonymous_call(self, call: Call) -> None:
        is_legacy = call.server is not None and call.server.era == "legacy"
        if not self._has_warned and is_legacy and call.method == mcp.CALL_TOOL:
            self._has_warned = True
            log.warning("state_not_kept", route=call.route, error=_NO_CONVERSATION)

    async def _uses_handles(self, call: Call) -> bool:
        has_better_sign = call.conversation is not None and call.conversation.sign in ("session", "connection")
        if has_better_sign or call.method not in (mcp.CALL_TOOL, mcp.LIST_TOOLS):
            return False
        if self._server_era(call.client.era) is None:
            await self._inner(call.aside(mcp.DISCOVER, {}), NoChannel())
        return self._server_era(call.client.era) != "modern"

    async def _run_with_handle(self, handles: Handles, call: Call, channel: Channel) -> Outcome:
        if call.method == mcp.LIST_TOOLS:
            page = await self._inner(call, channel)
            is_first = call.params.get("cursor") is None
            return page if page.is_error else Outcome(handles.add_to_list(page.body, is_first=is_first))
        if call.name == handles.tool:
            # The list shows a clash of names, and whether the server accepts the caller.
            page = await self._inner(listing := call.aside(mcp.LIST_TOOLS, {}), NoChannel())
            handles.add_to_list(page.body, is_first=False)
            call.server = listing.server
            return handles.open(call.caller)
        handle = handles.take_from(call)
        call.conversation = handles.conversation_of(handle, call.caller)
        if not call.inherited.was_sent:  # a call that is taken over is already running
            if handle is None:
                return handles.refusal(f"The argument {handles.argument} is missing.")
            if call.conversation is None:
                return handles.refusal("That session is unknown or has ended, and its state is gone.")
            call.state_loss = self._lost_states.get(call.conversation.key)
            if call.state_loss is not None:
                return handles.refusal(call.state_loss.message)
        try:
            return await self._inner(call, channel)
        except Fault as fault:
            if fault.reason != "state_lost" or call.state_loss is None:
                raise
            return handles.refusal(call.state_loss.message)
