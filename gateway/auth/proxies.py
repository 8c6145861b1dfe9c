"""The way to an address: its proxy, from a setting or the usual variables, and why a connection did not open."""

import contextlib
import ipaddress
import os
import socket
import ssl
import urllib.request

import aiohttp
from yarl import URL

from gateway.config.values import ConfigError, is_loopback

# OpenSSL's codes for missing key identifiers, basic constraints that are not critical, and a missing key usage.
_STRICT_CHECKS = (85, 86, 89, 92)
_MISSING_EXTENSIONS = (
    ". Python 3.13 and later demand extensions that a plain `openssl req -x509` leaves out. Issue the "
    "authority's certificate again with `-addext keyUsage=critical,keyCertSign,cRLSign` and critical basic "
    "constraints, and the server's with an authorityKeyIdentifier"
)


def why_unreachable(error: Exception) -> str | None:
    """None for an error of another kind. aiohttp's own messages are not used, because some quote the URL's secrets."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered HTTP {error.status}"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        is_strict = getattr(error.certificate_error, "verify_code", None) in _STRICT_CHECKS
        return f"its certificate was refused: {error.certificate_error}{_MISSING_EXTENSIONS if is_strict else ''}"
    if not isinstance(error, aiohttp.ClientConnectorError):
        return None
    if error.os_error.errno and not isinstance(error.os_error, ssl.SSLError | socket.gaierror):
        return os.strerror(error.os_error.errno).lower()
    return str(error.os_error) or "the connection was reset"


def proxy_for(url: URL, setting: str | None = None) -> URL | None:
    """`setting` is `upstream.proxy`. aiohttp's own `trust_env` would also proxy loopback, and send .netrc logins."""
    if setting is not None:
        return None if setting == "off" else URL(setting)
    variables = urllib.request.getproxies_environment()
    kind = url.scheme if url.scheme in variables else "all"
    if kind not in variables or _is_this_machine(url) or _is_exempt(url, variables.get("no", "")):
        return None
    address = variables[kind].strip()
    with contextlib.suppress(ValueError):
        proxy = URL(address if "://" in address else f"http://{address}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    # The value is not quoted, because it may hold a password.
    raise ConfigError(
        f"{kind.upper()}_PROXY is not the address of an http:// or https:// proxy. "
        f"Correct it, or add {url.host} to NO_PROXY"
    )


def _is_this_machine(url: URL) -> bool:
    host = (url.host or "").rstrip(".")
    return is_loopback(host) or host.endswith(".localhost") or host in ("0.0.0.0", "::")


def _is_exempt(url: URL, no_proxy: str) -> bool:
    """An entry of NO_PROXY is `*`, a network, or a host or domain with an optional port."""
    host = (url.raw_host or "").rstrip(".")
    for entry in no_proxy.lower().replace(",", " ").split():
        if entry == "*":
            return True
        name = entry.removesuffix(f":{url.port}").strip("[]").lstrip("*").strip(".")
        try:
            if ipaddress.ip_address(host) in ipaddress.ip_network(name, strict=False):
                return True
        except ValueError:
            if host == name or host.endswith(f".{name}"):
                return True
    return False
