"""Which of a route's servers a call goes to."""

from dataclasses import dataclass
from typing import Literal


@dataclass(slots=True)
class Placement:
    # Set by the operator's rules: the percentage of conversations that go to the candidate.
    share: float = 0
    # The same, for the tool or prompt that is called. None means `share`.
    own_share: float | None = None
    shadow: bool | Literal["read_only"] = False
    # The server that must get the call's answers. It is named only while the route has several.
    server: str | None = None
    is_on_candidate: bool = False
    # The call goes to another server than the rest of its conversation does.
    is_away: bool = False
