"""Chooses the HTTP proxy for an address, from a setting or from the usual environment variables."""

import contextlib
import ipaddress
import urllib.request

from yarl import URL

from gateway.config.values import ConfigError, is_loopback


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
