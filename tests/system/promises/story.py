"""What is known of one call, at its server and at its client."""

import asyncio
from dataclasses import dataclass, field

SECRET = "SECRET"
# Rides on every call, question, answer and result.
EXTRA = {"x-extra": {"big": 2**80 + 1, "text": "\u2028\ud83d", "list": [None, 0.1]}}


@dataclass(eq=False)
class User:
    name: str
    era: str
    client: object
    # A legacy client's questions, by their request id.
    asked: dict = field(default_factory=dict)


@dataclass(eq=False)
class Question:
    name: str
    story: "Story"
    # The request id, or the key in `inputRequests`, once the client has the question.
    handle: object = None
    # What the person answered first. Nothing else may reach the server as consent.
    given: dict | None = None
    is_withdrawn: bool = False


@dataclass(eq=False)
class Story:
    tag: str
    user: User
    request_id: object
    # The server's side: its latest request, and the result that the request waits for.
    turn: object = None
    result: asyncio.Future | None = None
    is_finished: bool = False
    questions: list = field(default_factory=list)
    # The client's side.
    readers: set = field(default_factory=set)
    stream: object = None
    last_event_id: str | None = None
    round: dict | None = None
    retries: list = field(default_factory=list)
    ending: dict | None = None
    has_left: bool = False
    # A fault was injected that may end the call with an error.
    is_hurt: bool = False

    @property
    def is_working(self):
        return self.result is not None and not self.result.done()

    @property
    def is_awaited(self):
        return self.ending is None and not self.has_left

    def __repr__(self):
        return f"<{self.tag} of {self.user.name}>"


@dataclass(eq=False)
class Retry:
    """A modern client's answer to one round, and the responses that it got each time that it was sent."""

    state: str
    answers: dict
    questions: list
    responses: list = field(default_factory=list)
