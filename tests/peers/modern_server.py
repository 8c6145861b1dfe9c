"""A server on the official Python SDK 2.x: modern only, or of both eras with --dual. README.md lists its tools."""

import asyncio
import json
import os
import warnings
from typing import Annotated

import mcp_types as types
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import MCPDeprecationWarning, MCPError
from mcp.shared.message import ServerMessageMetadata
from pydantic import Field
from server_parts import LEVELS_SENT, LOG_LEVELS, NOTE_URI, answer_of, form, option_parser, record_run, uris_of, wire

MODERN = "2026-07-28"
UNSUPPORTED_PROTOCOL_VERSION = -32022
ANSWER_TYPES = {
    "elicitation/create": types.ElicitResult,
    "sampling/createMessage": types.CreateMessageResult,
    "roots/list": types.ListRootsResult,
}
TextOrQuestions = str | types.InputRequiredResult

# Sampling, roots and logging are deprecated in this revision, and the gateway must still carry them.
warnings.simplefilter("ignore", MCPDeprecationWarning)

parser = option_parser(__doc__, ["stdio", "http"])
parser.add_argument("--dual", action="store_true", help="serve legacy clients too")
options = parser.parse_args()


async def refuse_legacy(ctx, call_next):
    """This SDK has no modern-only setting. Over HTTP, this refusal travels with status 200."""
    if ctx.method == "initialize" or ctx.protocol_version != MODERN:
        requested = (ctx.params or {}).get("protocolVersion", ctx.protocol_version)
        data = {"supported": [MODERN], "requested": requested}
        raise MCPError(UNSUPPORTED_PROTOCOL_VERSION, "Unsupported protocol version", data)
    return await call_next(ctx)


server = MCPServer(
    "dual-peer" if options.dual else "modern-peer",
    version="1.0.0",
    instructions="A server for tests.",
    log_level="WARNING",
    middleware=[] if options.dual else [refuse_legacy],
)
tool = server.tool(structured_output=False)
note = {"text": "first note"}
legacy_logging = {"level": "debug"}  # one level for all legacy sessions


async def converse(ctx, label, conversation):
    """Runs a generator that yields {key: question}, is sent {key: answer}, and returns the final text.

    For a modern client it starts again on each round, with the earlier answers from the request's state.
    A call counts as started when it arrives with no state, and as finished each time that it reaches its end.
    """
    if ctx.request_state is None:
        record_run(options.run_log, "started", label)
    known = {key: wire(answer) for key, answer in (ctx.input_responses or {}).items()}
    known |= json.loads(ctx.request_state or "{}")
    answers = None
    while True:
        try:
            questions = conversation.send(answers)
        except StopIteration as end:
            record_run(options.run_log, "finished", label)
            return end.value
        if ctx.protocol_version != MODERN:
            given = await asyncio.gather(*(ask_legacy_client(ctx, question) for question in questions.values()))
            answers = dict(zip(questions, given, strict=True))
        elif missing := {key: question for key, question in questions.items() if key not in known}:
            return types.InputRequiredResult(input_requests=missing, request_state=json.dumps(known))
        else:
            answers = {key: ANSWER_TYPES[asked.method].model_validate(known[key]) for key, asked in questions.items()}


async def ask_legacy_client(ctx, question):
    related = ServerMessageMetadata(related_request_id=ctx.request_context.request_id)
    return await ctx.session.send_request(question, ANSWER_TYPES[question.method], metadata=related)


def elicitation(message, field):
    return types.ElicitRequest(params=types.ElicitRequestFormParams(message=message, requested_schema=form(field)))


def sampling(prompt):
    message = types.SamplingMessage(role="user", content=types.TextContent(text=prompt))
    return types.CreateMessageRequest(params=types.CreateMessageRequestParams(messages=[message], max_tokens=50))


def elicit(message, field):
    answers = yield {field: elicitation(message, field)}
    return answer_of(answers[field], field)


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
    raise ToolError("failed on purpose")


