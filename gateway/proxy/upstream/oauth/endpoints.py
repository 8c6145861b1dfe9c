"""Requests to an authorization server: documents, registration, tokens and revocation."""

import base64
import math
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote_plus

from pydantic import BaseModel, ConfigDict, Field
from yarl import URL

from gateway.auth.documents import UnavailableError, fetch_document, post
from gateway.auth.secret_sources import read_secret
from gateway.auth.tls import client_context
from gateway.config.upstream import UpstreamSettings, UpstreamTlsSettings
from gateway.config.values import ConfigError, is_loopback
from gateway.core.clock import Clock
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.proxy.upstream.oauth.source import TokenRefusal, TokenUnavailable, quoted

# A token is renewed this long before it expires, or halfway through a shorter life.
_RENEWAL_MARGIN_SECONDS = 30.0
_PASSING_ERRORS = ("server_error", "temporarily_unavailable", "slow_down")
_SECRET_FIELDS = ("client_secret", "code", "code_verifier", "refresh_token", "subject_token", "token")


class OAuthClient(BaseModel):
    """Who the gateway is to an authorization server. Part of the token file's format."""

    model_config = ConfigDict(frozen=True)

    client_id: str
    # These four come from dynamic registration. A configured secret is never stored.
    client_secret: str | None = Field(default=None, repr=False)
    token_endpoint_auth_method: str | None = None
    redirect_uri: str | None = None
    scope: str | None = None

    @property
    def is_self_registered(self) -> bool:
        """Only such a client can be replaced without the person's help."""
        return self.token_endpoint_auth_method is not None


@dataclass(frozen=True)
class IssuedToken:
    access_token: str = field(repr=False)
    refresh_token: str | None = field(repr=False)
    # Seconds since the epoch. None if the authorization server gave no lifetime.
    renew_at: float | None


