"""`issuing_server.py PORT PUBLIC_URL`: an official SDK's server that signs people in itself, at another address."""

import secrets
import sys
import time

from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken, AuthorizationCode, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken
from starlette.responses import HTMLResponse, RedirectResponse

PORT, PUBLIC = int(sys.argv[1]), sys.argv[2]
clients, attempts, codes, tokens = {}, {}, {}, {}


class Provider:
    async def get_client(self, client_id):
        return clients.get(client_id)

    async def register_client(self, client_info):
        clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        attempts[attempt := secrets.token_hex(8)] = client, params
        return f"http://127.0.0.1:{PORT}/login/{attempt}"

    async def load_authorization_code(self, client, authorization_code):
        return codes.pop(authorization_code, None)

    async def exchange_authorization_code(self, client, code):
        token = secrets.token_hex(16)
        tokens[token] = AccessToken(token=token, client_id=client.client_id, scopes=[], resource=code.resource)
        return OAuthToken(access_token=token)

    async def load_access_token(self, token):
        return tokens.get(token)


auth = AuthSettings(
    issuer_url=PUBLIC,
    resource_server_url=f"{PUBLIC}/mcp",
    validate_token_resource=True,
    client_registration_options=ClientRegistrationOptions(enabled=True),
)
server = MCPServer("issuing", auth_server_provider=Provider(), auth=auth)


@server.tool()
def audience() -> str:
    return get_access_token().resource


@server.custom_route("/login/{attempt}", ["GET", "POST"])
async def login(request):
    attempt = request.path_params["attempt"]
    if request.method == "GET":
        page = HTMLResponse("<form method=post><input name=password></form>")
        page.set_cookie("attempt", attempt)
        return page
    if request.cookies.get("attempt") != attempt or (await request.form()).get("password") != "open sesame":
        return HTMLResponse("No.", 403)
    (client, params), code = attempts.pop(attempt), secrets.token_hex(16)
    asked = params.model_dump(exclude={"state"}) | {"scopes": []}
    codes[code] = AuthorizationCode(code=code, client_id=client.client_id, expires_at=time.time() + 60, **asked)
    return RedirectResponse(construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state), 303)


server.run("streamable-http", host="127.0.0.1", port=PORT)
