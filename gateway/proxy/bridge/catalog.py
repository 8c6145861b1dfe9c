"""What the gateway must know of a server's tools to forward a call. It is never served to a client."""

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from gateway.core.exchange.call import Call, ClientSession
from gateway.core.exchange.faults import Fault, for_harmless_request
from gateway.core.exchange.ports import Connection, pages
from gateway.core.wire import headers, jsonrpc, mcp, tasks
from gateway.core.wire.codec import Json

_MAX_CALLERS = 1024


@dataclass(slots=True, frozen=True)
class ToolFacts:
    """What the gateway must know of one tool to forward its calls."""

    mirrors: headers.Mirrors = field(default_factory=dict)
    task_support: object = None


_ORDINARY = ToolFacts()


@dataclass(slots=True)
class _Tools:
    # Only the tools that are not ordinary, unless the server has core tasks.
    facts: dict[str, ToolFacts] = field(default_factory=dict)
    is_complete: bool = False

    def learn(self, call: Call, page: Json) -> None:
        keeps_all = call.server is not None and tasks.has_core_tasks(call.server.capabilities)
        tools = page.get("tools")
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and isinstance(name := tool.get("name"), str):
                support = jsonrpc.object_at(tool, "execution").get("taskSupport")
                facts = ToolFacts(
                    headers.mirrors_of(tool.get("inputSchema")), None if support == "forbidden" else support
                )
                if facts == _ORDINARY and not keeps_all:
                    self.facts.pop(name, None)
                else:
                    self.facts[name] = facts


class ToolCatalog:
    """The tools' mirrored headers and task support, for each legacy session or caller, because lists vary."""

    def __init__(self) -> None:
        self._of_caller: OrderedDict[str, _Tools] = OrderedDict()
        self._of_session: WeakKeyDictionary[ClientSession, _Tools] = WeakKeyDictionary()

    def _tools(self, call: Call) -> _Tools:
        if call.session is not None:
            return self._of_session.get(call.session) or self._of_session.setdefault(call.session, _Tools())
        owner = call.caller.owner_and_query
        if owner in self._of_caller:
            self._of_caller.move_to_end(owner)
            return self._of_caller[owner]
        if len(self._of_caller) >= _MAX_CALLERS:
            self._of_caller.popitem(last=False)
        return self._of_caller.setdefault(owner, _Tools())

    def learn(self, call: Call, page: Json) -> None:
        """From a `tools/list` result that is on its way to the client."""
        tools = self._tools(call)
        tools.learn(call, page)
        if call.params.get("cursor") is None and page.get("nextCursor") is None:
            tools.is_complete = True

    def forget(self, call: Call) -> None:
        self._tools(call).is_complete = False

    def seen(self, call: Call) -> ToolFacts:
        """What the lists that already crossed say about the call's tool. It asks the server nothing."""
        return self._tools(call).facts.get(call.name or "", _ORDINARY)

    async def task_support(self, call: Call, connection: Connection) -> object:
        """Lists the tools again if this one is unknown, because a plain call of a tool that needs a task would fail."""
        if call.name not in self._tools(call).facts:
            self.forget(call)
        return (await self.facts(call, connection)).task_support

    async def facts(self, call: Call, connection: Connection) -> ToolFacts:
        tools = self._tools(call)
        if not tools.is_complete:
            fetched = _Tools()
            try:
                async for page in pages(partial(connection.request, mcp.LIST_TOOLS)):
                    if not page.is_error:  # otherwise the call itself will show what is wrong
                        fetched.learn(call, page.body)
            except Fault as fault:  # the call that needs this list has not run
                raise for_harmless_request(fault) from None
            tools.facts, tools.is_complete = fetched.facts, True
        return tools.facts.get(call.name or "", _ORDINARY)
