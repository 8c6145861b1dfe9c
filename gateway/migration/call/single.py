"""One tool call, as a client of any revision."""

from collections.abc import Mapping
from typing import Any

from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import ClientFault, Fault
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import pages
from gateway.core.exchange.question import Question, no_answer
from gateway.core.wire import codec, jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.migration.call.answers import AnswerFile, wording
from gateway.migration.call.terminal import Terminal, say
from gateway.migration.driver import Answering, Driver, client_of
from gateway.migration.text import quoted
from gateway_rules import LATEST, Translation, answer_problem


class SingleCall:
    """Runs the `call` command's one tool call. With no `answers`, the person at the terminal is asked."""

    def __init__(self, driver: Driver, revision: str, roots: list[str], answers: AnswerFile | None) -> None:
        self._driver = driver
        self._roots = roots
        self._answers = answers
        self._terminal = Terminal()
        capabilities: Json = {"elicitation": {"form": {}, "url": {}}, "sampling": {}}
        if roots or (answers is not None and answers.has_roots):
            capabilities["roots"] = {}
        downward = Translation(LATEST, revision, dumps=codec.dumps_text, fired=lambda rule: None)
        self._first = Call(
            driver.route,
            mcp.DISCOVER,
            {},
            driver.caller(),
            client_of(revision, downward.client_capabilities(capabilities)),
        )

    async def run(self, tool: str, arguments: Json, texts: Mapping[str, str], timeout: float | None) -> Outcome:
        """`texts` are arguments as they were typed, which the tool's schema gives their types."""
        first = self._first
        if first.client.era == "legacy":
            first.session = await self._driver.open_session(first.client, first.caller, Answering(self._answer))
        try:
            if texts:
                schemas = await self._parameters_of(tool, timeout)
                arguments = arguments | {name: _typed(text, schemas.get(name)) for name, text in texts.items()}
            params = {"name": tool, "arguments": arguments, "_meta": {mcp.PROGRESS_TOKEN: 1}}
            return await self._request(mcp.CALL_TOOL, params, timeout)
        except Fault as fault:
            if isinstance(fault, ClientFault) or fault.reason == "question_refused":
                return Outcome(fault.as_error(), is_error=True)
            raise
        finally:
            if first.session is not None:
                first.session.close()

    async def _request(self, method: str, params: Json, timeout: float | None) -> Outcome:
        first = self._first
        call = Call(first.route, method, params, first.caller, first.client, first.session)
        call.log_level = "info" if first.session is None else None
        return await self._driver.run(call, Answering(self._answer, _show_notification), timeout)

    async def _parameters_of(self, name: str, timeout: float | None) -> Json:
        async for page in pages(lambda params: self._request(mcp.LIST_TOOLS, params, timeout)):
            tools = page.body.get("tools")
            for tool in tools if isinstance(tools, list) else ():
                if isinstance(tool, dict) and tool.get("name") == name:
                    return jsonrpc.object_at(jsonrpc.object_at(tool, "inputSchema"), "properties")
        return {}

    async def _answer(self, question: Question) -> Outcome:
        if question.method == mcp.LIST_ROOTS and self._roots:
            return Outcome({"roots": [{"uri": uri} for uri in self._roots]})
        if self._answers is None and question.method in (mcp.ELICIT, mcp.SAMPLE):
            return await self._terminal.answer(question)
        gist = quoted(wording(question) or question.method)
        if (answer := None if self._answers is None else self._answers.take(question)) is None:
            say(f"No answer was given for {gist}, so it was cancelled.")
        elif (problem := answer_problem(question.method, question.params, answer.body)) is not None:
            say(f"The answer to {gist} does not fit, so it was cancelled: {problem}.")
        else:
            say(f"Answered {gist}: {answer.body.get('action', 'from the file')}", dim=True)
            return answer
        return no_answer(question.method, "The client has no answer to this question.")


def _show_notification(method: str, params: Json) -> None:
    if method == mcp.PROGRESS:
        done = "/".join(str(params[name]) for name in ("progress", "total") if params.get(name) is not None)
        say(f"progress {done} {params.get('message') or ''}".rstrip(), dim=True)
    elif method == mcp.LOG:
        data = params.get("data")
        say(f"{params.get('level')}: {data if isinstance(data, str) else codec.dumps_text(data)}", dim=True)


def _typed(text: str, schema: Any) -> Any:
    branches = schema.get("anyOf") if isinstance(schema, dict) else None
    for branch in [schema, *branches] if isinstance(branches, list) else [schema]:
        kinds = branch.get("type") if isinstance(branch, dict) else None
        if kinds == "string" or (isinstance(kinds, list) and "string" in kinds):
            return text
    try:
        return codec.loads(text.encode(errors="replace"))
    except codec.InvalidJsonError:
        return text
