"""Error -32042 for a modern client, which may not be sent it: its URLs become questions, and the call is sent again."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from gateway.config.settings import RouteSettings
from gateway.core.clock import Clock, back_off
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.input_requests import refused, too_many_questions, too_many_rounds
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Asking, Question
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.proxy.bridge.relay import Relay


class UrlRequired:
    """Asks the client to visit the URLs of error -32042, and sends the call again until the server takes it.

    The error says that the server has not processed the request, so nothing runs twice.
    """

    def __init__(self, call: Call, relay: Relay, settings: RouteSettings, clock: Clock) -> None:
        self._call = call
        self._relay = relay
        self._settings = settings
        self._clock = clock

    async def finish(self, outcome: Outcome, send: Callable[[], Awaitable[Outcome]]) -> Outcome:
        limits, timeouts = self._settings.limits, self._settings.timeouts
        accepted: set[str] = set()
        rounds = repeats = 0
        deadline = timeout = 0.0
        while elicitations := _elicitations(outcome):
            self._call.server_asks_by = "error"
            self._relay.applied("url-elicitation-required")
            if len(elicitations) > limits.max_questions:
                raise too_many_questions(len(elicitations))
            if new := [params for params in elicitations if params["url"] not in accepted]:
                if (rounds := rounds + 1) > limits.max_rounds:
                    raise too_many_rounds(limits.max_rounds)
                await self._ask(new)
                accepted.update(params["url"] for params in new)
                timeout = self._call.rules.park_timeout or timeouts.park
                repeats, deadline = 0, self._clock.now() + timeout
            elif self._clock.now() >= deadline:
                cause = f"The server still wanted its page visited after {timeout:g} s (--park-timeout)."
                raise Fault("expired", f"{cause} It did not process the call.")
            else:  # a server that repeats a completed id must not be called in a tight loop
                await asyncio.sleep(back_off(repeats, first=0.05, most=2))
                repeats += 1
            # The completion notification is optional, so the server is also tried without it.
            await self._completion(elicitations, min(self._clock.now() + timeouts.hold, deadline))
            outcome = await send()
        return outcome

    async def _ask(self, elicitations: list[Json]) -> None:
        asking = Asking(ends_the_wait=lambda answer: answer.body.get("action") != "accept")
        questions = [
            Question(mcp.ELICIT, params, partial(asking.deliver, str(number)))
            for number, params in enumerate(elicitations)
        ]
        await asking.wait(self._relay, questions)
        for answer in asking.answers.values():
            if answer.is_error:
                raise refused(mcp.ELICIT, answer)
            if answer.body.get("action") != "accept":
                raise Fault("url_not_accepted", "The server needs a page visited first, and that was not accepted.")

    async def _completion(self, elicitations: list[Json], until: float) -> None:
        ids = [params.get("elicitationId") for params in elicitations]
        while not all(id_ in self._relay.completed for id_ in ids) and (left := until - self._clock.now()) > 0:
            self._relay.completion = change = asyncio.get_running_loop().create_future()
            if not await self._clock.wait(left, change):
                return


def _elicitations(outcome: Outcome) -> list[Json]:
    """Empty for any other outcome, and for an error that does not say where to go."""
    if outcome.code != jsonrpc.URL_ELICITATION_REQUIRED:
        return []
    entries = jsonrpc.object_at(outcome.body, "data").get("elicitations")
    if not isinstance(entries, list) or not all(isinstance(e, dict) and isinstance(e.get("url"), str) for e in entries):
        return []
    return [entry | {"mode": "url"} for entry in entries]
