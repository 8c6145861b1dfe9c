"""A route's upstream sessions: who may use which, how many there are, and when they close."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable
from enum import IntEnum, auto
from typing import TypeVar

from gateway.auth.identity import principal_of
from gateway.config.settings import RouteSettings
from gateway.exchange.background import spawn
from gateway.exchange.call import Caller, ClientSession
from gateway.exchange.clock import Clock, Timer, resolve
from gateway.exchange.faults import Fault, LimitFault, NotDelivered

_DEFAULT_CAPS = {"http": (256, 10_000), "stdio": (16, 32)}


class Use(IntEnum):
    # Holds the session alone, so that a question which names no call has one owner.
    LEASE = auto()
    # Can be asked something, but shares with others of its kind.
    SHARE = auto()
    # Is never asked anything, so it goes beside any call. A free session is preferred.
    RIDE = auto()
    # The same, but wants the session of the latest call, which may be parked.
    FOLLOW = auto()
    # Waits for change notifications. All watchers of a group take one session.
    WATCH = auto()


class Pooled(ABC):
    """A session as the pool sees it. Only the pool changes these fields."""

    def __init__(self, caller: Caller, client_session: ClientSession | None = None) -> None:
        self.owner = caller.id
        self.principal = principal_of(caller.id)
        self.is_disposable = caller.stranger and client_session is None
        self.client_session = client_session
        self.key: Hashable = None
        self.group = _Group()
        self.users = dict.fromkeys(Use, 0)
        self.user_count = 0
        self.idle_since = 0.0
        self.opening: asyncio.Task[None] | None = None
        # Done when the session takes no new users. It closes when the last one leaves.
        self.retired: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.is_closing = False

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    async def close(self) -> None:
        """Also called after `open` failed or was cancelled."""


S = TypeVar("S", bound=Pooled)


class _Group:
    """The interchangeable sessions of one key. Each dictionary is ordered, with the most recently used last."""

    __slots__ = ("free", "members", "shared", "watched")

    def __init__(self) -> None:
        self.members: dict[Pooled, None] = {}
        self.free: dict[Pooled, None] = {}
        self.shared: Pooled | None = None
        self.watched: Pooled | None = None

    def pick(self, use: Use) -> Pooled | None:
        free = next(reversed(self.free), None)
        if use is Use.LEASE:
            return free
        if use is Use.SHARE:
            return self.shared or free
        latest = next(reversed(self.members), None)
        if use is Use.FOLLOW:
            return latest
        return (self.watched if use is Use.WATCH else None) or free or latest


class Pool:
    def __init__(self, settings: RouteSettings, clock: Clock) -> None:
        per_caller, total = _DEFAULT_CAPS["http" if settings.upstream.url else "stdio"]
        self.max_total = settings.sessions.max_total or total
        self._max_per_caller = settings.sessions.max_per_caller or per_caller
        self._settings = settings.sessions
        self._clock = clock
        self._groups: dict[Hashable, _Group] = {}
        self._sessions: dict[Pooled, None] = {}
        self._per_caller: Counter[str] = Counter()
        self._idle: dict[Pooled, None] = {}
        self._closing: dict[Pooled, asyncio.Task[None]] = {}
        self._sweep: Timer | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._closed = False

    def __len__(self) -> int:
        return len(self._sessions)

    @property
    def idle_count(self) -> int:
        return len(self._idle)

    async def acquire(self, key: Hashable, owner: str, use: Use, create: Callable[[], S]) -> S:
        """An open session, which the caller must release."""
        group = self._groups.get(key)
        session = (group and group.pick(use)) or await self._make_room(key, principal_of(owner), use, create)
        self._enter(session, use)
        assert session.opening is not None
        try:
            if not session.opening.done():
                await asyncio.wait([session.opening])
            if session.opening.cancelled():
                raise _shutting_down()
            session.opening.result()
        except BaseException:
            self.release(session, use)
            raise
        return session  # type: ignore[return-value]  # a key has sessions of one kind

    async def _make_room(self, key: Hashable, owner: str, use: Use, create: Callable[[], S]) -> Pooled:
        deadline = self._clock.now() + self._settings.wait
        evicted: Pooled | None = None
        while True:
            if self._closed:
                raise _shutting_down()
            if (group := self._groups.get(key)) and (session := group.pick(use)):
                return session
            caller_is_full = self._per_caller[owner] >= self._max_per_caller
            if not caller_is_full and len(self._sessions) < self.max_total:
                return self._add(key, create())
            if evicted not in self._closing:
                evicted = self._evict(owner if caller_is_full else None)
            self._waiters.append(change := asyncio.get_running_loop().create_future())
            try:
                if evicted in self._closing or (self.max_total == 1 and self._closing):
                    await change  # closing has a limit of its own
                elif not await self._clock.wait(max(0, deadline - self._clock.now()), change):
                    raise self._at_cap(caller_is_full)
            finally:
                if change in self._waiters:
                    self._waiters.remove(change)

    def _at_cap(self, caller_is_full: bool) -> Fault:
        if self.max_total == 1:
            cause = "The server runs only once (sessions.max_total is 1), and another call, caller or set of client "
            return LimitFault("session_cap", cause + "capabilities holds it.", status=503)
        if caller_is_full:
            cause = f"This caller's {self._max_per_caller} upstream sessions are all busy (sessions.max_per_caller)."
            return LimitFault("session_cap", f"{cause} Try again later.")
        cause = f"All {self.max_total} upstream sessions are busy (sessions.max_total)."
        return LimitFault("session_cap", f"{cause} Try again later.", status=503)

    def _evict(self, owner: str | None) -> Pooled | None:
        if self.max_total == 1:
            return None
        for session in self._idle:
            if owner in (None, session.principal):
                self.retire(session)
                return session
        for session in self._sessions:
            client = session.client_session
            if client is not None and not client.activity and not client.closed and owner in (None, session.principal):
                client.close()  # its client then gets 404, and knows that its state is gone
                self._close(session)
                return session
        return None

    def _add(self, key: Hashable, session: Pooled) -> Pooled:
        session.key = key
        group = session.group = self._groups.setdefault(key, session.group)
        group.members[session] = group.free[session] = self._sessions[session] = None
        self._per_caller[session.principal] += 1
        session.opening = spawn(self._open(session))
        return session

    async def _open(self, session: Pooled) -> None:
        try:
            await session.open()
        except BaseException:
            self.retire(session)
            raise

    def _enter(self, session: Pooled, use: Use) -> None:
        session.users[use] += 1
        session.user_count += 1
        self._idle.pop(session, None)
        group = session.group
        if use is Use.WATCH:
            group.watched = session
        elif use is Use.LEASE or use is Use.SHARE:
            group.free.pop(session, None)
            group.members[session] = group.members.pop(session)
            if use is Use.SHARE:
                group.shared = session

    def release(self, session: Pooled, use: Use) -> None:
        session.users[use] -= 1
        session.user_count -= 1
        if session.is_disposable and not session.user_count:
            self.retire(session)
        if session.retired.done():
            if not session.user_count:
                self._close(session)
            return
        group = session.group
        if not session.users[use]:
            if use is Use.WATCH:
                group.watched = None
            elif use is Use.LEASE or use is Use.SHARE:
                group.free[session] = None
                if group.shared is session:
                    group.shared = None
        if not session.user_count and session.client_session is None and self.max_total > 1:
            session.idle_since = self._clock.now()
            self._idle[session] = None
            if self._sweep is None:
                self._sweep = self._clock.call_later(self._settings.idle_timeout, self._close_idle)
        if self._waiters:
            self._wake()

    def retire(self, session: Pooled) -> None:
        if not session.retired.done():
            resolve(session.retired)
            self._idle.pop(session, None)
            group = session.group
            del group.members[session]
            group.free.pop(session, None)
            if group.shared is session:
                group.shared = None
            if group.watched is session:
                group.watched = None
            if not group.members:
                del self._groups[session.key]
        if not session.user_count:
            self._close(session)

    def _close(self, session: Pooled) -> None:
        if not session.is_closing:
            session.is_closing = True
            self._closing[session] = spawn(self._finish(session))
            self.retire(session)

    async def _finish(self, session: Pooled) -> None:
        assert session.opening is not None
        try:
            if session.opening.cancel():
                await asyncio.wait([session.opening])
            await session.close()
        finally:
            del self._sessions[session], self._closing[session]
            self._per_caller[session.principal] -= 1
            if not self._per_caller[session.principal]:
                del self._per_caller[session.principal]
            self._wake()

    def _close_idle(self) -> None:
        self._sweep = None
        while self._idle:
            oldest = next(iter(self._idle))
            left = oldest.idle_since + self._settings.idle_timeout - self._clock.now()
            if left > 0:
                self._sweep = self._clock.call_later(left, self._close_idle)
                return
            self.retire(oldest)

    def _wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            resolve(waiter)

    async def close(self, grace: float) -> None:
        """Cancelled calls get `grace` seconds to tell their server."""
        self._closed = True
        self._wake()
        if self._sweep is not None:
            self._sweep.cancel()
        for session in list(self._sessions):
            self.retire(session)
        deadline = asyncio.get_running_loop().time() + grace
        while len(self._closing) < len(self._sessions) and (left := deadline - asyncio.get_running_loop().time()) > 0:
            self._waiters.append(change := asyncio.get_running_loop().create_future())
            await asyncio.wait([change], timeout=left)
        for session in list(self._sessions):
            self._close(session)
        if self._closing:
            await asyncio.wait(self._closing.values())


def _shutting_down() -> NotDelivered:
    return NotDelivered("shutting_down", "The gateway is shutting down.", status=503)
