"""One call that needs an approval, from a modern client through the gateway to a legacy server."""

import sys
from functools import partial

import aiohttp

from gateway.app import Gateway
from gateway.cli.demo import client, server
from gateway.cli.demo.ladder import Side, TerminalLadder
from gateway.cli.demo.terminal import answer_to
from gateway.config.values import ConfigError
from gateway.core.wire.codec import Json

# A reader may leave the question open for a long time.
_TIMEOUTS = {"park": "7d", "silence": "7d"}


async def run_demo() -> None:
    ladder = TerminalLadder(sys.stdout.encoding)
    legacy = server.LegacyServer(partial(ladder.rightward, Side.SERVER), partial(ladder.leftward, Side.SERVER))
    async with (
        legacy.listening() as url,
        Gateway.open(upstream=url, timeouts=_TIMEOUTS, log={"level": "error"}) as gateway,
        aiohttp.ClientSession() as http,
    ):
        on_send, on_receive = partial(ladder.rightward, Side.CLIENT), partial(ladder.leftward, Side.CLIENT)
        await _approve(client.ModernClient(http, gateway.url, on_send, on_receive), ladder)
    ladder.say()
    ladder.say(f"The client made two stateless requests. The server ran the tool {_times(legacy.runs)}.")
    ladder.say("For your own server:  mcp-era-gateway serve --upstream URL")
    ladder.say("                 or:  mcp-era-gateway serve -- COMMAND ARGS...")


async def _approve(modern: client.ModernClient, ladder: TerminalLadder) -> None:
    ladder.say("A legacy server asks for approval in the middle of a call. A modern client takes")
    ladder.say("no requests from servers. The gateway joins the two, live, on this machine:")
    ladder.say()
    ladder.head("modern client", "mcp-era-gateway", "legacy server")
    ladder.head(f"MCP {client.REVISION}", "", f"MCP {server.REVISION}")
    call = {"name": server.TOOL, "arguments": {"version": "v2.4"}}
    asked = _result(await modern.call_tool(call))
    ladder.note("the request is over", "the call stays open, parked")
    ladder.say()
    answers = {key: await answer_to(request["params"]) for key, request in asked["inputRequests"].items()}
    ladder.say()
    _result(await modern.call_tool(call | {"inputResponses": answers, "requestState": asked["requestState"]}))


def _result(response: Json) -> Json:
    if "error" in response:
        raise ConfigError(f"the demo's call failed: {response['error']['message']}")
    result: Json = response["result"]
    return result


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"
