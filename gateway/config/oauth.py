"""Settings for the OAuth tokens that the gateway gets for a server."""

from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from gateway.config.auth import Scopes, SecretSettings, VariableName
from gateway.config.values import Duration, HttpUrl, Section, is_loopback


def _redirect_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme != "http" or not is_loopback(parts.hostname or "") or not parts.port:
        raise ValueError("expected an http:// URL on loopback with a port, such as http://127.0.0.1:8765/callback")
    return url


def _document_url(url: str) -> str:
    if not url.startswith("https://") or not urlsplit(url).path.strip("/"):
        raise ValueError("expected an https:// URL with a path, such as https://example.com/client.json")
    return url


class OAuthSecretSettings(SecretSettings):
    value: str | None = Field(default=None, repr=False, description="The secret itself. A bare string means this.")
    file: Path | None = Field(default=None, description="A file that holds the secret. Changes are noticed.")
    env: VariableName | None = Field(default=None, description="The environment variable that holds the secret.")


class OAuthSettings(Section):
    grant: Literal["authorization_code", "client_credentials", "token_exchange", "none"] = Field(
        default="authorization_code",
        description="`authorization_code`, `client_credentials`, `token_exchange`, or `none` for no OAuth.",
    )
    client_id: str | None = Field(default=None, min_length=1, description="A client that is already registered.")
    client_secret: OAuthSecretSettings | None = Field(default=None, description="That client's secret.")
    client_metadata_url: Annotated[HttpUrl, AfterValidator(_document_url)] | None = Field(
        default=None, description="A client ID metadata document, used in place of registration where it is supported."
    )
    issuer: HttpUrl | None = Field(default=None, description="The authorization server. By default it is discovered.")
    token_url: HttpUrl | None = Field(default=None, description="The token endpoint. By default it is discovered.")
    scopes: Scopes = Field(default=[], description="The scopes to ask for. By default, those that the server names.")
    resource: str | None = Field(
        default=None, description="The `resource` parameter. By default, the server's own name. Empty leaves it out."
    )
    audience: str | None = Field(default=None, description="An `audience` parameter, for issuers that want one.")
    redirect_url: Annotated[HttpUrl, AfterValidator(_redirect_url)] | None = Field(
        default=None, description="Where the browser returns. By default `/callback` on a free port of 127.0.0.1."
    )
    open_browser: bool | None = Field(
        default=None, description="Whether a sign-in may start by itself. By default it may, except in `serve`."
    )
    sign_in_timeout: Duration = Field(default=300, description="How long a person has to sign in.")
    token_folder: Path | None = Field(
        default=None, description="Where a person's tokens are kept. The default is `~/.mcp-era-gateway/tokens`."
    )
    ca_file: Path | None = Field(
        default=None, description="A private certificate authority for an authorization server at another origin."
    )
    assume_pkce: bool = Field(default=False, description="Allows an authorization server that does not declare PKCE.")
    allow_http: bool = Field(default=False, description="Allows an authorization server on http:// off loopback.")

    @model_validator(mode="after")
    def _fits_the_grant(self) -> Self:
        is_unattended = self.grant in ("client_credentials", "token_exchange")
        if self.client_id is None and (is_unattended or self.client_secret):
            raise ValueError("give client_id")
        if self.grant == "client_credentials" and self.client_secret is None:
            raise ValueError("the grant client_credentials needs client_secret")
        if self.token_url and not is_unattended:
            raise ValueError("token_url is for the grants client_credentials and token_exchange; give grant, or issuer")
        for parts in map(urlsplit, filter(None, (self.issuer, self.token_url))):
            if parts.username is not None:
                raise ValueError("give the client's credentials as client_id and client_secret, not in a URL")
            if parts.scheme == "http" and not is_loopback(parts.hostname or "") and not self.allow_http:
                raise ValueError("tokens and secrets would cross unencrypted: use https://, or set allow_http")
        return self
