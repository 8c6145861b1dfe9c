"""One server for four SDKs, with the same code wherever they allow it. Give py1, py2, fastmcp2 or fastmcp4.

Further arguments name quirks: `unique` titles, a tool that returns a `dict`, and for a port `own-key` and `ignores-no`.
"""

import sys
from typing import Literal

from pydantic import BaseModel, Field

SDK, *QUIRKS = sys.argv[1:]
if SDK == "py1":
    from mcp.server.fastmcp import Context
    from mcp.server.fastmcp import FastMCP as Server
    from mcp.server.fastmcp.exceptions import ToolError
elif SDK == "py2":
    from mcp.server.mcpserver import Context
    from mcp.server.mcpserver import MCPServer as Server
    from mcp.server.mcpserver.exceptions import ToolError
else:
    from fastmcp import Context
    from fastmcp import FastMCP as Server
    from fastmcp.exceptions import ToolError

IS_MODERN = SDK in ("py2", "fastmcp4")
if IS_MODERN:
    from mcp.server.request_state import RequestStateSecurity
    from mcp_types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult

HAS_KEY = IS_MODERN and "own-key" not in QUIRKS
server = Server("notes", **({"request_state_security": RequestStateSecurity(keys=["k" * 32])} if HAS_KEY else {}))
FORM = {"type": "object", "properties": {"sure": {"type": "boolean", "description": "Really?"}}, "required": ["sure"]}
notes = []


class Note(BaseModel):
    id: int
    title: str
    priority: Literal["low", "high"]


class Sure(BaseModel):
    """An SDK makes this the form's description."""

    sure: bool = Field(description="Really?")


def find(note_id):
    if not 0 < note_id <= len(notes) or notes[note_id - 1] is None:
        raise ToolError(f"No note {note_id}")
    return notes[note_id - 1]


@server.tool()
async def add_note(title: str, ctx: Context, priority: Literal["low", "high"] = "low") -> Note:
    if "unique" in QUIRKS and any(note and note.title == title for note in notes):
        raise ToolError(f"{title} exists")
    await ctx.info("Adding")
    notes.append(Note(id=len(notes) + 1, title=title, priority=priority))
    return notes[-1]


@server.tool()
def list_notes() -> list[Note]:
    return [note for note in notes if note]


@server.tool()
async def delete_note(note_id: int, ctx: Context) -> str:
    message = f"Delete {find(note_id).title}?"
    if not IS_MODERN:
        answer = await ctx.elicit(message, Sure)
        is_sure = answer.action == "accept" and answer.data.sure
    elif ctx.request_state is None or not ctx.input_responses:
        question = ElicitRequest(params=ElicitRequestFormParams(message=message, requested_schema=FORM))
        return InputRequiredResult(input_requests={"sure": question}, request_state="asked")
    else:
        answer = ctx.input_responses["sure"]
        is_sure = answer.action == "accept" and (Sure.model_validate(answer.content).sure or "ignores-no" in QUIRKS)
    if not is_sure:
        return "Kept."
    notes[note_id - 1] = None
    return f"Deleted note {note_id}."


if "dict" in QUIRKS:

    @server.tool()
    def get_limits() -> dict:
        return {"notes": 100}


@server.prompt()
def summary(topic: str) -> str:
    return f"Sum up {topic}."


@server.resource("notes://note/{note_id}")
def title(note_id: int) -> str:
    return notes[0].title


server.run()
