"""Gets the answer to the demo's question."""

import asyncio
import os
import sys

import click

from gateway.core.clock import resolve
from gateway.core.wire.codec import Json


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
