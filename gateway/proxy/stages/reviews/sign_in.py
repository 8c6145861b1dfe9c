"""OpenID Connect sign-in for the review page: the code flow with PKCE. Its cookies are sealed, and name no replica."""

import secrets
from collections.abc import Awaitable
from dataclasses import asdict, dataclass
from typing import TypeVar

from aiohttp import web
from authlib.oauth2.auth import ClientAuth
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri, prepare_token_request
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from authlib.oidc.core import CodeIDToken
from joserfc.errors import JoseError
from yarl import URL

from gateway.auth.documents import UnavailableError, discover_issuer, fetch_document, post
from gateway.auth.jwks import SignedToken, usable_keys
from gateway.auth.tls import client_context
from gateway.config.auth import ALGORITHMS
from gateway.config.review import ReviewSignInSettings
from gateway.config.settings import Settings
from gateway.config.upstream import UpstreamTlsSettings
from gateway.core.clock import Clock
from gateway.core.exchange.faults import Fault
from gateway.core.wire import codec
from gateway.core.wire.codec import Json
from gateway.core.wire.sealing import BrokenSealError, Sealer
from gateway.proxy.stages.reviews.checks import routes_whose_callers_answer
from gateway.proxy.stages.reviews.links import Links
from gateway.proxy.stages.reviews.status import CaseFacts

T = TypeVar("T")

_COOKIE_VERSION = 1
_ACCOUNT_COOKIE = "mcp-review-account"
_ATTEMPT_COOKIE = "mcp-review-attempt-"
_ATTEMPT_SECONDS = 600
_ACCOUNT_SECONDS = 3600
_METADATA_SECONDS = 300
_LEEWAY_SECONDS = 60
_ENDPOINTS = ("authorization_endpoint", "token_endpoint", "jwks_uri")


class SignInError(Fault):
    """The message is for the person and for the log, so it holds no token."""

    def __init__(self, cause: str) -> None:
        super().__init__("sign_in_failed", f"The sign-in failed. {cause} Open the review's link to try again.")


@dataclass(slots=True, frozen=True)
class Account:
    subject: str
    # Only if the provider says that it has verified the address.
    email: str | None

    @property
    def name(self) -> str:
        return self.email or self.subject


