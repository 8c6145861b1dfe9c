"""A legacy server on the official Python SDK 1.x. README.md lists its tools."""

import asyncio
import contextlib
import json
import os
from collections import defaultdict
from weakref import WeakKeyDictionary, WeakSet

from mcp import types
from mcp.server.fastmcp import Context, FastMCP
from mcp.server.lowlevel import NotificationOptions
from mcp.server.streamable_http import EventMessage, EventStore
from pydantic import BaseModel
from server_parts import LEVELS_SENT, LOG_LEVELS, NOTE_URI, answer_of, form, option_parser, record_run, uris_of, wire


class MemoryEventStore(EventStore):
    """Keeps every event. An event's id is its position, from 1."""

    def __init__(self):
        self.events = []

    async def store_event(self, stream_id, message):
        self.events.append((stream_id, message))
        return str(len(self.events))

    async def replay_events_after(self, last_event_id, send_callback):
        position = int(last_event_id) if last_event_id.isdecimal() else 0
        if not 0 < position <= len(self.events):
            return None
        wanted, _ = self.events[position - 1]
        while position < len(self.events):
            stream_id, message = self.events[position]
            position += 1
            if stream_id == wanted and message is not None:
                await send_callback(EventMessage(message, str(position)))
        return wanted


parser = option_parser(__doc__, ["stdio", "http", "sse"])
parser.add_argument("--json", action="store_true", help="reply with JSON instead of SSE")
parser.add_argument("--stateless", action="store_true", help="keep no sessions")
parser.add_argument("--event-store", action="store_true", help="give events ids, so that streams can be resumed")
options = parser.parse_args()

server = FastMCP(
    "legacy-peer",
    instructions="A server for tests.",
    log_level="WARNING",
    port=options.port,
    json_response=options.json,
    stateless_http=options.stateless,
    event_store=MemoryEventStore() if options.event_store else None,
)
lowlevel = server._mcp_server
tool = server.tool(structured_output=False)

counts = WeakKeyDictionary()
log_levels = WeakKeyDictionary()
subscribers = defaultdict(WeakSet)
note = {"text": "first note"}


@contextlib.contextmanager
def counted(label):
    record_run(options.run_log, "started", label)
    yield
    record_run(options.run_log, "finished", label)


async def elicit(ctx, message, field, related=True):
    request_id = ctx.request_id if related else None
    return answer_of(await ctx.session.elicit_form(message, form(field), related_request_id=request_id), field)


async def create_message(ctx, prompt, related=True):
    message = types.SamplingMessage(role="user", content=types.TextContent(type="text", text=prompt))
    request_id = ctx.request_id if related else None
    return (await ctx.session.create_message([message], max_tokens=50, related_request_id=request_id)).content.text


@tool
def echo(text: str) -> str:
    """Returns the text."""
    return text


@server.tool()
def add(a: int, b: int) -> int:
    """Returns the sum as structured content."""
    return a + b


@tool
def fail() -> str:
    """Reports a tool error."""
    raise ValueError("failed on purpose")


@tool
async def ask(label: str, ctx: Context, related: bool = True) -> str:
    """Asks one question."""
    with counted(label):
        return f"{label}: {await elicit(ctx, f'Question for {label}', 'answer', related)}"


@tool
async def two_rounds(label: str, ctx: Context, related: bool = True) -> str:
    """Asks a question, then another that depends on the answer."""
    with counted(label):
        first = await elicit(ctx, f"First question for {label}", "first", related)
        second = await elicit(ctx, f"Second question for {label}, after {first}", "second", related)
        return f"{label}: {first}, {second}"


@tool
async def several(label: str, ctx: Context) -> str:
    """Asks for a form, a sample and the roots at once."""
    with counted(label):
        answer, sampled, listed = await asyncio.gather(
            elicit(ctx, f"Question for {label}", "answer"), create_message(ctx, label), ctx.session.list_roots()
        )
        return f"{label}: {answer}, {sampled}, {uris_of(listed)}"


@tool
async def sample(label: str, ctx: Context, related: bool = True) -> str:
    """Asks the client's model."""
    with counted(label):
        return f"{label}: {await create_message(ctx, label, related)}"


