"""An OAuth authorization server on loopback. Whoever opens its sign-in page is alice, and agrees."""

import base64
import functools
import hashlib
import secrets

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from yarl import URL

AUDIENCE = "https://mcp.example.com/mcp"


@functools.cache
def private_key(algorithm, name):
    if algorithm == "EdDSA":
        return ed25519.Ed25519PrivateKey.generate()
    return ec.generate_private_key(ec.SECP256R1()) if algorithm == "ES256" else rsa.generate_private_key(65537, 2048)


def public_jwk(algorithm, name):
    key = private_key(algorithm, name).public_key()
    return jwt.get_algorithm_by_name(algorithm).to_jwk(key, as_dict=True) | {"kid": name}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


class Issuer:
    def __init__(self, clock):
        self.clock = clock
        self.published = [public_jwk("ES256", "one")]
        self.is_down = False
        self.fetches = 0
        self.authorizations = []
        self._codes = {}

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._serve, access_log=None), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *error):
        await self._runner.cleanup()

    def settings(self, mode="jwt"):
        return {"auth.mode": mode, "auth.jwt.issuer": self.url, "public_url": AUDIENCE}

    def token(self, sub="alice", *, key="one", algorithm="ES256", header=None, life=3600, **claims):
        """A claim whose value is None is left out."""
        usual = {"iss": self.url, "aud": AUDIENCE, "exp": self.clock.wall() + life, "jti": secrets.token_hex(8)}
        payload = {name: value for name, value in (usual | {"sub": sub} | claims).items() if value is not None}
        return jwt.encode(payload, private_key(algorithm, key), algorithm, {"kid": key} if header is None else header)

    def headers(self, *arguments, **options):
        return bearer(self.token(*arguments, **options))

    async def _serve(self, request):
        self.fetches += request.path == "/jwks"
        if self.is_down:
            return web.Response(status=503)
        match request.path:
            case "/.well-known/oauth-authorization-server":
                return web.json_response(self._metadata())
            case "/jwks":
                return web.json_response({"keys": self.published})
            case "/register":
                return web.json_response(await request.json() | {"client_id": secrets.token_hex(8)}, status=201)
            case "/authorize":
                self.authorizations.append(asked := dict(request.query))
                self._codes[code := secrets.token_hex(8)] = asked
                back = URL(asked["redirect_uri"]).update_query(code=code, state=asked["state"], iss=self.url)
                return web.Response(status=302, headers={"Location": str(back)})
            case "/token":
                return self._exchange(await request.post())
        return web.Response(status=404)

    def _metadata(self):
        return {
            "issuer": self.url,
            "jwks_uri": f"{self.url}/jwks",
            "authorization_endpoint": f"{self.url}/authorize",
            "token_endpoint": f"{self.url}/token",
            "registration_endpoint": f"{self.url}/register",
            "response_types_supported": ["code"],
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": ["none"],
        }

    def _exchange(self, form):
        asked = self._codes.pop(form.get("code"), {})
        proof = base64.urlsafe_b64encode(hashlib.sha256(form.get("code_verifier", "").encode()).digest())
        if asked.get("code_challenge") != proof.decode().rstrip("=") or asked["resource"] != form["resource"]:
            return web.json_response({"error": "invalid_grant"}, status=400)
        token = self.token(aud=asked["resource"], scope=asked.get("scope"))
        return web.json_response({"access_token": token, "token_type": "Bearer", "expires_in": 3600})
