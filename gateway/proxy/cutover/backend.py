"""One of a route's servers, from its first call until the last one after its replacement."""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from weakref import WeakSet

from gateway.auth.api_keys import digest
from gateway.config.upstream import UpstreamSettings
from gateway.core.clock import Timer
from gateway.core.exchange.call import Call, ClientSession
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Handler, Upstream
from gateway.core.exchange.question import Channel
from gateway.proxy.upstream.detection import DetectingUpstream
from gateway.proxy.upstream.legacy.session import LegacySession
from gateway.proxy.upstream.pool import ALL_CALLERS, PooledSession
from gateway.proxy.upstream.target import allowing_for_sign_in


def server_id(settings: UpstreamSettings) -> str:
    """It is the same in every replica. The settings may hold secrets, so it leaves the process only sealed."""
    values = settings.model_dump(mode="json", exclude={"pass_paths"}, exclude_defaults=True)
    return digest(_in_order(values))[:12]


def _in_order(value: object) -> object:
    return sorted((name, _in_order(member)) for name, member in value.items()) if isinstance(value, dict) else value


class BackendState(Enum):
    SERVING = auto()
    # It gets no new calls, and waits for those that it has, and for the answers to its questions.
    RETIRED = auto()
    CLOSED = auto()


class Backend:
    """A server with its sessions and its bridge."""

    def __init__(self, upstream: DetectingUpstream, make_bridge: Callable[[Upstream], Handler]) -> None:
        self.upstream = upstream
        self.id = server_id(upstream.target.settings.upstream)
        self.connector = allowing_for_sign_in(upstream, upstream.target.tokens)
        self.state = BackendState.SERVING
        self._target = upstream.target
        self._bridge = make_bridge(self.connector)
        self._in_flight = 0
        self._needed_until = 0.0
        self._sessions_with_tasks: WeakSet[ClientSession] = WeakSet()
        self._timer: Timer | None = None
        self._on_finished: Callable[[Backend], None] | None = None

    async def run(self, call: Call, channel: Channel) -> Outcome:
        self._in_flight += 1
        try:
            outcome = await self._bridge(call, channel)
            if outcome.needs_input:
                self.expect_follow_up(call)
            return outcome
        finally:
            self._in_flight -= 1
            if self.state is BackendState.RETIRED and not self._in_flight:
                self._give_up(self._target.pool.sessions())  # a call that had not yet connected may have opened one
                self._finish_later()

    def expect_follow_up(self, call: Call) -> None:
        """The call's client will come back to this server, with an answer or about a task."""
        wait = call.rules.park_timeout or self._target.settings.timeouts.park
        self._needed_until = max(self._needed_until, self._target.clock.now() + wait)
        if call.session is not None:
            self._sessions_with_tasks.add(call.session)

    @property
    def expects_follow_ups(self) -> bool:
        return self._needed_until > self._target.clock.now()

    def let_conversation_go(self, call: Call) -> None:
        """The call's conversation has moved to another server."""
        assert call.conversation is not None
        self._give_up(self._target.pool.sessions(call.session or call.conversation.key))
        for session in self._target.pool.sessions(ALL_CALLERS):
            if isinstance(session, LegacySession):
                session.let_conversation_go(call.conversation.key)

    def _give_up(self, sessions: Iterable[PooledSession]) -> None:
        """A modern child stays, because it may hold the key to a `requestState`."""
        for session in sessions:
            if isinstance(session, LegacySession) and not session.retired.done():
                if session.client_session in self._sessions_with_tasks:
                    session.report_loss("replaced")  # its tasks would end with it
                else:
                    self._target.pool.retire(session, "replaced")

    def retire(self, on_finished: Callable[["Backend"], None]) -> None:
        self.state, self._on_finished = BackendState.RETIRED, on_finished
        if self._target.launcher is not None:
            self._target.launcher.stop_keeping_spare()
        else:  # the retry of a round that another replica relayed may come here
            park = self._target.settings.timeouts.park
            self._needed_until = max(self._needed_until, self._target.clock.now() + park)
        self._give_up(self._target.pool.sessions())
        self._finish_later()

    def serve_again(self) -> None:
        self.state = BackendState.SERVING
        self._stop_timer()
        if self._target.launcher is not None:
            self._target.launcher.keeps_spare = self._target.settings.sessions.spare

    def _finish_later(self) -> None:
        self._stop_timer()
        clock = self._target.clock
        self._timer = clock.call_later(max(0, self._needed_until - clock.now()), self._finish_if_unused)

    def _finish_if_unused(self) -> None:
        if self._in_flight:
            return  # its last call starts the timer again
        if self.expects_follow_ups:
            self._finish_later()
        elif self._on_finished is not None:
            self._on_finished(self)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    async def close(self) -> None:
        self.state = BackendState.CLOSED
        self._stop_timer()
        await self.upstream.close()