@tool
async def roots(ctx: Context) -> str:
    """Returns the client's roots."""
    return uris_of(await ctx.session.list_roots())


class Comment(BaseModel):
    comment: str | None = None


@tool
async def nullable(ctx: Context) -> str:
    """Asks with a field that this SDK describes as anyOf string or null."""
    elicited = await ctx.elicit("Any comment?", Comment)
    return f"comment: {elicited.data.comment}" if elicited.action == "accept" else elicited.action


@tool
async def progress(ctx: Context, steps: int = 3) -> str:
    """Reports each step."""
    for step in range(1, steps + 1):
        await ctx.report_progress(step, steps, f"step {step}")
    return "done"


@tool
async def log(ctx: Context, label: str = "log", related: bool = True) -> str:
    """Logs at four levels, leaving out those below the session's level."""
    threshold = LOG_LEVELS.index(log_levels.get(ctx.session, "debug"))
    for level in LEVELS_SENT:
        if LOG_LEVELS.index(level) >= threshold:
            request_id = ctx.request_id if related else None
            await ctx.session.send_log_message(level, f"{label}: {level}", related_request_id=request_id)
    return "logged"


@tool
async def sleep(label: str, seconds: float) -> str:
    """Takes its time."""
    with counted(label):
        await asyncio.sleep(seconds)
        return f"{label}: slept"


@tool
def count(ctx: Context) -> str:
    """Returns how often this session has called it."""
    counts[ctx.session] = counts.get(ctx.session, 0) + 1
    return str(counts[ctx.session])


@tool
def whoami(ctx: Context) -> str:
    """Returns what the server knows of its client, as JSON."""
    client, http = ctx.session.client_params, ctx.request_context.request
    return json.dumps(
        {
            "revision": client and client.protocolVersion,
            "capabilities": client and wire(client.capabilities),
            "headers": dict(http.headers) if http else {},
            "pid": os.getpid(),
        }
    )


@tool
async def change_lists(name: str, ctx: Context) -> str:
    """Adds a tool, a prompt and a resource, and tells the calling session."""
    server.tool(name, description="Added later.", structured_output=False)(lambda: name)
    server.prompt(name, description="Added later.")(lambda: name)
    server.resource(f"peer://added/{name}", name=name)(lambda: name)
    await ctx.session.send_tool_list_changed()
    await ctx.session.send_prompt_list_changed()
    await ctx.session.send_resource_list_changed()
    return "changed"


@tool
async def update_note(text: str) -> str:
    """Changes the note and tells its subscribers."""
    note["text"] = text
    for session in list(subscribers[NOTE_URI]):
        with contextlib.suppress(Exception):  # the session may have ended
            await session.send_resource_updated(NOTE_URI)
    return "updated"


@server.prompt()
def greeting(name: str) -> str:
    """Greets someone."""
    return f"Hello, {name}"


@server.prompt("ask")
async def ask_in_prompt(label: str) -> str:
    """Asks one question."""
    return await ask(label, server.get_context())


@server.resource(NOTE_URI, name="note")
def read_note() -> str:
    """A text that update_note changes."""
    return note["text"]


@server.resource("peer://ask/{label}", name="ask")
async def ask_in_resource(label: str) -> str:
    """Asks one question."""
    return await ask(label, server.get_context())


@server.completion()
async def complete(_reference, argument, _context):
    return types.Completion(values=[name for name in ("Ada", "Alan", "Grace") if name.startswith(argument.value)])


@lowlevel.set_logging_level()
async def set_level(level):
    log_levels[lowlevel.request_context.session] = level


@lowlevel.subscribe_resource()
async def subscribe(uri):
    subscribers[str(uri)].add(lowlevel.request_context.session)


@lowlevel.unsubscribe_resource()
async def unsubscribe(uri):
    subscribers[str(uri)].discard(lowlevel.request_context.session)


def initialization_options(original=lowlevel.create_initialization_options):
    """FastMCP has no setting that declares list changes or subscriptions."""
    declared = original(NotificationOptions(prompts_changed=True, resources_changed=True, tools_changed=True))
    declared.capabilities.resources.subscribe = True
    return declared


lowlevel.create_initialization_options = initialization_options
server.run("streamable-http" if options.transport == "http" else options.transport)
