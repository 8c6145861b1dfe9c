"""A small blocking client of any revision, for tests."""

import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Any

from gateway.config.load import settings_from_values
from gateway.core.exchange.call import Call, Client, ClientSession
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Question, no_answer
from gateway.core.wire import mcp
from gateway.core.wire.codec import Json, dumps, loads
from gateway.migration.driver import Answering, Driver, client_with
from gateway.testing.background_loop import BackgroundLoop

_CAPABILITIES: Json = {"elicitation": {"form": {}, "url": {}}, "sampling": {}}
_TIMEOUT_SECONDS = 300.0


class RequestFailed(Exception):
    """The answer was a JSON-RPC error."""

    def __init__(self, error: Json) -> None:
        super().__init__(f"{error['code']}: {error['message']}")
        self.error = error


class EraClient:
    def __init__(self, driver: Driver, client: Client, session: ClientSession | None, loop: BackgroundLoop) -> None:
        self.revision = client.revision
        # Forms came with 2025-06-18.
        self.has_forms = "elicitation" in client.capabilities
        # The parameters of each question that it has been asked.
        self.questions: list[Json] = []
        self._driver = driver
        self._client = client
        self._session = session
        self._loop = loop

    def call_tool(self, name: str, arguments: Json | None = None, *, answers: Iterable[Json] = ()) -> Json:
        return self.request(mcp.CALL_TOOL, {"name": name, "arguments": arguments or {}}, answers=answers)

    def request(self, method: str, params: Json | None = None, *, answers: Iterable[Json] = ()) -> Json:
        """The result. Each question gets the next of the answers, and is cancelled when none is left."""
        remaining = iter(answers)

        async def answer(question: Question) -> Outcome:
            self.questions.append(_plain(question.params))
            given = next(remaining, None)
            return no_answer(question.method, "The test gave no answer.") if given is None else Outcome(given)

        async def send() -> Outcome:
            driver = self._driver
            call = Call(driver.route, method, params or {}, driver.caller(), self._client, self._session)
            return await driver.run(call, Answering(answer), _TIMEOUT_SECONDS)

        outcome = self._loop.run(send())
        if outcome.is_error:
            raise RequestFailed(_plain(outcome.body))
        return _plain(outcome.body)


@contextlib.asynccontextmanager
async def connected_client(url: str, revision: str, loop: BackgroundLoop) -> AsyncIterator[EraClient]:
    client = client_with(revision, _CAPABILITIES)
    async with Driver(settings_from_values({"upstream": {"url": url, "era": client.era}})) as driver:
        session = await driver.open_session(client, driver.caller()) if client.era == "legacy" else None
        try:
            yield EraClient(driver, client, session, loop)
        finally:
            if session is not None:
                session.close()


def _plain(value: Json) -> dict[str, Any]:
    """With the members parsed that the gateway passes on as text."""
    return dict(loads(dumps(value)))
