"""`sessions.state: handles`: the model opens a session with a tool, and names it in each later call."""

import base64
import hmac
import re
import secrets

from gateway.auth.identity import digest
from gateway.config.sessions import SessionSettings
from gateway.core.exchange.call import Call, Caller
from gateway.core.exchange.conversation import Conversation
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.outcome import Outcome
from gateway.core.wire import codec, jsonrpc
from gateway.core.wire.codec import Json

# The version, 128 unguessable bits, and the replica that holds the session.
_HANDLE = re.compile(r"s1_([\w-]{22})([\w-]{1,32})", re.ASCII)
_RANDOM_BYTES, _SIGNATURE_BYTES = 10, 6


def replica_of_handle(handle: object) -> str | None:
    found = _HANDLE.fullmatch(handle) if isinstance(handle, str) else None
    return found[2] if found else None


class Handles:
    """A handle is signed for its caller with a key that lasts as long as the process, so none has to be stored."""

    def __init__(self, settings: SessionSettings, replica: str) -> None:
        self.tool = settings.handle_tool
        self.argument = settings.handle_argument
        self._replica = replica
        self._key = secrets.token_bytes(32)

    def _handle_for(self, caller: Caller, random: bytes) -> str:
        signature = hmac.digest(self._key, random + digest(caller.owner_and_query).encode(), "sha256")[
            :_SIGNATURE_BYTES
        ]
        return f"s1_{base64.urlsafe_b64encode(random + signature).decode().rstrip('=')}{self._replica}"

    def open(self, caller: Caller) -> Outcome:
        """The upstream session itself opens with the first call that needs it."""
        content = {"session_id": self._handle_for(caller, secrets.token_bytes(_RANDOM_BYTES))}
        return Outcome({"content": [{"type": "text", "text": codec.dumps_text(content)}], "structuredContent": content})

    def take_from(self, call: Call) -> object:
        """Removes the handle from a tool call's arguments, and returns it."""
        arguments = dict(jsonrpc.object_at(call.params, "arguments"))
        if (handle := arguments.pop(self.argument, None)) is not None:
            call.params = call.params | {"arguments": arguments}
        return handle

    def conversation_of(self, handle: object, caller: Caller) -> Conversation | None:
        """None unless this process gave the handle to this caller."""
        if not isinstance(handle, str) or (found := _HANDLE.fullmatch(handle)) is None:
            return None
        random = base64.urlsafe_b64decode(found[1] + "==")[:_RANDOM_BYTES]
        is_genuine = hmac.compare_digest(handle, self._handle_for(caller, random))
        return Conversation("handle", digest("handle", handle)) if is_genuine else None

    def refusal(self, why: str) -> Outcome:
        """A tool error, since the model can put it right."""
        text = f"{why} This call was not run. Call {self.tool}, and pass its session_id as {self.argument}."
        return Outcome({"content": [{"type": "text", "text": text}], "isError": True})

    def add_to_list(self, page: Json, *, is_first: bool) -> Json:
        if not isinstance(tools := page.get("tools"), list):
            return page
        changed = [self._with_argument(tool) if isinstance(tool, dict) else tool for tool in tools]
        return page | {"tools": [self._own_tool(), *changed] if is_first else changed}

    def _with_argument(self, tool: Json) -> Json:
        schema = jsonrpc.object_at(tool, "inputSchema")
        properties, required = jsonrpc.object_at(schema, "properties"), schema.get("required")
        if tool.get("name") == self.tool:
            raise _clash(f"The server has a tool called {self.tool!r} itself", "sessions.handle_tool")
        if self.argument in properties:
            name = str(tool.get("name"))[:100]
            raise _clash(f"The server's tool {name!r} has an argument {self.argument!r}", "sessions.handle_argument")
        added = {
            "properties": properties | {self.argument: {"type": "string", "description": f"From {self.tool}."}},
            "required": [*(required if isinstance(required, list) else ()), self.argument],
        }
        return tool | {"inputSchema": {"type": "object"} | schema | added}

    def _own_tool(self) -> Json:
        result = {"type": "object", "properties": {"session_id": {"type": "string"}}, "required": ["session_id"]}
        return {
            "name": self.tool,
            "description": (
                f"Opens a session with this server. Call it once, then pass its session_id as {self.argument} to "
                "every other tool. Calls in one session share state. An idle session expires."
            ),
            "inputSchema": {"type": "object", "properties": {}},
            "outputSchema": result,
            "annotations": {"readOnlyHint": True},
        }


def _clash(cause: str, setting: str) -> Fault:
    return Fault("handle_clash", f"{cause}, which sessions.state: handles needs. Choose another name in {setting}.")
