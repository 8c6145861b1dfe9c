"""What is kept of a call for repeated retries."""

from gateway.core.exchange.call import Call
from gateway.core.wire.codec import Json
from gateway.proxy.downstream.modern.open_request import OpenRequest
from gateway.proxy.downstream.modern.rounds import Round, spent


class FinishedCall:
    """A call whose client has been told its outcome. Thousands are kept, so it holds only the rounds."""

    __slots__ = ("_rounds",)

    def __init__(self, rounds: tuple[Round, ...]) -> None:
        """Each of the rounds has its reply. The latest is last."""
        self._rounds = rounds

    def has_issued(self, number: int) -> bool:
        return number <= self._rounds[-1].number

    def takes_answers(self, number: int, answers: Json) -> bool:
        return False

    def retry(self, number: int, answers: Json, retry: Call, request: OpenRequest) -> None:
        for round_ in self._rounds:
            if round_.number == number and round_.reply is not None:
                round_.digests(answers)  # raises if they differ from the answers that the round took
                request.finish(round_.reply)
                return
        raise spent()
