"""`Mcp-Param-*` headers: made for clients that send none, and checked for servers that would not."""

from collections.abc import Mapping

from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import header_mismatch
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Connection
from gateway.core.log import log
from gateway.core.wire import headers, jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.core.wire.header_marks import illegal_marks
from gateway.proxy.bridge.catalog import ToolCatalog

_LONGEST_LOGGED_TEXT = 128


def without_illegal_tools(call: Call, connection: Connection, page: Json) -> Json:
    """Where the gateway makes the headers, it is the HTTP client that must leave such tools out of a list."""
    tools = page.get("tools")
    if call.parameter_headers is not None or not connection.mirrors_parameters or not isinstance(tools, list):
        return page
    kept = []
    for tool in tools:
        if (found := next(illegal_marks(jsonrpc.object_at(tool, "inputSchema")), None)) is None:
            kept.append(tool)
        else:
            name, mark = (str(text)[:_LONGEST_LOGGED_TEXT] for text in (tool.get("name"), found[0]))
            log.warning("tool_left_out", route=call.route, name=name, error=f"Its x-mcp-header {mark!r} {found[1]}.")
    return page | {"tools": kept}


async def call_tool(catalog: ToolCatalog, call: Call, connection: Connection, params: Json) -> Outcome:
    given = call.parameter_headers
    if given is None and connection.mirrors_parameters:
        made = await _made_headers(catalog, call, connection, params)
        outcome = await connection.request(mcp.CALL_TOOL, params, made)
        if outcome.code != jsonrpc.HEADER_MISMATCH:
            return outcome
        catalog.forget(call)
        # Only a changed schema shows that the error was about these headers, and so that the tool did not run.
        remade = await _made_headers(catalog, call, connection, params)
        return outcome if remade == made else await connection.request(mcp.CALL_TOOL, params, remade)
    if given is not None and not connection.mirrors_parameters and (given or catalog.seen(call).mirrors):
        await _check(catalog, call, connection, given)
    return await connection.request(mcp.CALL_TOOL, params, given)


async def _made_headers(catalog: ToolCatalog, call: Call, connection: Connection, params: Json) -> dict[str, str]:
    mirrors = (await catalog.facts(call, connection)).mirrors
    return headers.mirror(mirrors, params.get("arguments")) if mirrors else {}


async def _check(catalog: ToolCatalog, call: Call, connection: Connection, given: Mapping[str, str]) -> None:
    arguments = call.params.get("arguments")
    mirrors = (await catalog.facts(call, connection)).mirrors
    if headers.mismatch(mirrors, arguments, given) is None and given.keys() <= mirrors.keys():
        return
    catalog.forget(call)  # the client may know a newer schema
    if (cause := headers.mismatch((await catalog.facts(call, connection)).mirrors, arguments, given)) is not None:
        raise header_mismatch(cause)
