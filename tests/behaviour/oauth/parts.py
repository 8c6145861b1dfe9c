"""A scripted authorization server that guards a scripted MCP server, and a browser that a test plays."""

import asyncio
import base64
import hashlib
import secrets
from urllib.parse import unquote_plus

import jwt
from aiohttp import web
from yarl import URL

from gateway.config.upstream import UpstreamSettings
from gateway.proxy.upstream.oauth.account import TokenFile
from tests.behaviour.auth.issuer import Issuer
from tests.behaviour.auth.parts import LEGACY, tool_server
from tests.support.scripted_clients import until

EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
CLIENT_ID, CLIENT_SECRET = "the gateway", "s3cret:+%/&"
CONFIDENTIAL = {"client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}


class GuardingIssuer(Issuer):
    """Its tokens are opaque. A refresh token works once, and a second use is counted in `reuses`."""

    def __init__(self, clock):
        super().__init__(clock)
        self.metadata, self.resource_metadata = {}, {}
        self.registrations, self.forms, self.revoked = [], [], []
        self.access, self.refresh, self.reuses = {}, {}, 0
        self.secret_place = "header"
        self.token_answer = None
        self.success_status, self.registered = 200, {}
        # It sees each request with its form or JSON first, and may return a response of its own.
        self.fuss = lambda request, form: None
        # For each token request, the ways in which it showed a secret.
        self.methods_used = []
        # The scope that a tool needs, and the facts of the token with which each tool was called.
        self.needs, self.callers = {}, []

    def guard(self, server):
        self.resource = server.url
        metadata_url = str(URL(server.url).with_path("/about"))

        async def intercept(request, message):
            if request.path == "/about":
                document = {"resource": server.url, "authorization_servers": [self.url], "scopes_supported": ["all"]}
                return web.json_response(document | self.resource_metadata)
            if request.path.startswith("/.well-known/"):
                return web.Response(status=404)
            facts = self.access.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
            if facts is None or facts["resource"] != self.resource or facts["expires"] <= self.clock.wall():
                challenge = f'Bearer scope="read", resource_metadata="{metadata_url}"'
                return web.Response(status=401, headers={"WWW-Authenticate": challenge})
            if message.get("method") == "tools/call":
                if (scope := self.needs.get(message["params"]["name"])) and scope not in facts["scope"].split():
                    challenge = (
                        f'Bearer error="insufficient_scope", scope="{scope}", resource_metadata="{metadata_url}"'
                    )
                    return web.Response(status=403, headers={"WWW-Authenticate": challenge})
                self.callers.append(facts)
            return None

        server.intercept = intercept
        return server

    def grants(self):
        return [form["grant_type"] for form in self.forms]

    def _metadata(self):
        members = super()._metadata() | {"revocation_endpoint": f"{self.url}/revoke"} | self.metadata
        return {name: value for name, value in members.items() if value is not None}

    async def _serve(self, request):
        form = await request.json() if request.path == "/register" else dict(await request.post())
        if request.path == "/token":
            shown = {
                "client_secret_basic": "Authorization" in request.headers,
                "client_secret_post": "client_secret" in form,
            }
            self.methods_used.append({method for method, is_used in shown.items() if is_used})
        if isinstance(response := self.fuss(request, form), web.Response):
            return response
        if self.is_down or request.path not in ("/register", "/token", "/revoke"):
            return await super()._serve(request)
        if request.path == "/register":
            self.registrations.append(form)
            return web.json_response(form | {"client_id": secrets.token_hex(8)} | self.registered, status=201)
        if request.path == "/revoke":
            self.revoked.append(form["token"])
            return web.Response()
        if form["grant_type"] in ("client_credentials", EXCHANGE) and not self.is_the_client(request, form):
            description = f"Bad secret {form.get('client_secret')}"
            return web.json_response({"error": "invalid_client", "error_description": description}, status=401)
        self.forms.append(form)
        await asyncio.sleep(0.01)  # so that requests which race do meet
        if self.token_answer is not None:
            return self.token_answer(form)
        if (facts := self._facts_for(form)) is None:
            return web.json_response({"error": "invalid_grant"}, status=400)
        answer = {"access_token": secrets.token_hex(16), "token_type": "bearer", "expires_in": "3600"}
        self.access[answer["access_token"]] = facts | {"expires": self.clock.wall() + 3600}
        if form["grant_type"] in ("authorization_code", "refresh_token"):
            answer["refresh_token"] = secrets.token_hex(16)
            self.refresh[answer["refresh_token"]] = facts
        return web.json_response(answer, status=self.success_status)

    def is_the_client(self, request, form):
        if self.secret_place == "form":
            return (form.get("client_id"), form.get("client_secret")) == (CLIENT_ID, CLIENT_SECRET)
        pair = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        return [*map(unquote_plus, pair.split(":"))] == [CLIENT_ID, CLIENT_SECRET]

    def _facts_for(self, form):
        facts = {"subject": CLIENT_ID, "resource": form.get("resource"), "scope": form.get("scope", "")}
        if form["grant_type"] == "refresh_token":
            self.reuses += form["refresh_token"] not in self.refresh
            return self.refresh.pop(form["refresh_token"], None)
        if form["grant_type"] == EXCHANGE:
            return facts | {"subject": jwt.decode(form["subject_token"], options={"verify_signature": False})["sub"]}
        if form["grant_type"] == "authorization_code":
            asked = self._codes.pop(form["code"], {})
            proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).rstrip(b"=")
            is_same = all(asked.get(name) == form.get(name) for name in ("resource", "redirect_uri", "client_id"))
            if asked.get("code_challenge") != proof.decode() or not is_same:
                return None
            return facts | {"subject": "alice", "scope": asked.get("scope", "")}
        return facts


class Desktop:
    """`command` is for the variable BROWSER. It only notes the pages that it is asked to open."""

    def __init__(self, folder):
        self._file, self._taken = folder / "pages", 0
        self._file.touch()
        self.command = folder / "browser"
        self.command.write_text(f'#!/bin/sh\nprintf "%s\\n" "$1" >> "{self._file}"\n')
        self.command.chmod(0o700)

    @property
    def pages(self):
        return self._file.read_text().split("\n")[:-1]

    async def next_page(self):
        await until(lambda: len(self.pages) > self._taken)
        self._taken += 1
        return self.pages[self._taken - 1]

    async def way_back(self, http):
        """The address to which the issuer sends the browser from the next page."""
        async with http.get(URL(await self.next_page(), encoded=True), allow_redirects=False) as response:
            return URL(response.headers["Location"])

    async def agree(self, http, request):
        """Returns the result of `request`, which must open a page."""
        task = asyncio.ensure_future(request)
        assert (await http.get(await self.way_back(http))).status == 200
        return await task


def person(**members):
    return {"upstream.oauth": {"open_browser": True, **members}}


async def serve(rig, issuer, revision=LEGACY, **members):
    await rig.serve(server := issuer.guard(await tool_server(rig, revision)), person(**members))
    return server


def hello(rig, gateway=None):
    return rig.modern(url=gateway and gateway.url_of("default")).call("hello")


def file_of(url):
    return TokenFile(UpstreamSettings(url=url, oauth={}))
