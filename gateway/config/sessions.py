"""How many upstream sessions there are, whose they are, and how long they last."""

from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from gateway.config.values import Count, Duration, DurationOrZero, Section, Words
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json

_Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]

# The names under which hosts put a chat's id in a tool call's `_meta`, and how each host's own name begins.
CHAT_IDS = {
    "threadId": "codex",
    "vscode.conversationId": "Visual Studio Code",
    "openai/session": "openai-mcp",
    "sessionID": "opencode",
}


class SessionSettings(Section):
    state: Literal["auto", "kept", "handles", "shared", "none"] = Field(
        default="auto", description="Whether a legacy server keeps state between calls. `auto` assumes that it does."
    )
    conversation_header: _Name | None = Field(
        default=None, description="A request header in which clients name their conversation."
    )
    conversation_meta: Words = Field(
        default=[*CHAT_IDS], description="The names in a request's `_meta` under which hosts give the id of a chat."
    )
    handle_tool: _Name = Field(default="open_session", description="The tool that gives a client a handle.")
    handle_argument: _Name = Field(
        default="session_id", description="The argument in which every other tool takes that handle."
    )
    prefer_legacy: bool = Field(
        default=False, description="Refuses `server/discover`, so that a client of both eras chooses the legacy one."
    )
    max_per_caller: Count | None = Field(
        default=None, description="Upstream sessions for one caller: 256 over HTTP, 16 over stdio."
    )
    max_total: Count | None = Field(
        default=None,
        description="Upstream sessions in all: 10,000 over HTTP, 32 over stdio. 1 runs the server only once.",
    )
    max_opening: Count = Field(
        default=64, description="Handshakes at once. A call that would wait over half of `wait` for one is refused."
    )
    wait: DurationOrZero = Field(default=5, description="How long a call waits for a session at a cap.")
    idle_timeout: Duration = Field(
        default=600,
        description="An idle upstream session is closed after this. A conversation's lasts for "
        "`client_idle_timeout`, if that is longer.",
    )
    client_idle_timeout: Duration = Field(
        default=1800, description="A legacy client's session with no request and no stream ends after this."
    )
    default_log_level: Literal[
        "debug", "info", "notice", "warning", "error", "critical", "alert", "emergency", "none"
    ] = Field(default="debug", description="A modern server's log level for a legacy client that sets none, or `none`.")
    anonymous: Literal["auto", "shared", "isolated"] = Field(
        default="auto",
        description="Whether requests with no credentials are one caller: `shared`, `isolated`, or `auto` (if local).",
    )
    turn_wait: DurationOrZero = Field(
        default=5, description="The longest that a call waits for its turn, on a server whose questions name no call."
    )
    multiplex: bool | Words = Field(
        default=False,
        description="Calls that never take turns, and share a session even with `none`: `true`, or tool names (globs).",
    )
    spare: bool = Field(
        default=True, description="Keeps one stdio process started, so that a new session need not wait."
    )

    @property
    def conversation_timeout(self) -> float:
        return max(self.idle_timeout, self.client_idle_timeout)

    @property
    def tells_clients_apart(self) -> bool:
        """With a single session, a caller's second connection or chat could only be refused."""
        return self.state in ("auto", "kept") and self.max_total != 1

    @property
    def offers_handles(self) -> bool:
        """To the clients that nothing else tells apart."""
        return self.state == "auto" and self.max_total != 1

    def chat_id(self, params: Json) -> str | None:
        """The chat that a request says it belongs to."""
        meta = jsonrpc.object_at(params, "_meta")
        names = self.conversation_meta if meta and self.tells_clients_apart else ()
        return next((f"{name}={meta[name]}" for name in names if meta.get(name) and jsonrpc.is_id(meta[name])), None)

    def multiplexes(self, method: str, name: str | None) -> bool:
        if isinstance(self.multiplex, bool):
            return self.multiplex
        return method == mcp.CALL_TOOL and any(fnmatchcase(name or "", pattern) for pattern in self.multiplex)