class AuthorizationEndpoints:
    """The authorization server of one route. Every failure is a `TokenUnavailable` that holds no secret."""

    def __init__(self, upstream: UpstreamSettings, clock: Clock) -> None:
        assert upstream.url is not None and upstream.oauth is not None
        self.settings = settings = upstream.oauth
        self.server_url = URL(upstream.url).with_user(None).with_fragment(None)
        self._upstream = upstream
        self._clock = clock
        self._server_tls = client_context("upstream.tls", upstream.tls, clock)
        trust = UpstreamTlsSettings(ca_file=settings.ca_file) if settings.ca_file else None
        self._other_tls = client_context("upstream.oauth", trust, clock)
        self._sends_secret_in_form = False
        self._configured_secret()  # a missing secret stops the start, not the first call

    def _configured_secret(self) -> str | None:
        if (source := self.settings.client_secret) is None:
            return None
        setting = "upstream.oauth.client_secret"
        secret = read_secret(setting, source.file, source.env) if source.value is None else source.value
        if not secret:
            raise ConfigError(f"{setting} is empty")
        return secret

    def check_address(self, address: str, name: str) -> None:
        """Refuses an address from metadata over which a token or a code would cross unencrypted."""
        try:
            url = URL(address)
        except ValueError:
            url = URL()
        named = [self.server_url, *map(URL, filter(None, (self.settings.issuer, self.settings.token_url)))]
        # A distant server must not steer the gateway to the ports of this machine.
        is_local = is_loopback(url.host or "") and any(is_loopback(other.host or "") for other in named)
        if not url.host or not (
            url.scheme == "https" or (url.scheme == "http" and (is_local or self.settings.allow_http))
        ):
            raise TokenUnavailable(f"its {name}{quoted(address)} is not an https:// URL (upstream.oauth.allow_http)")

    def _tls_for(self, url: URL) -> ssl.SSLContext | None:
        return self._server_tls if url.origin() == self.server_url.origin() else self._other_tls

    async def fetch(self, address: str) -> Json:
        return await fetch_document(address, self._tls_for(URL(address)), self._upstream)

    async def ask_server_for_challenge(self) -> TokenRefusal:
        """A challenge names the server's metadata and scopes. A server that gives none yields an empty one."""
        headers = self._upstream.headers | {"Accept": "application/json, text/event-stream"}
        status, challenges, _ = await self._post(self.server_url, headers, json=jsonrpc.request(1, mcp.PING, {}))
        return TokenRefusal.of(status, challenges) or TokenRefusal(401)

    async def register(self, address: str, metadata: Json) -> Json:
        status, _, body = await self._post(URL(address), {}, json=metadata)
        if status not in (200, 201) or not isinstance(body.get("client_id"), str):
            cause = f"the authorization server refused to register the gateway with HTTP {status}{_explanation(body)}"
            if "scope" in _explanation(body).lower():
                raise TokenUnavailable(f"{cause}. Check --scope and upstream.oauth.scopes")
            raise TokenUnavailable(f"{cause}. Register a client there, and set upstream.oauth.client_id")
        return body

    async def request_token(self, address: str, client: OAuthClient, form: Mapping[str, str | None]) -> IssuedToken:
        """A member of `form` that is empty is left out."""
        asked_at = self._clock.wall()
        body = await self._post_as_client(address, client, form)
        token, refresh_token = body.get("access_token"), body.get("refresh_token")
        if not isinstance(token, str) or not token or not (token.isascii() and token.isprintable()):
            raise TokenUnavailable("the authorization server's answer holds no access token")
        if str(body.get("token_type", "bearer")).lower() in ("dpop", "mac", "n_a"):
            raise TokenUnavailable(f"the authorization server gave no bearer token{quoted(body['token_type'])}")
        life = _seconds(body.get("expires_in"))
        return IssuedToken(
            token,
            refresh_token if isinstance(refresh_token, str) and refresh_token else None,
            None if life is None else asked_at + life - min(_RENEWAL_MARGIN_SECONDS, life / 2),
        )

    async def revoke(self, address: str, client: OAuthClient, token: str, kind: str) -> None:
        await self._post_as_client(address, client, {"token": token, "token_type_hint": kind})

    async def _post_as_client(self, address: str, client: OAuthClient, form: Mapping[str, str | None]) -> Json:
        try:
            secret = client.client_secret or self._configured_secret()
        except ConfigError as error:
            raise TokenUnavailable(str(error)) from None
        given = {name: value for name, value in form.items() if value}
        method = client.token_endpoint_auth_method
        # Nothing tells how a configured client must show its secret, so both ways are tried and the good one is kept.
        ways = (
            [method == "client_secret_post"] if method else [self._sends_secret_in_form, not self._sends_secret_in_form]
        )
        for is_in_form in ways:
            headers, data = {}, given | {"client_id": client.client_id}
            if secret and is_in_form:
                data["client_secret"] = secret
            elif secret:
                pair = f"{quote_plus(client.client_id)}:{quote_plus(secret)}"
                headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
                data = data if method else given  # some issuers refuse a client that is named twice
            status, _, body = await self._post(URL(address), headers, data=data)
            if status == 200 and not body.get("error"):
                self._sends_secret_in_form = is_in_form
                return body
            if not secret or not (status == 401 or body.get("error") in ("invalid_client", "invalid_request")):
                break
        hidden = [secret, *(given.get(name) for name in _SECRET_FIELDS)]
        cause = f"the authorization server answered HTTP {status}{_explanation(body, *hidden)}"
        if body.get("error") == "invalid_client" and not client.is_self_registered:
            cause += ". Check upstream.oauth.client_id and upstream.oauth.client_secret"
        elif "error" not in body:  # it may be no OAuth endpoint at all
            cause += f" at {URL(address).with_user(None).with_query(None)}"
        raise TokenUnavailable(cause, _lasting_error(status, body.get("error")))

    async def _post(self, url: URL, headers: Mapping[str, str], **content: Any) -> tuple[int, list[str], Json]:
        """Returns the status, the challenges and the JSON body."""
        try:
            response, body = await post(str(url), self._tls_for(url), self._upstream, headers, **content)
        except UnavailableError as error:
            raise TokenUnavailable(f"cannot reach {url.with_user(None).origin()}: {error}") from None
        return response.status, response.headers.getall("WWW-Authenticate", []), body


def _lasting_error(status: int, code: object) -> str | None:
    if status >= 500 or status == 429 or code in _PASSING_ERRORS:
        return None
    if isinstance(code, str):
        return code
    return "" if status in (400, 401) else None  # any other bare status may come from a proxy


def _explanation(body: Json, *secrets: str | None) -> str:
    text = ": ".join(part for name in ("error", "error_description") if isinstance(part := body.get(name), str))
    for secret in filter(None, secrets):  # some issuers quote what they were sent
        text = text.replace(secret, "…")
    return quoted(text)


def _seconds(value: Any) -> float | None:
    """Some issuers write the number as a string, and some write 0 for a token that does not expire."""
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return seconds if 0 < seconds < math.inf else None
