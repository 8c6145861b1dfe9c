"""A session as the pool sees it, and the ways in which a call can use one."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Hashable
from enum import IntEnum, auto

from gateway.auth.identity import principal_of
from gateway.core.exchange.call import Caller, ClientSession
from gateway.core.exchange.conversation import LossCause

# The key of the one session under `sessions.state: shared`.
ALL_CALLERS = "all callers"


class Use(IntEnum):
    # Goes beside any other call. All calls of a conversation do, so its key never has a second session.
    BESIDE_OTHERS = auto()
    # Waits for change notifications. All listen streams of a key take one session.
    LISTEN = auto()

    # The rest are for `sessions.state: none`, where a key has a session for each call in flight.
    # Holds the session alone, so that a question which names no call has one owner.
    EXCLUSIVE = auto()
    # Can be asked something, but shares with others of its kind.
    MULTIPLEXED = auto()
    # Goes beside the latest call, which may be parked.
    LATEST = auto()


class PooledSession(ABC):
    """A session of a legacy server, or the process of a modern one."""

    def __init__(self, caller: Caller, client_session: ClientSession | None = None) -> None:
        self.owner = caller.id
        self.principal = principal_of(caller.id)
        self.is_verified = caller.verified
        self.client_session = client_session
        # It closes when its last user leaves.
        self.is_disposable = caller.stranger and client_session is None
        # It is never idle, because something else decides when it ends.
        self.stays_open = client_session is not None
        # It ran an anonymous call, and waits to see whether that client returns its cookie.
        self.is_on_offer = False
        # Its handshake is finished even if nobody waits for it any longer.
        self.finishes_opening = False
        # How many calls that may have left state behind it has run.
        self.calls = 0

        # Only the pool changes the rest.
        self.key: Hashable = None
        self.group = SessionGroup()
        self.users = dict.fromkeys(Use, 0)
        self.user_count = 0
        self.opening: asyncio.Task[None] | None = None
        # Done when the session takes no new users. It closes when the last one leaves.
        self.retired: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.is_closing = False

    @property
    def may_hold_state(self) -> bool:
        return True

    @property
    def holds_conversation(self) -> bool:
        """Whether it has run a call of some conversation, which expects to find it again."""
        return False

    @property
    def would_be_missed(self) -> bool:
        """Whether somebody would have to be told of its loss."""
        return False

    @abstractmethod
    async def open(self) -> None: ...

    def on_retired(self, cause: LossCause | None) -> None:  # noqa: B027 - only a legacy session has state to lose
        """There is no cause if the session's users are finished with it."""

    @abstractmethod
    async def close(self) -> None:
        """Also called after `open` failed or was cancelled."""


class SessionGroup:
    """The interchangeable sessions of one key. Each dictionary is ordered, with the most recently used last."""

    def __init__(self) -> None:
        self.members: dict[PooledSession, None] = {}
        self._free: dict[PooledSession, None] = {}
        self._multiplexed: PooledSession | None = None
        self._listened_to: PooledSession | None = None

    def pick(self, use: Use) -> PooledSession | None:
        free = next(reversed(self._free), None)
        if use is Use.EXCLUSIVE:
            return free
        if use is Use.MULTIPLEXED:
            return self._multiplexed or free
        latest = next(reversed(self.members), None)
        if use is Use.LATEST:
            return latest
        return (self._listened_to if use is Use.LISTEN else None) or free or latest

    def add(self, session: PooledSession) -> None:
        self.members[session] = self._free[session] = None

    def enter(self, session: PooledSession, use: Use) -> None:
        if use is Use.LISTEN:
            self._listened_to = session
        elif use is Use.EXCLUSIVE or use is Use.MULTIPLEXED:
            self._free.pop(session, None)
            self.members[session] = self.members.pop(session)
            if use is Use.MULTIPLEXED:
                self._multiplexed = session

    def leave(self, session: PooledSession, use: Use) -> None:
        """The last user of this kind has left the session."""
        if use is Use.LISTEN:
            self._listened_to = None
        elif use is Use.EXCLUSIVE or use is Use.MULTIPLEXED:
            self._free[session] = None
            if self._multiplexed is session:
                self._multiplexed = None

    def remove(self, session: PooledSession) -> None:
        del self.members[session]
        self._free.pop(session, None)
        if self._multiplexed is session:
            self._multiplexed = None
        if self._listened_to is session:
            self._listened_to = None
