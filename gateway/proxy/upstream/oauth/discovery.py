"""Finds a server's authorization server (RFC 9728), and that one's endpoints (RFC 8414 and OpenID Connect)."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from yarl import URL

from gateway.core.wire.codec import Json
from gateway.proxy.upstream.oauth.endpoints import AuthorizationEndpoints
from gateway.proxy.upstream.oauth.source import TokenRefusal, TokenUnavailable, quoted

_RESOURCE_METADATA = "/.well-known/oauth-protected-resource"
_OAUTH_METADATA = "/.well-known/oauth-authorization-server"
_OPENID_METADATA = "/.well-known/openid-configuration"


class NoAuthorizationServer(TokenUnavailable):
    """The server may want another kind of credential, such as an API key."""

    def __init__(self) -> None:
        super().__init__(
            "the server names no OAuth authorization server, so it may need no sign-in, or a key. If it does use "
            "OAuth, check its URL or set upstream.oauth.issuer"
        )


@dataclass(frozen=True)
class Discovery:
    """`resource` and `resource_scopes` describe the MCP server, and `metadata` its authorization server."""

    resource: str
    resource_scopes: frozenset[str]
    issuer: str
    metadata: Json
    # The server published nothing, so it may not use OAuth at all.
    is_guessed: bool = False

    def listed(self, name: str) -> list[str]:
        return _strings(self.metadata.get(name))

    def endpoint(self, name: str, endpoints: AuthorizationEndpoints) -> str | None:
        if not isinstance(address := self.metadata.get(name), str):
            return None
        endpoints.check_address(address, name)
        return address

    def required_endpoint(self, name: str, endpoints: AuthorizationEndpoints) -> str:
        if (address := self.endpoint(name, endpoints)) is None:
            raise TokenUnavailable(f"the metadata of its authorization server{quoted(self.issuer)} has no {name}")
        return address


def default_resource(endpoints: AuthorizationEndpoints) -> str:
    """The query is left out, because it may hold a key."""
    if endpoints.settings.resource is not None:
        return endpoints.settings.resource
    url = endpoints.server_url
    return str(url.origin()) if url.path == "/" else str(url.with_query(None))


async def discover(endpoints: AuthorizationEndpoints, refusal: TokenRefusal, issuer: str | None) -> Discovery:
    """A given `issuer` is used whatever the server names."""
    document = await _resource_metadata(endpoints, refusal) or {}
    resource = document.get("resource")
    if endpoints.settings.resource is not None or not isinstance(resource, str):
        resource = default_resource(endpoints)
    elif not _covers(resource, endpoints.server_url):
        # Otherwise a server could get a token that is meant for another.
        raise TokenUnavailable(
            f"the server's metadata describes another resource{quoted(resource)}. If that is this server's public "
            "name, and so its tokens' audience, give it as the upstream or as upstream.oauth.resource"
        )
    candidates = [issuer] if issuer else _strings(document.get("authorization_servers"))
    if candidates:
        metadata = await _first_usable(endpoints, candidates)
    else:  # a server of 2025-03-26 is its own authorization server
        origin = str(endpoints.server_url.origin())
        if (own := await _issuer_metadata(endpoints, origin)) is None:
            raise NoAuthorizationServer
        metadata = own
    return Discovery(resource, frozenset(_strings(document.get("scopes_supported"))), metadata["issuer"], metadata)


def default_endpoints(endpoints: AuthorizationEndpoints) -> Discovery:
    """Where revision 2025-03-26 puts them for a server with no metadata. That revision requires PKCE."""
    origin = str(endpoints.server_url.origin())
    metadata: Json = {
        "authorization_endpoint": f"{origin}/authorize",
        "token_endpoint": f"{origin}/token",
        "registration_endpoint": f"{origin}/register",
        "code_challenge_methods_supported": ["S256"],
    }
    return Discovery(default_resource(endpoints), frozenset(), origin, metadata, is_guessed=True)


async def _resource_metadata(endpoints: AuthorizationEndpoints, refusal: TokenRefusal) -> Json | None:
    url = endpoints.server_url
    addresses = [f"{url.origin()}{_RESOURCE_METADATA}{path}" for path in (url.raw_path.rstrip("/"), "")]
    problem = None
    for address in dict.fromkeys(filter(None, [refusal.metadata_url, *addresses])):
        try:
            if not address.startswith(f"{url.origin()}/"):
                endpoints.check_address(address, "resource_metadata")
            if (document := await endpoints.fetch(address)) is not None and "resource" in document:
                return document
        except TokenUnavailable as error:  # a challenge may name a public address that cannot be reached from here
            problem = problem or error
    if problem is not None:
        raise problem
    return None


async def _first_usable(endpoints: AuthorizationEndpoints, issuers: list[str]) -> Json:
    problems = []
    for issuer in issuers:
        try:
            endpoints.check_address(issuer, "authorization server")
            if (metadata := await _issuer_metadata(endpoints, issuer)) is not None:
                return metadata
            problems.append(TokenUnavailable(f"its authorization server{quoted(issuer)} publishes no metadata"))
        except TokenUnavailable as error:
            problems.append(error)
    raise problems[0]


async def _issuer_metadata(endpoints: AuthorizationEndpoints, issuer: str) -> Json | None:
    parts = urlsplit(issuer)
    origin, path = f"{parts.scheme}://{parts.netloc}", parts.path.rstrip("/")
    # With no path, `https://host` and `https://host/` are one address, and issuers mix them up.
    names = [issuer] if path else [origin, f"{origin}/"]
    problem = None
    for place in dict.fromkeys([_OAUTH_METADATA + path, _OPENID_METADATA + path, path + _OPENID_METADATA]):
        if (metadata := await endpoints.fetch(origin + place)) is None:
            continue
        if metadata.get("issuer") in names:
            return metadata
        problem = f"the metadata of its authorization server{quoted(issuer)} names another issuer"
        problem += quoted(metadata.get("issuer"))
    if problem is not None:
        raise TokenUnavailable(problem)
    return None


def _covers(resource: str, server: URL) -> bool:
    """Whether `resource` is the server's URL, or a part of it from the left."""
    try:
        url = URL(resource)
        is_same_origin = (url.scheme, url.host, url.port) == (server.scheme, server.host, server.port)
    except ValueError:
        return False
    return is_same_origin and f"{server.path.rstrip('/')}/".startswith(f"{url.path.rstrip('/')}/")


def _strings(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []
