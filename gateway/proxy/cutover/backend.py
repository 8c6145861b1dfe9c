"""A route's servers, from the first call until the last after a replacement, and what is at home on each."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import partial
from weakref import WeakSet

from gateway.auth.api_keys import digest
from gateway.config.upstream import UpstreamSettings
from gateway.core.clock import Timer
from gateway.core.exchange.call import Call, ClientSession
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Handler, Upstream, tell_all_changed
from gateway.core.exchange.question import Channel, NoChannel, WatchedChannel
from gateway.core.kept import drop_oldest
from gateway.core.wire import jsonrpc, mcp, tasks
from gateway.core.wire.codec import Json
from gateway.proxy.bridge.feed import Feed
from gateway.proxy.upstream.detection import DetectingUpstream
from gateway.proxy.upstream.legacy.session import LegacySession
from gateway.proxy.upstream.pool import ALL_CALLERS, PooledSession
from gateway.proxy.upstream.target import allowing_for_sign_in

_MAX_TASKS = 10_000

_MAX_CONVERSATIONS = 100_000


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


class MovableListen(WatchedChannel):
    """It is also the stream's channel, so that the client gets one acknowledgement only."""

    def __init__(self, backend: Backend, channel: Channel) -> None:
        super().__init__(channel)
        self.backend = backend
        self._is_acknowledged = self._is_moving = False
        self._task = asyncio.current_task()

    async def run(self, call: Call) -> Outcome:
        assert self._task is not None
        while True:
            try:
                return await self.backend.run(call, self)
            except asyncio.CancelledError:
                if not self._is_moving or self._task.uncancel():
                    raise
                self._is_moving = False

    def move_to(self, backend: Backend) -> None:
        assert self._task is not None
        if backend is not self.backend:
            self.backend = backend
            if not self._is_moving:
                self._is_moving = self._task.cancel()

    def notify(self, method: str, params: Json) -> None:
        if method != mcp.ACKNOWLEDGED or not self._is_acknowledged:
            self._is_acknowledged |= method == mcp.ACKNOWLEDGED
            self._channel.notify(method, params)
            return
        honoured = jsonrpc.object_at(params, "notifications")
        uris = honoured.get(mcp.RESOURCE_SUBSCRIPTIONS)
        tell_all_changed(self._channel, honoured, uris if isinstance(uris, list) else ())


class TaskServers:
    """It remembers the latest tasks. For any other, such as one that began on another replica, it asks the servers."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], str] = {}

    def note(self, call: Call, outcome: Outcome, backend: Backend) -> None:
        """For the outcome of a tool call, which may be a task."""
        if outcome.is_error:
            return
        created = outcome.body if tasks.is_creation(outcome.body) else {}
        if call.session is not None and "task" in call.params:
            created = jsonrpc.object_at(outcome.body, "task")
        if isinstance(task_id := created.get("taskId"), str):
            self._remember(_key(call, task_id), backend)
            backend.expect_follow_up(call)

    def _remember(self, key: tuple[str, str], backend: Backend) -> None:
        self._known[key] = backend.id
        drop_oldest(self._known, keep=_MAX_TASKS)

    async def find(self, call: Call, backends: Iterable[Backend]) -> Backend | None:
        if not isinstance(task_id := call.params.get("taskId"), str):
            return None
        key, by_id = _key(call, task_id), {backend.id: backend for backend in backends}
        if key in self._known or call.session is not None:  # a session's tasks are all known here
            return by_id.get(self._known.get(key, ""))
        for backend in by_id.values():
            with contextlib.suppress(Fault):
                if not (await backend.run(call.aside(tasks.GET, {"taskId": task_id}), NoChannel())).is_error:
                    self._remember(key, backend)
                    return backend
        return None


def _key(call: Call, task_id: str) -> tuple[str, str]:
    return call.caller.owner if call.session is None else call.session.id, task_id


class Homes:
    def __init__(self) -> None:
        self.of_session: dict[ClientSession, Backend] = {}
        # Only while the route has a candidate. The least recently used comes first.
        self._of_conversation: dict[str, Backend] = {}
        self._listens: dict[str | None, set[MovableListen]] = {}

    def add_session(self, session: ClientSession, home: Backend) -> None:
        if session not in self.of_session and not session.closed:
            self.of_session[session] = home
            session.on_close.append(partial(self.of_session.pop, session))

    async def listen(self, call: Call, channel: Channel, home: Backend) -> Outcome:
        key, listen = call.conversation.key if call.conversation else None, MovableListen(home, channel)
        self._listens.setdefault(key, set()).add(listen)
        try:
            return await listen.run(call)
        finally:
            self._listens[key].remove(listen)
            if not self._listens[key]:
                del self._listens[key]

    def settle(self, call: Call, home: Backend, usual: Backend) -> None:
        """Moves the call's conversation to `home`, if it was elsewhere. One that is not known was on `usual`."""
        if call.conversation is None:
            return
        key = call.conversation.key
        earlier = self._of_conversation.pop(key, usual)
        self._of_conversation[key] = home
        drop_oldest(self._of_conversation, keep=_MAX_CONVERSATIONS)
        if earlier is not home:
            earlier.let_conversation_go(call)
            for listen in self._listens.get(key, ()):
                listen.move_to(home)
            if call.session is not None and call.session in self.of_session:
                self._move_session(call.session, home)

    def rename(self, old: str, new: str) -> None:
        if old in self._of_conversation:
            self._of_conversation[new] = self._of_conversation.pop(old)

    def move_all(self, old: Backend, new: Backend) -> None:
        self._of_conversation = {key: home for key, home in self._of_conversation.items() if home is not old}
        for session in [session for session, home in self.of_session.items() if home is old]:
            self._move_session(session, new)
        for listens in self._listens.values():
            for listen in listens:
                if listen.backend is old:
                    listen.move_to(new)

    def _move_session(self, session: ClientSession, home: Backend) -> None:
        if self.of_session[session] is not home:
            self.of_session[session] = home
            Feed.of(session).listen_again()
