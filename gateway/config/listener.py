"""Settings for the HTTP listener."""

from pathlib import Path

from pydantic import Field

from gateway.config.values import Count, Duration, Section, Words


class ListenerTlsSettings(Section):
    cert_file: Path = Field(description="The certificate chain, in PEM. A renewed one is noticed.")
    key_file: Path | None = Field(default=None, description="Its unencrypted private key, if not in `cert_file`.")


class HttpSettings(Section):
    allowed_hosts: Words = Field(
        default=[],
        description="`Host` names to accept besides loopback and the public URL. Off loopback, empty accepts any.",
    )
    allowed_origins: Words = Field(
        default=[],
        description="Browser origins that may call, and read the answers (CORS). `*` means any.",
    )
    keep_alive: Duration = Field(
        default=15,
        description="The gap between keep-alive comments, and the longest that a response's status is held back.",
    )
    read_timeout: Duration = Field(
        default=60, description="A client that sends nothing more of its body for this long is dropped."
    )
    write_timeout: Duration = Field(
        default=60, description="A client that takes nothing more of its response for this long is dropped."
    )
    idle_timeout: Duration = Field(
        default=650,
        description="A connection on which no request's headers are completed for this long is closed. "
        "Keep it above the load balancer's own.",
    )
    max_connections: Count = Field(
        default=50_000, description="Clients' connections. Beyond it idle ones are closed, and new work is refused."
    )
    failed_sign_ins_per_minute: Count = Field(
        default=600, description="Wrong credentials from one address. Further ones get 429; right ones always pass."
    )
    tls: ListenerTlsSettings | None = Field(default=None, description="Serves HTTPS instead of HTTP.")
