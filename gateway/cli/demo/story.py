"""One call that needs an approval, from a modern client through the gateway to a legacy server."""

import asyncio
import os
import sys
from functools import partial

import aiohttp
import click

from gateway.app import Gateway
from gateway.cli.demo.ladder import Side, TerminalLadder
from gateway.cli.demo.peers import LEGACY, MODERN, TOOL, LegacyServer, ModernClient
from gateway.config.values import ConfigError
from gateway.core.clock import resolve
from gateway.core.wire.codec import Json

# A reader may leave the question open for a long time.
_TIMEOUTS = {"park": "7d", "silence": "7d"}


async def answer_to(question: Json) -> Json:
    """Asks a form whose one field is a boolean."""
    (field,) = question["requestedSchema"]["properties"]
    approval = {"action": "accept", "content": {field: True}}
    prompt = click.style(f"  {question['message']} [y/n] ", bold=True)
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        click.echo(f"{prompt}y  (no terminal: the demo answers)")
        return approval
    while True:
        click.echo(prompt, nl=False)
        line = await _read_line()
        if not line:
            click.echo()
            return {"action": "cancel"}
        if (word := line.strip().lower()) in (b"y", b"yes"):
            return approval
        if word in (b"n", b"no"):
            return {"action": "decline"}


async def _read_line() -> bytes:
    """Waits in the event loop, where the gateway runs and Ctrl-C can end the wait. A terminal gives a line a read."""
    loop, descriptor = asyncio.get_running_loop(), sys.stdin.fileno()
    is_typed = loop.create_future()
    loop.add_reader(descriptor, resolve, is_typed)
    try:
        await is_typed
    finally:
        loop.remove_reader(descriptor)
    return os.read(descriptor, 4096)


async def run_demo() -> None:
    ladder = TerminalLadder(sys.stdout.encoding)
    legacy = LegacyServer(partial(ladder.rightward, Side.SERVER), partial(ladder.leftward, Side.SERVER))
    async with (
        legacy.listening() as url,
        Gateway.open(upstream=url, timeouts=_TIMEOUTS, log={"level": "error"}) as gateway,
        aiohttp.ClientSession() as http,
    ):
        on_send, on_receive = partial(ladder.rightward, Side.CLIENT), partial(ladder.leftward, Side.CLIENT)
        await _approve(ModernClient(http, gateway.url, on_send, on_receive), ladder)
    ladder.say()
    ladder.say(f"The client made two stateless requests. The server ran the tool {_times(legacy.runs)}.")
    ladder.say("For your own server:  mcp-era-gateway serve --upstream URL")
    ladder.say("                 or:  mcp-era-gateway serve -- COMMAND ARGS...")


async def _approve(modern: ModernClient, ladder: TerminalLadder) -> None:
    ladder.say("A legacy server asks for approval in the middle of a call. A modern client takes")
    ladder.say("no requests from servers. The gateway joins the two, live, on this machine:")
    ladder.say()
    ladder.head("modern client", "mcp-era-gateway", "legacy server")
    ladder.head(f"MCP {MODERN}", "", f"MCP {LEGACY}")
    call = {"name": TOOL, "arguments": {"version": "v2.4"}}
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
