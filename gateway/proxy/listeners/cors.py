"""Lets the web pages that the operator lists read the gateway's responses."""

from collections.abc import Mapping

from gateway.core.wire import headers

_EXPOSED = f"{headers.SESSION}, {headers.VERSION}, WWW-Authenticate, Retry-After"
_PREFLIGHT_SECONDS = 600


def response_headers(origin: str) -> dict[str, str]:
    """There is no Access-Control-Allow-Credentials: a page must hold a token, and cannot borrow the user's cookies."""
    return {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": _EXPOSED, "Vary": "Origin"}


def is_preflight(method: str, request_headers: Mapping[str, str]) -> bool:
    return method == "OPTIONS" and "Access-Control-Request-Method" in request_headers


def preflight_headers(request_headers: Mapping[str, str], methods: tuple[str, ...]) -> dict[str, str]:
    """Any header may be sent, since `Mcp-Param-*` names are open-ended. The allowlist decides which ones cross."""
    asked = (name.strip() for name in request_headers.get("Access-Control-Request-Headers", "").split(","))
    return {
        "Access-Control-Allow-Methods": ", ".join(methods),
        "Access-Control-Allow-Headers": ", ".join(filter(headers.is_token, asked)),
        "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
    }
