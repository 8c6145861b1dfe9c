"""Tokens that need no person: the gateway's own (client credentials or a JWT), or one for each caller (RFC 8693)."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass

from gateway.auth.challenges import bearer_challenge
from gateway.auth.secret_sources import SeenSecrets
from gateway.config.settings import RouteSettings
from gateway.core.background import spawn
from gateway.core.clock import Clock
from gateway.core.exchange.call import Caller
from gateway.core.kept import drop_oldest
from gateway.core.log import log
from gateway.proxy.upstream.oauth.endpoints import ID_JAG, AuthorizationEndpoints, OAuthClient, TokenEndpoint, discover
from gateway.proxy.upstream.oauth.source import Attempt, TokenRefusal, TokenUnavailable
from gateway.proxy.upstream.transports.http_response import Response

_MAX_TOKENS = 10_000
# The first attempt, one with a renewed token, and one with more scopes.
_MAX_ATTEMPTS = 3
_JWT_BEARER = "urn:ietf:params:oauth:grant-type:jwt-bearer"
# RFC 8693 calls a bad subject token an invalid request, and Entra asks for interaction when a policy has changed.
_BAD_CALLERS_TOKEN = ("invalid_grant", "invalid_token", "invalid_request", "interaction_required")
_EXCHANGE = {
    "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
    "subject_token_type": "urn:ietf:params:oauth:token-type:access_token",
    "requested_token_type": "urn:ietf:params:oauth:token-type:access_token",
}


@dataclass(frozen=True)
class _Plan:
    """Where to ask for a token, and for what."""

    endpoint: TokenEndpoint
    resource: str
    scopes: frozenset[str]


@dataclass(frozen=True, repr=False)
class _HeldToken:
    value: str
    renew_at: float | None
    # Those that the server asked for with a 403.
    added_scopes: frozenset[str]


class UnattendedTokens:
    """Tokens are kept in memory only. An exchanged one serves only requests that bring the token it was made from."""

    def __init__(self, settings: RouteSettings, clock: Clock, seen: SeenSecrets) -> None:
        self._seen = seen
        self._endpoints = AuthorizationEndpoints(settings.upstream, clock, seen)
        self._settings = oauth = self._endpoints.settings
        self._clock = clock
        self._client = OAuthClient(client_id=oauth.client_id or "")
        self._is_exchange = oauth.grant == "token_exchange"
        # A caller's token goes back to its own issuer only, never to one that the server names.
        self._issuer = oauth.issuer or (settings.auth.jwt.issuer if self._is_exchange and settings.auth.jwt else None)
        self._plan: _Plan | None = None
        if oauth.token_url is not None:
            endpoint = TokenEndpoint(oauth.token_url, oauth.issuer)
            self._plan = _Plan(endpoint, self._endpoints.default_resource, frozenset(oauth.scopes))
        self._provider: AuthorizationEndpoints | None = None
        if oauth.identity_provider is not None:
            at_provider = oauth.model_copy(update={**dict(oauth.identity_provider), "private_key": None})
            self._provider = AuthorizationEndpoints(
                settings.upstream.model_copy(update={"oauth": at_provider}), clock, seen
            )
        # Both are keyed by the caller's token, or by None for the gateway's own.
        self._held: OrderedDict[str | None, _HeldToken] = OrderedDict()
        self._requests: dict[str | None, asyncio.Task[_HeldToken]] = {}

    async def send(self, attempt: Attempt, caller: Caller, *, is_background: bool) -> Response:
        subject = caller.subject_token if self._is_exchange else None
        if self._is_exchange and subject is None:
            raise TokenUnavailable("the grant token_exchange needs a client's token, and this request has none")
        held = self._held.get(subject)
        token = (
            await self._renewed_if_due(held, subject, caller) if held else await self._replace(None, subject, caller)
        )
        is_new = token is not held
        for attempts_left in reversed(range(_MAX_ATTEMPTS)):
            response = await attempt(token.value)
            if (refusal := TokenRefusal.of(response)) is None:
                return response
            response.release()
            assert self._plan is not None
            # An operator who lists the scopes has set a limit.
            wanted = refusal.scopes if refusal.status == 403 and not self._settings.scopes else frozenset()
            may_help = bool(wanted - token.added_scopes) if refusal.status == 403 else not is_new
            if not may_help or not attempts_left:
                raise refusal.as_final_fault(token.value, self._plan.resource)
            token, is_new = await self._replace(token, subject, caller, wanted), True
        raise AssertionError("the last attempt returns or raises")

    async def _renewed_if_due(self, token: _HeldToken, subject: str | None, caller: Caller) -> _HeldToken:
        """While the issuer fails, the old token serves for as long as the server takes it."""
        if token.renew_at is None or self._clock.wall() < token.renew_at or self._endpoints.is_troubled:
            return token
        try:
            return await self._replace(token, subject, caller)
        except TokenUnavailable as fault:
            if fault.error is not None:
                raise
            log.warning("token_not_renewed", error=fault.message)
            return token

    async def _replace(
        self, old: _HeldToken | None, subject: str | None, caller: Caller, scopes: frozenset[str] = frozenset()
    ) -> _HeldToken:
        """Requests that need a token at the same time share one request for it."""
        while (running := self._requests.get(subject)) is not None:
            await asyncio.shield(running)
        held = self._held.get(subject)
        if held is not None and held is not old and scopes <= held.added_scopes:
            return held
        scopes |= held.added_scopes if held else frozenset()
        request = self._requests[subject] = spawn(self._request(subject, caller, scopes))
        return await asyncio.shield(request)

    async def _request(self, subject: str | None, caller: Caller, added_scopes: frozenset[str]) -> _HeldToken:
        try:
            plan = self._plan = self._plan or await self._discover()
            form = await self._form(plan, subject, " ".join(sorted(plan.scopes | added_scopes)))
            issued = await self._endpoints.request_token(plan.endpoint, self._client, form)
        except TokenUnavailable as fault:
            if self._is_exchange and fault.error in _BAD_CALLERS_TOKEN:
                raise bearer_challenge(401, f"{fault.message} Sign in again.", error="invalid_token") from None
            raise
        finally:
            del self._requests[subject]
        if issued.access_token == subject:
            raise TokenUnavailable("the authorization server gave back the client's own token")
        if self._is_exchange:
            self._seen.note_callers_token(caller, issued.access_token)
        else:
            self._endpoints.note_secret(issued.access_token)
        log.debug("token_obtained", grant=self._settings.grant, resource=plan.resource)
        token = self._held[subject] = _HeldToken(issued.access_token, issued.renew_at, added_scopes)
        self._held.move_to_end(subject)
        drop_oldest(self._held, keep=_MAX_TOKENS)
        return token

    async def _form(self, plan: _Plan, subject: str | None, scope: str) -> dict[str, str | None]:
        wanted = {"resource": plan.resource, "audience": self._settings.audience, "scope": scope}
        if self._settings.on_behalf_of:  # Entra names the server by its scopes alone
            grant = {"grant_type": _JWT_BEARER, "requested_token_use": "on_behalf_of"}
            return {**grant, "assertion": subject, "scope": scope}
        if self._is_exchange:
            return {**_EXCHANGE, "subject_token": subject, **wanted}
        if (assertion := self._endpoints.assertion()) is None:
            return {"grant_type": "client_credentials", **wanted}
        if self._provider is not None:
            provider = self._provider.settings
            form = {
                **_EXCHANGE,
                **wanted,
                "requested_token_type": ID_JAG,
                "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
                "subject_token": assertion,
                "audience": self._settings.audience or plan.endpoint.issuer,
            }
            endpoint, client = TokenEndpoint(provider.token_url or ""), OAuthClient(client_id=provider.client_id or "")
            assertion = (await self._provider.request_token(endpoint, client, form)).access_token
        return {"grant_type": _JWT_BEARER, "assertion": assertion, **wanted}

    async def _discover(self) -> _Plan:
        """It succeeds once, so that a server cannot later steer the client's secret to another issuer."""
        challenge = await self._endpoints.ask_server_for_challenge()
        found = await discover(self._endpoints, challenge, self._issuer)
        scopes = frozenset(self._settings.scopes) or challenge.scopes or found.resource_scopes
        return _Plan(found.token_endpoint(), found.resource, scopes)

    async def close(self) -> None:
        for request in list(self._requests.values()):
            request.cancel()
