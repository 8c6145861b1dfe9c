"""Finds a server's authorization server (RFC 9728), and that one's endpoints (RFC 8414 and OpenID Connect)."""

from dataclasses import dataclass

from yarl import URL

from gateway.auth.documents import NoDocumentError, OtherIssuerError, UnavailableError, discover_issuer
from gateway.core.wire.codec import Json
from gateway.proxy.upstream.oauth.endpoints import AuthorizationEndpoints, TokenEndpoint, with_cure
from gateway.proxy.upstream.oauth.source import TokenRefusal, TokenUnavailable, quoted
from gateway.telemetry.redaction.scrubber import shown_url

_RESOURCE_METADATA = "/.well-known/oauth-protected-resource"
_NAME_ISSUER = "Give the right one as upstream.oauth.issuer"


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
            raise TokenUnavailable(
                f"the metadata of its authorization server{quoted(self.issuer)} has no {name}. {_NAME_ISSUER}"
            )
        return address

    def token_endpoint(self, endpoints: AuthorizationEndpoints) -> TokenEndpoint:
        methods = tuple(self.listed("token_endpoint_auth_methods_supported"))
        return TokenEndpoint(self.required_endpoint("token_endpoint", endpoints), self.issuer, methods)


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
    metadata = await _first_usable(endpoints, [issuer] if issuer else _strings(document.get("authorization_servers")))
    # An alias such as Entra's `{tenantid}` is shared by many issuers, so the sign-in is kept under the address.
    name = issuer if issuer and endpoints.settings.issuer_alias else metadata["issuer"]
    return Discovery(resource, frozenset(_strings(document.get("scopes_supported"))), name, metadata)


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
            if "resource" in (document := await endpoints.fetch(address)):
                return document
        except NoDocumentError:
            continue
        except UnavailableError as error:  # a challenge may name a public address that cannot be reached from here
            problem = problem or TokenUnavailable(f"cannot fetch {shown_url(address)}: {with_cure(error)}")
        except TokenUnavailable as error:
            problem = problem or error
    if problem is not None:
        raise problem
    return None


async def _first_usable(endpoints: AuthorizationEndpoints, issuers: list[str]) -> Json:
    """A server that names no issuer may be of 2025-03-26, and so its own."""
    problems = []
    for issuer in issuers or [str(endpoints.server_url.origin())]:
        try:
            if issuers:
                endpoints.check_address(issuer, "authorization server")
            return await discover_issuer(issuer, endpoints.fetch, alias=endpoints.settings.issuer_alias)
        except NoDocumentError:
            absent = TokenUnavailable(f"its authorization server{quoted(issuer)} publishes no metadata. {_NAME_ISSUER}")
            problems.append(absent if issuers else NoAuthorizationServer())
        except OtherIssuerError as error:
            problems.append(
                TokenUnavailable(
                    f"the metadata of its authorization server{quoted(issuer)} names another issuer"
                    f"{quoted(error.name)}. If you trust that they are the same, give the first as "
                    "upstream.oauth.issuer and the second as upstream.oauth.issuer_alias"
                )
            )
        except UnavailableError as error:
            problems.append(
                TokenUnavailable(f"cannot use the metadata of its issuer{quoted(issuer)}: {with_cure(error)}")
            )
        except TokenUnavailable as error:
            problems.append(error)
    raise problems[0]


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
