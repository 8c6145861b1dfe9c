"""The `mcpServers` JSON of desktop hosts, read as routes."""

from typing import Any

from gateway.config.files import Document
from gateway.config.values import ConfigError

KEYS = ("mcpServers", "servers")


def adopt_servers(document: Document) -> None:
    """Replaces the hosts' section by routes. Members that only mean something to a host are passed over."""
    for key in KEYS:
        if key not in document.data:
            continue
        servers = document.data.pop(key)
        routes = document.data.setdefault("routes", {})
        if not isinstance(servers, dict) or not isinstance(routes, dict):
            raise ConfigError(f"{document.place([key])}: {key} must map names to servers")
        for name, server in servers.items():
            place = document.place([key, name])
            if not isinstance(server, dict):
                raise ConfigError(f"{place}: the server {name!r} needs a command or a url")
            if name in routes:
                raise ConfigError(f"{place}: there is already a route named {name!r}")
            if server.get("disabled") is not True:
                routes[name] = {"upstream": _upstream(server, place)}
                document.lines["routes", name] = document.lines.get((key, name), 1)


def _upstream(server: dict[str, Any], place: str) -> dict[str, Any]:
    upstream = {name: server[name] for name in ("url", "env", "cwd", "headers") if server.get(name)}
    if "serverUrl" in server:
        upstream["url"] = server["serverUrl"]
    if "command" in server:
        arguments = server.get("args") or []
        if not isinstance(arguments, list):
            raise ConfigError(f"{place}: args must be a list")
        upstream["command"] = [server["command"], *arguments]
    if "sse" in (server.get("type"), server.get("transport")):
        upstream["transport"] = "sse"
    return upstream
