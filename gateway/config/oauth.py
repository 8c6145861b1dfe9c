"""Settings for the OAuth tokens that the gateway gets for a server."""

from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from gateway.config.auth import Scopes, SecretSettings, VariableName
from gateway.config.values import Duration, HttpUrl, Section, is_loopback

_OWN_PARAMETERS = {"response_type", "client_id", "redirect_uri", "state", "code_challenge", "code_challenge_method"}


def _parameters(parameters: dict[str, str]) -> dict[str, str]:
    if taken := sorted(parameters.keys() & {*_OWN_PARAMETERS, "scope", "resource"}):
        raise ValueError(f"the gateway makes {taken[0]} itself, from the other members of upstream.oauth")
    return parameters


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


class IdentityProviderSettings(Section):
    token_url: HttpUrl = Field(description="Where `assertion`, an ID token, is first traded for a grant (ID-JAG).")
    client_id: str = Field(min_length=1, description="The gateway's client at the identity provider.")
    client_secret: OAuthSecretSettings | None = Field(default=None, description="That client's secret.")


class OAuthSettings(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    grant: Literal["authorization_code", "client_credentials", "token_exchange", "jwt_bearer", "none"] = Field(
        default="authorization_code",
        description="`authorization_code`, `client_credentials`, `token_exchange`, `jwt_bearer`, or `none`.",
    )
    client_id: str | None = Field(default=None, min_length=1, description="A client that is already registered.")
    client_secret: OAuthSecretSettings | None = Field(default=None, description="That client's secret.")
    private_key: OAuthSecretSettings | None = Field(
        default=None, description="That client's key as PEM, in place of a secret. Its certificate may follow it."
    )
    private_key_id: str | None = Field(default=None, description="The `kid` by which the issuer knows that key.")
    assertion: OAuthSecretSettings | None = Field(default=None, description="The JWT that `jwt_bearer` trades.")
    identity_provider: IdentityProviderSettings | None = Field(
        default=None, description="For `jwt_bearer` under enterprise-managed authorization."
    )
    on_behalf_of: bool = Field(default=False, description="Makes `token_exchange` use Microsoft Entra's own grant.")
    client_metadata_url: Annotated[HttpUrl, AfterValidator(_document_url)] | None = Field(
        default=None, description="A client ID metadata document, used in place of registration where it is supported."
    )
    issuer: HttpUrl | None = Field(default=None, description="The authorization server. By default it is discovered.")
    issuer_alias: str | None = Field(default=None, description="Another name that `issuer` has in its own metadata.")
    token_url: HttpUrl | None = Field(default=None, description="The token endpoint. By default it is discovered.")
    scopes: Scopes = Field(default=[], description="The scopes to ask for. By default, those that the server names.")
    resource: str | None = Field(
        default=None, description="The `resource` parameter. By default, the server's own name. Empty leaves it out."
    )
    audience: str | None = Field(default=None, description="An `audience` parameter, for issuers that want one.")
    parameters: Annotated[dict[str, str], AfterValidator(_parameters)] = Field(
        default_factory=dict, description="More parameters for the sign-in page. An empty value leaves one out."
    )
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
        is_unattended = self.grant in ("client_credentials", "token_exchange", "jwt_bearer")
        if self.client_id is None and (is_unattended or self.client_secret or self.private_key):
            raise ValueError("give client_id")
        if self.client_secret and self.private_key:
            raise ValueError("give client_secret or private_key, not both")
        if self.grant == "client_credentials" and not (self.client_secret or self.private_key):
            raise ValueError("the grant client_credentials needs client_secret or private_key")
        if (self.grant == "jwt_bearer") != bool(self.assertion) or (self.identity_provider and not self.assertion):
            raise ValueError("the grant jwt_bearer needs assertion, and no other takes it or identity_provider")
        if self.assertion and not (self.issuer or self.token_url):
            raise ValueError("give issuer, so that the assertion goes nowhere that a server names")
        if self.on_behalf_of and (self.grant != "token_exchange" or not self.scopes):
            raise ValueError("on_behalf_of needs the grant token_exchange, and scopes such as api://SERVER/.default")
        if self.issuer_alias and not self.issuer:
            raise ValueError("issuer_alias needs issuer")
        if self.token_url and not is_unattended:
            raise ValueError("token_url is for the grants that need no person; give grant, or issuer")
        provider_url = self.identity_provider.token_url if self.identity_provider else None
        for parts in map(urlsplit, filter(None, (self.issuer, self.token_url, provider_url))):
            if parts.username is not None:
                raise ValueError("give the client's credentials as client_id and client_secret, not in a URL")
            if parts.scheme == "http" and not is_loopback(parts.hostname or "") and not self.allow_http:
                raise ValueError("tokens and secrets would cross unencrypted: use https://, or set allow_http")
        return self
