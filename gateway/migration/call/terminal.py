"""Puts a server's questions to the person at the terminal. Everything but the result goes to standard error."""

import asyncio
import os
import threading
from typing import Any

import click

from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Question, no_answer
from gateway.core.wire import codec, jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.migration.call.answers import sampled, wording
from gateway.migration.text import printable
from gateway_rules import answer_problem
from gateway_rules.shapes import choices, form_fields, required_fields

_ACTIONS = {"y": "accept", "yes": "accept", "n": "decline", "no": "decline", "c": "cancel", "cancel": "cancel"}
_BOOLEANS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
_STDIN = 0


def say(text: str, *, nl: bool = True, **style: Any) -> None:
    click.secho(printable(text, lines=True), err=True, nl=nl, **style)


class Terminal:
    """Shows each question, and reads its answer from standard input."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._reading: asyncio.Future[bytes] | None = None

    async def answer(self, question: Question) -> Outcome:
        async with self._turn:
            try:
                say("\nThe server asks:" if question.method == mcp.ELICIT else "\nThe server asks a model:", bold=True)
                say("\n".join(f"  {line}" for line in wording(question).split("\n")))
                if question.method == mcp.SAMPLE:
                    reply = await self._line("Its reply (none refuses): ")
                    return Outcome(sampled(reply)) if reply else Outcome.error(-1, "The user refused the request.")
                return Outcome(await self._elicit(question))
            except EOFError:
                say("\nThe input ended, so the question was cancelled.")
                return no_answer(question.method, "Nobody is there to answer.")
            except asyncio.CancelledError:
                say("\nThe question was withdrawn.")
                raise

    async def _elicit(self, question: Question) -> Json:
        fields = {} if question.opens_url else form_fields(question.params)
        verb = "Will you open it?" if question.opens_url else "Answer it?" if fields else "Accept?"
        while (action := _ACTIONS.get((await self._line(f"{verb} [y]es, [n]o, [c]ancel: ")).strip().lower())) is None:
            say("Type y, n or c.")
        if action != "accept" or question.opens_url:
            return {"action": action}
        required, content = required_fields(question.params), {}
        for name in fields:
            value = await self._field(name, jsonrpc.object_at(fields, name), is_required=name in required)
            if value is not None:
                content[name] = value
        return {"action": "accept", "content": content}

    async def _field(self, name: str, schema: Json, *, is_required: bool) -> Any:
        if isinstance(description := schema.get("description"), str):
            say(f"  {description}", dim=True)
        form = {"requestedSchema": {"properties": {name: schema}}}
        while True:
            text = await self._line(f"  {name} ({_hint(schema, is_required)}): ")
            if not text and (schema.get("default") is not None or not is_required):
                return schema.get("default")
            value = _parse(text, schema)
            problem = answer_problem(mcp.ELICIT, form, {"action": "accept", "content": {name: value}})
            if text and problem is None:
                return value
            say(f"  Try again: {problem if text else 'it is required'}.")

    async def _line(self, prompt: str) -> str:
        say(prompt, nl=False)
        if (
            self._reading is None or self._reading.done()
        ):  # a line that is already read was meant for a withdrawn question
            loop = asyncio.get_running_loop()
            self._reading = reading = loop.create_future()
            # A daemon, because a read cannot be cancelled and must not keep the process alive.
            threading.Thread(target=lambda: loop.call_soon_threadsafe(reading.set_result, _read()), daemon=True).start()
        if not (line := await asyncio.shield(self._reading)):
            raise EOFError
        if not os.isatty(_STDIN):
            say("")
        return line.decode(errors="replace").rstrip("\r\n")


def _read() -> bytes:
    """Unbuffered: Python aborts at exit if a thread holds the lock of `sys.stdin`."""
    line = bytearray()
    try:
        while not line.endswith(b"\n") and (byte := os.read(_STDIN, 1)):
            line += byte
    except OSError:
        return b""
    return bytes(line)


def _type_of(schema: Json) -> Any:
    branches = schema.get("anyOf")
    kinds = [branch.get("type") for branch in branches if isinstance(branch, dict)] if type(branches) is list else []
    declared = schema.get("type", kinds)
    return next((kind for kind in declared if kind != "null"), None) if isinstance(declared, list) else declared


def _hint(schema: Json, is_required: bool) -> str:
    kind = _type_of(schema)
    options = choices(schema.get("items") if kind == "array" else schema) or {}
    listed = ", ".join(value if value == title else f"{value} = {title}" for value, title in options.items())
    if kind == "array":
        hint = f"any of {listed}; with commas between" if listed else "values with commas between"
    else:
        hint = f"one of {listed}" if listed else "y or n" if kind == "boolean" else str(kind or "string")
    if schema.get("default") is not None:
        return f"{hint}; default {codec.dumps_text(schema['default'])}"
    return hint if is_required else f"{hint}; optional"


def _parse(text: str, schema: Json) -> Any:
    """Text that does not fit the field stays text, for the check that follows to name."""
    kind = _type_of(schema)
    if kind == "boolean":
        return _BOOLEANS.get(text.strip().lower(), text)
    if kind == "array":
        return [item.strip() for item in text.split(",") if item.strip()]
    if kind in ("integer", "number"):
        try:
            return codec.loads(text.encode()) if text.strip() != "null" else text
        except codec.InvalidJsonError:
            return text
    return text
