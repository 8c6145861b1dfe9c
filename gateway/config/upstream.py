"""Settings for the server behind a route."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, model_validator

from gateway.config.auth import HeaderName, VariableName
from gateway.config.oauth import OAuthSettings
from gateway.config.values import Duration, DurationOrZero, HttpUrl, Section, Words
from gateway.core.exchange.call import EraChoice


def _prefixes(paths: list[str]) -> list[str]:
    prefixes = [path.removesuffix("/") for path in paths]
    for prefix in prefixes:
        if not re.fullmatch(r"(/(?!\.+(/|$))[\w.~@:-]+)+", prefix, re.ASCII):
            raise ValueError("expected path prefixes such as /authorize, with no *, query or escape, and not / alone")
    return prefixes


PagePaths = Annotated[Words, AfterValidator(_prefixes)]


def is_under(path: str, prefix: str) -> bool:
    return path == prefix or path.startswith(f"{prefix}/")


def check_page_paths(prefixes: list[str], url: str | None) -> None:
    if prefixes and url is None:
        raise ValueError("pass_paths is for a url, not for a command")
    endpoint = unquote(urlsplit(url or "").path).lower()
    for prefix in prefixes:
        if is_under(endpoint, prefix.lower()):
            raise ValueError(f"pass_paths: {prefix} holds the server's MCP endpoint; list only the pages' own paths")


def _proxy(text: str) -> str:
    if text.strip().lower() in ("", "off", "false", "no", "none"):
        return "off"
    try:
        return TypeAdapter(HttpUrl).validate_python(text if "://" in text else f"http://{text.strip()}")
    except ValueError:  # its message quotes the URL, which may hold a password
        raise ValueError("expected `off`, or a proxy's URL that starts with http:// or https://") from None


class CredentialSettings(Section):
    file: Path | None = Field(default=None, description="A file that holds the secret. Changes are noticed.")
    env: VariableName | None = Field(default=None, description="The environment variable that holds the secret.")
    scheme: str | None = Field(default=None, description="A word to put before the secret, such as `Bearer`.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.file is None) == (self.env is None):
            raise ValueError("give either file or env")
        return self


class UpstreamTlsSettings(Section):
    ca_file: Path | None = Field(default=None, description="A private certificate authority, in place of the system's.")
    cert_file: Path | None = Field(default=None, description="A client certificate chain, in PEM.")
    key_file: Path | None = Field(default=None, description="Its unencrypted private key, if not in `cert_file`.")

    @model_validator(mode="after")
    def _key_has_certificate(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        return self


class UpstreamSettings(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    url: HttpUrl | None = Field(default=None, description="The server's Streamable HTTP or HTTP+SSE address.")
    socket: Path | None = Field(
        default=None, description="A Unix socket to reach the url through. The url `unix:SOCKET[:/PATH]` sets both."
    )
    proxy: Annotated[str, AfterValidator(_proxy)] | None = Field(
        default=None, repr=False, description="An HTTP proxy's URL, or `off`. The default follows the proxy variables."
    )
    command: list[str] | None = Field(default=None, min_length=1, description="A stdio server's command and arguments.")
    env: dict[str, str | None] = Field(
        default_factory=dict, repr=False, description="Variables for the child. No value passes on the gateway's own."
    )
    cwd: Path | None = Field(default=None, description="The child's working directory.")
    era: EraChoice = Field(
        default="auto",
        description="The era in which to speak to the server: `legacy` or `modern` only, "
        "`prefer-legacy`, `prefer-modern`, or `auto`, which prefers the client's.",
    )
    transport: Literal["auto", "streamable-http", "sse"] = Field(
        default="auto", description="Pins the HTTP transport: `streamable-http` or `sse`."
    )
    headers: dict[str, str] = Field(
        default_factory=dict, repr=False, description="The gateway's own headers, sent with every request."
    )
    credentials: dict[HeaderName, CredentialSettings] = Field(
        default_factory=dict,
        description="The gateway's own secrets, by header for a url, and by variable for a command.",
    )
    pass_paths: PagePaths = Field(
        default=[], description="Path prefixes of the server's own pages, which anyone can then reach as plain HTTP."
    )
    oauth: OAuthSettings | None = Field(default=None, description="How the gateway gets OAuth tokens for the url.")
    tls: UpstreamTlsSettings | None = Field(default=None, description="Certificates for an `https://` url.")

    @model_validator(mode="before")
    @classmethod
    def _split_unix_url(cls, values: Any) -> Any:
        """As in nginx, `unix:/run/server.sock:/mcp` names a socket and a path."""
        url = values.get("url") if isinstance(values, dict) else None
        if not isinstance(url, str) or not url.strip().startswith("unix:"):
            return values
        socket, has_path, path = url.strip().removeprefix("unix:").removeprefix("//").partition(":/")
        if not socket or values.get("socket") is not None:
            raise ValueError("name the socket once, as in unix:/run/server.sock")
        return values | {"socket": Path(socket).expanduser(), "url": f"http://localhost/{path if has_path else 'mcp'}"}

    @property
    def oauth_grant(self) -> str:
        return "none" if self.oauth is None else self.oauth.grant

    @model_validator(mode="after")
    def _one_authorization(self) -> Self:
        if self.oauth_grant == "none":
            return self
        if self.url is None:
            raise ValueError("oauth is for a url, not for a command")
        if "authorization" in map(str.lower, (*self.headers, *self.credentials)) or urlsplit(self.url).username:
            raise ValueError("oauth makes the Authorization header, so give none in headers, credentials or the url")
        return self

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if (self.url is None) == (self.command is None):
            raise ValueError("give either a url (--upstream URL) or a command (-- COMMAND ARGS...)")
        if self.command is None and (self.env or self.cwd):
            raise ValueError("env and cwd are for a command, not for a url")
        if self.url is None and self.headers:
            raise ValueError("headers are for a url, not for a command")
        if self.url is None and self.proxy is not None:
            raise ValueError("proxy is for a url. Give a command its proxy variables in env")
        if self.socket is not None and not (self.url or "").lower().startswith("http://"):
            raise ValueError("socket is for a url that starts with http://")
        if self.socket is not None and self.proxy not in (None, "off"):
            raise ValueError("a socket cannot be reached through a proxy")
        check_page_paths(self.pass_paths, self.url)
        if self.tls is not None and not (self.url or "").lower().startswith("https://"):
            raise ValueError("tls is for a url that starts with https://")
        return self


class TimeoutSettings(Section):
    connect: Duration = Field(default=10, description="To open a connection to the server.")
    idle_connection: DurationOrZero | None = Field(
        default=None, description="How long an unused connection to the server is kept: 50 s for HTTPS, else 4 s."
    )
    startup: Duration = Field(default=60, description="For the server to start and answer its handshake.")
    probe: Duration = Field(default=3, description="How long a silent `server/discover` delays trying `initialize`.")
    silence: Duration = Field(
        default=1800, description="A call ends when the server says nothing about it for this long."
    )
    park: Duration = Field(default=600, description="How long a question waits for its answer.")
    repeat: Duration = Field(
        default=60, description="How long a repeated retry, or a resumed stream, finds its outcome."
    )
    first_event: Duration = Field(
        default=3,
        description="A quiet call of a 2025-11-25 client can be resumed after this. A later 401 cannot be its status.",
    )
    hold: Duration = Field(default=50, description="How long a retry is held open while a person acts at a URL.")
    hold_with_progress: Duration | None = Field(
        default=None, description="A longer hold of `await_review`, for a client that asks for progress."
    )
    question_window: DurationOrZero = Field(
        default=0.01, description="Questions that arrive this close together go out in one round."
    )
    sessionless_answer: Duration = Field(
        default=30,
        description="How long a server without sessions may stay silent after an answer, which it probably lost.",
    )
    task_ttl: Duration = Field(default=86_400, description="The longest life of a task that the gateway holds.")