@tool
def route(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
    """Returns an argument that modern clients must mirror in the header Mcp-Param-Region."""
    return region


@tool
async def ask(label: str, ctx: Context) -> TextOrQuestions:
    """Asks one question."""

    def conversation():
        answer = yield from elicit(f"Question for {label}", "answer")
        return f"{label}: {answer}"

    return await converse(ctx, label, conversation())


@tool
async def two_rounds(label: str, ctx: Context) -> TextOrQuestions:
    """Asks a question, then another that depends on the answer."""

    def conversation():
        first = yield from elicit(f"First question for {label}", "first")
        second = yield from elicit(f"Second question for {label}, after {first}", "second")
        return f"{label}: {first}, {second}"

    return await converse(ctx, label, conversation())


@tool
async def several(label: str, ctx: Context) -> TextOrQuestions:
    """Asks for a form, a sample and the roots at once."""

    def conversation():
        answers = yield {
            "answer": elicitation(f"Question for {label}", "answer"),
            "sample": sampling(label),
            "roots": types.ListRootsRequest(),
        }
        answer = answer_of(answers["answer"], "answer")
        return f"{label}: {answer}, {answers['sample'].content.text}, {uris_of(answers['roots'])}"

    return await converse(ctx, label, conversation())


@tool
async def sample(label: str, ctx: Context) -> TextOrQuestions:
    """Asks the client's model."""

    def conversation():
        answers = yield {"sample": sampling(label)}
        return f"{label}: {answers['sample'].content.text}"

    return await converse(ctx, label, conversation())


@tool
async def roots(ctx: Context) -> TextOrQuestions:
    """Returns the client's roots."""

    def conversation():
        answers = yield {"roots": types.ListRootsRequest()}
        return uris_of(answers["roots"])

    return await converse(ctx, "roots", conversation())


@tool
async def progress(ctx: Context, steps: int = 3) -> str:
    """Reports each step."""
    for step in range(1, steps + 1):
        await ctx.report_progress(step, steps, f"step {step}")
    return "done"


@tool
async def log(ctx: Context, label: str = "log") -> str:
    """Logs at four levels. The SDK leaves out those below a modern request's level."""
    threshold = LOG_LEVELS.index("debug" if ctx.protocol_version == MODERN else legacy_logging["level"])
    for level in LEVELS_SENT:
        if LOG_LEVELS.index(level) >= threshold:
            await ctx.log(level, f"{label}: {level}")
    return "logged"


@tool
async def sleep(label: str, seconds: float) -> str:
    """Takes its time."""
    record_run(options.run_log, "started", label)
    await asyncio.sleep(seconds)
    record_run(options.run_log, "finished", label)
    return f"{label}: slept"


@tool
def whoami(ctx: Context) -> str:
    """Returns what the server knows of its client, as JSON."""
    return json.dumps(
        {
            "revision": ctx.protocol_version,
            "capabilities": ctx.client_capabilities and wire(ctx.client_capabilities),
            "headers": dict(ctx.headers or {}),
            "pid": os.getpid(),
        }
    )


@tool
async def change_lists(name: str, ctx: Context) -> str:
    """Adds a tool, a prompt and a resource, and tells every listen stream."""
    server.tool(name, description="Added later.", structured_output=False)(lambda: name)
    server.prompt(name, description="Added later.")(lambda: name)
    server.resource(f"peer://added/{name}", name=name)(lambda: name)
    await ctx.notify_tools_changed()
    await ctx.notify_prompts_changed()
    await ctx.notify_resources_changed()
    return "changed"


@tool
async def update_note(text: str, ctx: Context) -> str:
    """Changes the note and tells the listen streams that follow it."""
    note["text"] = text
    await ctx.notify_resource_updated(NOTE_URI)
    return "updated"


@server.prompt()
def greeting(name: str) -> str:
    """Greets someone."""
    return f"Hello, {name}"


@server.prompt("ask")
async def ask_in_prompt(label: str, ctx: Context) -> TextOrQuestions:
    """Asks one question."""
    return await ask(label, ctx)


@server.resource(NOTE_URI, name="note")
def read_note() -> str:
    """A text that update_note changes."""
    return note["text"]


@server.resource("peer://ask/{label}", name="ask")
async def ask_in_resource(label: str, ctx: Context) -> TextOrQuestions:
    """Asks one question."""
    return await ask(label, ctx)


@server.completion()
async def complete(_reference, argument, _context):
    return types.Completion(values=[name for name in ("Ada", "Alan", "Grace") if name.startswith(argument.value)])


async def set_level(_ctx, params):
    legacy_logging["level"] = params.level
    return types.EmptyResult()


# The SDK declares the logging capability, in either era, only when this handler exists.
server._lowlevel_server.add_request_handler("logging/setLevel", types.SetLevelRequestParams, set_level)

if options.transport == "http":
    server.run("streamable-http", host="127.0.0.1", port=options.port)
else:
    server.run("stdio")
