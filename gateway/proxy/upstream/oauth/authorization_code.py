"""One sign-in in a browser: the client's registration, the authorization request with PKCE, and the token request."""

import asyncio
import contextlib
import hmac
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from aiohttp import web
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from yarl import URL

from gateway import __version__
from gateway.core.clock import Clock
from gateway.proxy.upstream.oauth.discovery import Discovery, NoAuthorizationServer
from gateway.proxy.upstream.oauth.endpoints import AuthorizationEndpoints, OAuthClient
from gateway.proxy.upstream.oauth.source import TokenUnavailable, quoted
from gateway.proxy.upstream.oauth.token_file import StoredSignIn

# Gets the sign-in page's URL in front of a person. Its second argument takes the query of an address that the
# browser was sent back to, and returns whether that belongs to this sign-in. It is cancelled when the sign-in ends.
ShowPage = Callable[[str, Callable[[Mapping[str, str]], bool]], Awaitable[None]]

_PAGE_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class AuthorizationCodeFlow:
    """One attempt. It listens on loopback until the browser comes back, or the time is up."""

    def __init__(self, endpoints: AuthorizationEndpoints, found: Discovery, clock: Clock) -> None:
        self._endpoints = endpoints
        self._settings = endpoints.settings
        self._found = found
        self._clock = clock
        self._state = secrets.token_urlsafe(24)
        self._response: asyncio.Future[Mapping[str, str]] = asyncio.get_running_loop().create_future()

    async def run(self, scopes: frozenset[str], earlier: OAuthClient | None, show: ShowPage) -> StoredSignIn:
        """`earlier` is the client of the last sign-in at this issuer. Keeping it keeps the server's sessions."""
        found, endpoints = self._found, self._endpoints
        page_url = found.required_endpoint("authorization_endpoint", endpoints)
        token_url = found.required_endpoint("token_endpoint", endpoints)
        revocation_url = found.endpoint("revocation_endpoint", endpoints)
        methods = found.listed("code_challenge_methods_supported")
        if "S256" not in methods and (methods or not self._settings.assume_pkce):
            cause = f"its authorization server{quoted(found.issuer)} does not declare PKCE with S256"
            advice = ". If it enforces PKCE all the same, set upstream.oauth.assume_pkce"
            raise TokenUnavailable(cause if methods else cause + advice)
        if scopes and "offline_access" in found.listed("scopes_supported"):  # some give no refresh token without it
            scopes |= {"offline_access"}
        verifier, audience = secrets.token_urlsafe(64), self._settings.audience
        async with self._listening(earlier) as redirect_uri:
            client = await self._choose_client(earlier, redirect_uri, scopes)
            address = prepare_grant_uri(
                page_url,
                client.client_id,
                "code",
                redirect_uri,
                sorted(scopes) or None,
                self._state,
                code_challenge=create_s256_code_challenge(verifier),
                code_challenge_method="S256",
                resource=found.resource or None,
                audience=audience,
            )
            code = self._code_in(await self._wait_for_person(address, show))
        form = {"grant_type": "authorization_code", "code": code, "code_verifier": verifier}
        issued = await endpoints.request_token(
            token_url, client, form | {"redirect_uri": redirect_uri, "resource": found.resource}
        )
        return StoredSignIn(
            issuer=found.issuer,
            resource=found.resource,
            token_endpoint=token_url,
            revocation_endpoint=revocation_url,
            client=client,
            scopes=sorted(scopes),
            access_token=issued.access_token,
            refresh_token=issued.refresh_token,
            renew_at=issued.renew_at,
        )

    async def _choose_client(
        self, earlier: OAuthClient | None, redirect_uri: str, scopes: frozenset[str]
    ) -> OAuthClient:
        """In the specification's order: a given client, a metadata document, then registration."""
        settings, found = self._settings, self._found
        if settings.client_id is not None:
            return OAuthClient(client_id=settings.client_id, redirect_uri=redirect_uri)
        if settings.client_metadata_url and found.metadata.get("client_id_metadata_document_supported") is True:
            return OAuthClient(client_id=settings.client_metadata_url, redirect_uri=redirect_uri)
        is_same_address = earlier is not None and earlier.redirect_uri == redirect_uri
        if earlier is not None and is_same_address and (earlier.scope is None or scopes <= set(earlier.scope.split())):
            return earlier
        if (address := found.endpoint("registration_endpoint", self._endpoints)) is None:
            raise TokenUnavailable(
                f"its authorization server{quoted(found.issuer)} does not register clients by itself. Register one "
                "there, and give it as upstream.oauth.client_id and upstream.oauth.redirect_url"
            )
        try:
            return await self._register(address, redirect_uri, scopes | found.resource_scopes)
        except TokenUnavailable:
            if found.is_guessed:
                raise NoAuthorizationServer from None
            raise

    async def _register(self, address: str, redirect_uri: str, scopes: frozenset[str]) -> OAuthClient:
        supported = self._found.listed("token_endpoint_auth_methods_supported")
        methods = ("none", "client_secret_post", "client_secret_basic")
        method = next((method for method in methods if method in supported), "none")
        metadata = {
            "client_name": "mcp-era-gateway",
            "software_version": __version__,
            "application_type": "native",
            "redirect_uris": [redirect_uri],
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": method,
        }
        answer = await self._endpoints.register(
            address, metadata | ({"scope": " ".join(sorted(scopes))} if scopes else {})
        )
        texts = {name: value for name, value in answer.items() if isinstance(value, str) and value}
        return OAuthClient(
            client_id=answer["client_id"],
            client_secret=texts.get("client_secret"),
            token_endpoint_auth_method=texts.get("token_endpoint_auth_method", method),
            redirect_uri=redirect_uri,
            scope=texts.get("scope"),
        )

    @contextlib.asynccontextmanager
    async def _listening(self, earlier: OAuthClient | None) -> AsyncIterator[str]:
        """Serves the address that the browser returns to, and yields it."""
        redirect_uri = self._settings.redirect_url or (earlier.redirect_uri if earlier else None)
        listener = None
        if redirect_uri is not None:
            url = URL(redirect_uri)
            host = "127.0.0.1" if url.host == "localhost" else url.host or ""
            try:
                listener = socket.create_server(
                    (host, url.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
                )
            except OSError as error:
                if self._settings.redirect_url:
                    raise TokenUnavailable(f"cannot listen at upstream.oauth.redirect_url: {error.strerror}") from None
        if listener is None or redirect_uri is None:
            listener = socket.create_server(("127.0.0.1", 0))
            redirect_uri = f"http://127.0.0.1:{listener.getsockname()[1]}/callback"
        runner = web.ServerRunner(web.Server(self._serve, access_log=None), shutdown_timeout=1)
        with listener:
            await runner.setup()
            try:
                await web.SockSite(runner, listener).start()
                yield redirect_uri
            finally:
                await runner.cleanup()

    async def _serve(self, request: web.BaseRequest) -> web.Response:
        if request.method != "GET" or not self._take_response(request.query):
            status, text = 400, "This is not the sign-in that mcp-era-gateway is waiting for."
        else:
            try:
                self._code_in(self._response.result())
                status, text = 200, "mcp-era-gateway has received your sign-in. You can close this tab."
            except TokenUnavailable as fault:
                status, text = 400, fault.message
        return web.Response(status=status, text=text, headers=_PAGE_HEADERS)

    def _take_response(self, query: Mapping[str, str]) -> bool:
        """Any page or program on this machine can call the address, so a wrong `state` ends nothing."""
        if not hmac.compare_digest(query.get("state", "").encode(errors="replace"), self._state.encode()):
            return False
        if not self._response.done():
            self._response.set_result(dict(query))
        return True

    async def _wait_for_person(self, address: str, show: ShowPage) -> Mapping[str, str]:
        async def show_and_wait() -> None:
            await show(address, self._take_response)
            await asyncio.shield(self._response)

        showing, seconds = asyncio.ensure_future(show_and_wait()), self._settings.sign_in_timeout
        try:
            await self._clock.wait(seconds, self._response, showing)
            if self._response.done():
                return self._response.result()
            if showing.done():
                showing.result()  # raises the reason why the page could not be shown
            cause = f"nobody signed in within {seconds:g} s (upstream.oauth.sign_in_timeout)"
            if self._settings.client_id is not None:  # an issuer reports these two only on its own page
                cause += ". If the page showed an error, check the client's id and its redirect URL"
            raise TokenUnavailable(cause)
        finally:
            showing.cancel()

    def _code_in(self, response: Mapping[str, str]) -> str:
        # RFC 9207. It comes first, because even the error of a response from another issuer must not be shown.
        must_name_issuer = self._found.metadata.get("authorization_response_iss_parameter_supported") is True
        if ("iss" in response or must_name_issuer) and response.get("iss") != self._found.issuer:
            raise TokenUnavailable(f"the sign-in's response does not name the issuer{quoted(self._found.issuer)}")
        if "error" in response or not response.get("code"):
            explanation = ": ".join(filter(None, (response.get("error"), response.get("error_description"))))
            raise TokenUnavailable(f"the sign-in was refused{quoted(explanation)}")
        return response["code"]
