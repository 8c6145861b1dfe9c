"""Which conversations may hold state, for the two cases in which a session's loss cannot be seen where it happens.

A replica that drains takes its sessions with it, and the next replica must tell their conversations. So it first names
those that have nothing to lose, and from then on lets none of them leave any state.

A token that the gateway does not verify is a new caller each time that it is refreshed, and so begins a new
conversation, although the header or the chat id is the same.
"""

from enum import Enum, auto

from gateway.config.limits import SessionSettings
from gateway.core.clock import Clock
from gateway.core.exchange.conversation import Conversation, LostStates, StateLoss
from gateway.core.exchange.faults import refused_while_closing
from gateway.core.kept import drop_oldest
from gateway.proxy.stages.conversations.connections import ConnectionCounts

_MAX_CONVERSATIONS = 100_000


class Holding(Enum):
    NOTHING = auto()  # it has run only read-only tools here, or none
    MAYBE = auto()
    RELEASED = auto()  # the other replicas have been told that it holds nothing


class StateHolders:
    def __init__(self, lost_states: LostStates, settings: SessionSettings, clock: Clock, *, is_shared: bool) -> None:
        # Other replicas serve the same conversations.
        self.is_shared = is_shared
        self.connections = ConnectionCounts(settings.conversation_timeout, clock)
        self._lost_states = lost_states
        # By the conversation's key, the least recently used first.
        self._holdings: dict[str, Holding] = {}
        # For each `Conversation.apart_from_token`, the key that last left state.
        self._last_holder: dict[str, str] = {}

    def note(self, conversation: Conversation, *, leaves_state: bool) -> None:
        """Call it before each of the conversation's calls. It raises if a released conversation would leave state."""
        key, name = conversation.key, conversation.apart_from_token
        holding = self._holdings.get(key)
        if holding is Holding.RELEASED and leaves_state:
            raise refused_while_closing()
        if holding is None and name in self._last_holder:
            del self._last_holder[name]
            self._lost_states.add(key, StateLoss("token"))
        elif name is not None and leaves_state:
            self._last_holder[name] = key
            drop_oldest(self._last_holder, keep=_MAX_CONVERSATIONS)
        self._holdings.pop(key, None)
        self._holdings[key] = Holding.MAYBE if leaves_state else holding or Holding.NOTHING
        drop_oldest(self._holdings, keep=_MAX_CONVERSATIONS)

    def doubt_all(self) -> None:
        """This replica has been out of touch, so any of its conversations may have left state on another."""
        self._holdings |= dict.fromkeys(self._holding_nothing(), Holding.MAYBE)

    def release_stateless(self) -> list[str]:
        """Returns the keys of the conversations that hold no state, and have no earlier loss to be told of."""
        keys = [key for key in self._holding_nothing() if self._lost_states.get(key) is None]
        self._holdings |= dict.fromkeys(keys, Holding.RELEASED)
        return keys

    def _holding_nothing(self) -> list[str]:
        return [key for key, holding in self._holdings.items() if holding is Holding.NOTHING]
