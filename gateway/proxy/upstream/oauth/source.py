"""What the HTTP client needs of a source of tokens, and how a server refuses a token."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

import aiohttp

from gateway.auth.challenges import bearer_parameters
from gateway.core.exchange.call import Caller
from gateway.core.exchange.faults import NotDelivered
from gateway.proxy.upstream.transports.http_response import Response
from gateway.telemetry.redaction.scrubber import REDACTED, Scrubber

# Sends the request with this bearer token, or with none.
Attempt = Callable[[str | None], Awaitable[Response]]

_MAX_QUOTED_TEXT = 300
_CURES = {
    "invalid_scope": "Set upstream.oauth.scopes to scopes that this client may have",
    "invalid_target": 'Set upstream.oauth.resource to a name that the issuer knows, or to "" to leave it out',
    "unauthorized_client": "Allow this client the grant at the issuer, or change upstream.oauth.grant",
    "unsupported_grant_type": "Change upstream.oauth.grant. Entra's exchange needs upstream.oauth.on_behalf_of",
}


class TokenSource(Protocol):
    async def send(self, attempt: Attempt, caller: Caller, *, is_background: bool) -> Response:
        """Makes another attempt only after a `TokenRefusal`, which proves that the server did not act.

        Nobody waits for a request that `is_background`, so it may not open a browser.
        """

    async def close(self) -> None: ...


class TokenUnavailable(NotDelivered):
    """`error` is the authorization server's code, or empty if it refused with none. With None, the failure may pass."""

    def __init__(self, cause: str, error: str | None = None, retry_after: float = 0) -> None:
        headers = {"Retry-After": str(math.ceil(retry_after))} if retry_after else None
        message = f"Cannot get a token for the server: {cause}."
        super().__init__("token_unavailable", message, status=503 if headers else 502, headers=headers)
        self.cause = cause
        self.error = error


@dataclass(frozen=True)
class TokenRefusal:
    """A response that a new token may cure: a 401, or a 403 that asks for more scopes."""

    status: int
    scopes: frozenset[str] = frozenset()
    metadata_url: str | None = None
    description: str | None = None

    @classmethod
    def of(cls, response: Response | aiohttp.ClientResponse) -> "TokenRefusal | None":
        if (status := response.status) not in (401, 403):
            return None
        parameters = bearer_parameters(", ".join(response.headers.getall("WWW-Authenticate", [])))
        if status == 403 and parameters.get("error") != "insufficient_scope":
            return None
        scopes = frozenset(parameters.get("scope", "").split())
        return cls(status, scopes, parameters.get("resource_metadata"), parameters.get("error_description"))

    def as_final_fault(self, token: str, resource: str) -> NotDelivered:
        """For a token that was new, so that another would be refused too."""
        description = quoted(self.description, token)
        if self.status == 403:
            needed = quoted(" ".join(sorted(self.scopes)))
            cause = f"The server wants scopes{needed} that the token does not have{description}. "
            advice = "Check upstream.oauth.scopes, and what the authorization server may grant."
        else:
            cause = f"The server refused a new token with HTTP 401{description}. "
            advice = (
                f"It was asked for with the resource {resource!r}; if the server expects another audience, "
                "set upstream.oauth.resource or upstream.oauth.audience."
            )
        return NotDelivered("upstream_credentials", cause + advice)


def quoted(text: object, *secrets: str) -> str:
    """Another party's words, in brackets and fit for one line of a terminal. Empty if there are none.

    `secrets` are what that party was sent, and may repeat.
    """
    if not isinstance(text, str) or not text:
        return ""
    text = Scrubber().also(secrets, shortest=1).without_values(text, REDACTED)
    return f" ({''.join(char if char.isprintable() else ' ' for char in text[:_MAX_QUOTED_TEXT])})"


def cure_for(error: object) -> str:
    """The sentence that follows an authorization server's error, where a setting cures it."""
    return f". {_CURES[error]}" if isinstance(error, str) and error in _CURES else ""
