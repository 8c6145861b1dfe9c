"""A server on the official Python SDK that is its own authorization server, and checks each token's audience.

Its sign-in page has one button. A refresh token works once. `/test/...` lets a test see and end what was issued.
"""

import secrets
import sys
import time
from collections import Counter

from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse

PORT = int(sys.argv[1])
ORIGIN = f"http://127.0.0.1:{PORT}"


class Provider:
    def __init__(self):
        self.clients, self.asked, self.codes, self.access, self.refresh = {}, {}, {}, {}, {}
        self.counts = Counter()

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.counts["registrations"] += 1
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        self.asked[key := secrets.token_hex(8)] = client, params
        return f"{ORIGIN}/consent?key={key}"

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.pop(authorization_code, None)

    async def exchange_authorization_code(self, client, authorization_code):
        self.counts["sign_ins"] += 1
        return self._issue(client, authorization_code.scopes, authorization_code.resource)

    async def load_refresh_token(self, client, refresh_token):
        return self.refresh.get(refresh_token)

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        self.counts["refreshes"] += 1
        del self.refresh[refresh_token.token]
        return self._issue(client, scopes, refresh_token.resource)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def revoke_token(self, token):
        self.access.pop(token.token, None)
        self.refresh.pop(token.token, None)

    def _issue(self, client, scopes, resource):
        access, refresh = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        facts = {"client_id": client.client_id, "scopes": scopes, "resource": resource, "subject": "alice"}
        self.access[access] = AccessToken(token=access, **facts)
        self.refresh[refresh] = RefreshToken(token=refresh, **facts)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600, scope=" ".join(scopes))


provider = Provider()
server = MCPServer(
    "signs-in",
    auth_server_provider=provider,
    auth=AuthSettings(
        issuer_url=ORIGIN,
        resource_server_url=f"{ORIGIN}/mcp",
        validate_token_resource=True,
        required_scopes=["notes"],
        client_registration_options=ClientRegistrationOptions(enabled=True, valid_scopes=["notes"]),
        revocation_options=RevocationOptions(enabled=True),
    ),
)


@server.tool()
def whoami() -> str:
    token = get_access_token()
    return f"{token.subject} at {token.resource}"


@server.tool()
def echo_token() -> str:
    return f"Your token is {get_access_token().token}."


@server.custom_route("/consent", ["GET", "POST"])
async def consent(request):
    if request.method == "GET":
        return HTMLResponse("<form method=post><button>Allow</button></form>")
    client, params = provider.asked.pop(request.query_params["key"])
    code = secrets.token_urlsafe(24)
    facts = params.model_dump(exclude={"state"})
    provider.codes[code] = AuthorizationCode(
        code=code, client_id=client.client_id, expires_at=time.time() + 60, **facts
    )
    return RedirectResponse(construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state), 303)


@server.custom_route("/test/state", ["GET"])
async def state(request):
    return JSONResponse({**provider.counts, "live_tokens": len(provider.access) + len(provider.refresh)})


@server.custom_route("/test/expire", ["POST"])
async def expire(request):
    provider.access.clear()
    return JSONResponse({})


server.run("streamable-http", host="127.0.0.1", port=PORT)