class SignIn:
    def __init__(self, own: ReviewSignInSettings, settings: Settings, sealer: Sealer, clock: Clock) -> None:
        self._own = own
        self._sealer = sealer
        self._clock = clock
        trust = UpstreamTlsSettings(ca_file=own.ca_file) if own.ca_file else None
        self._tls = client_context("review.sign_in", trust, clock)
        self._metadata: Json = {}
        self._fetched_at = 0.0
        self._emails = {approver.lower() for approver in own.approvers}
        self._settings = settings

    def may_answer(self, account: Account, facts: CaseFacts) -> bool:
        is_own_call = facts.caller_name == account.subject or (facts.caller_name or "").lower() == account.name.lower()
        if is_own_call and not self._own.allow_caller:
            return False
        is_listed = account.subject in self._own.approvers or (account.email or "").lower() in self._emails
        is_caller = facts.route in routes_whose_callers_answer(self._settings) and account.subject == facts.caller_name
        return is_listed or is_caller

    def account_of(self, request: web.BaseRequest, case_id: str) -> Account | None:
        cookie = self._open(request.cookies.get(_ACCOUNT_COOKIE), f"account.{case_id}")
        return None if cookie is None else Account(cookie["subject"], cookie["email"])

    async def start(self, case_id: str, links: Links, *, as_another: bool) -> web.Response:
        state, nonce, verifier = (secrets.token_urlsafe(size) for size in (16, 16, 48))
        address = prepare_grant_uri(
            (await self._provider())["authorization_endpoint"],
            self._own.client_id,
            "code",
            links.signed_in,
            "openid email",
            state,
            nonce=nonce,
            code_challenge=create_s256_code_challenge(verifier),
            code_challenge_method="S256",
            prompt="login" if as_another else None,
            max_age=None if self._own.max_age is None else str(int(self._own.max_age)),
        )
        response = web.Response(status=303, headers={"Location": address})
        # One cookie for each attempt, because a person may open several reviews at once.
        attempt = {"case_id": case_id, "nonce": nonce, "verifier": verifier}
        self._set(response, _ATTEMPT_COOKIE + state, f"attempt.{state}", attempt, links.signed_in, _ATTEMPT_SECONDS)
        return response

    async def finish(self, request: web.BaseRequest, links: Links) -> web.Response:
        state = request.query.get("state", "")
        if (attempt := self._open(request.cookies.get(_ATTEMPT_COOKIE + state), f"attempt.{state}")) is None:
            raise SignInError("This sign-in was not started in this browser, or it took too long.")
        if not (code := request.query.get("code")):
            raise SignInError(f"The provider refused it ({request.query.get('error', 'no code')[:100]}).")
        account = await self._verify(await self._redeem(code, attempt["verifier"], links), attempt["nonce"])
        page = links.page(attempt["case_id"])
        response = web.Response(status=303, headers={"Location": page})
        response.del_cookie(_ATTEMPT_COOKIE + state, path=URL(links.signed_in).raw_path)
        # A sign-in counts for one case, so the provider has its say about each.
        self._set(response, _ACCOUNT_COOKIE, f"account.{attempt['case_id']}", asdict(account), page, _ACCOUNT_SECONDS)
        return response

    async def _provider(self) -> Json:
        if not self._metadata or self._clock.now() - self._fetched_at > _METADATA_SECONDS:
            metadata = await _reach(discover_issuer(self._own.issuer, self._fetch, only_openid=True))
            schemes = ("https://", f"{URL(self._own.issuer).scheme}://")
            if lacking := [name for name in _ENDPOINTS if not str(metadata.get(name)).startswith(schemes)]:
                raise SignInError(f"The provider's metadata has no https:// address as {lacking[0]}.")
            self._metadata, self._fetched_at = metadata, self._clock.now()
        return self._metadata

    async def _fetch(self, address: str) -> Json:
        return await fetch_document(address, self._tls)

    async def _redeem(self, code: str, verifier: str, links: Links) -> Json:
        own, provider = self._own, await self._provider()
        offered = provider.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        with_secret = "client_secret_basic" if "client_secret_basic" in offered else "client_secret_post"
        client = ClientAuth(own.client_id, own.client_secret, with_secret if own.client_secret else "none")
        address, headers, body = client.prepare(
            "POST",
            provider["token_endpoint"],
            {"Content-Type": "application/x-www-form-urlencoded"},
            prepare_token_request("authorization_code", "", links.signed_in, code=code, code_verifier=verifier),
        )
        response, tokens = await _reach(post(address, self._tls, None, headers, data=body))
        if not isinstance(tokens.get("id_token"), str):
            error_name = str(tokens.get("error"))[:100]
            raise SignInError(f"The provider gave no ID token (HTTP {response.status}, {error_name}).")
        return tokens

    async def _verify(self, tokens: Json, nonce: str) -> Account:
        own, now = self._own, int(self._clock.wall())
        published = await _reach(self._fetch((await self._provider())["jwks_uri"]))
        try:
            token = SignedToken(tokens["id_token"])
            if not token.is_signed_by(usable_keys(published.get("keys", []), ALGORITHMS)):
                raise SignInError("The provider's ID token was refused (no key of the provider has signed it).")
            expected = {"nonce": nonce, "client_id": own.client_id, "access_token": tokens.get("access_token")}
            claims = CodeIDToken(token.claims, token.header, {"iss": {"values": [own.issuer]}}, expected)
            claims.validate(now, _LEEWAY_SECONDS)
        except (JoseError, KeyError, TypeError, ValueError) as error:
            cause = error.description or error.error if isinstance(error, JoseError) else type(error).__name__
            raise SignInError(f"The provider's ID token was refused ({cause}).") from None
        if own.max_age is not None and now - (claims.get("auth_time") or 0) > own.max_age + _LEEWAY_SECONDS:
            raise SignInError("The provider did not confirm a recent sign-in (review.sign_in.max_age).")
        email = claims.get("email") if claims.get("email_verified") in (True, "true") else None
        return Account(str(claims["sub"]), email if isinstance(email, str) else None)

    def _set(self, response: web.Response, name: str, purpose: str, value: Json, scope: str, seconds: int) -> None:
        contents = codec.dumps(value | {"v": _COOKIE_VERSION, "until": self._clock.wall() + seconds})
        sealed, url = self._sealer.seal(f"review.{purpose}", contents), URL(scope)
        is_secure = url.scheme == "https"
        response.set_cookie(
            name, sealed, max_age=seconds, path=url.raw_path, secure=is_secure, httponly=True, samesite="Lax"
        )

    def _open(self, sealed: str | None, purpose: str) -> Json | None:
        try:
            value: Json = codec.loads(self._sealer.open(f"review.{purpose}", sealed or ""))
        except (BrokenSealError, UnicodeEncodeError):
            return None
        return value if value["v"] == _COOKIE_VERSION and value["until"] > self._clock.wall() else None


async def _reach(request: Awaitable[T]) -> T:
    try:
        return await request
    except UnavailableError as error:
        raise SignInError(f"The provider cannot be reached as review.sign_in.issuer says: {error}.") from None
