"""The `mcpServers` JSON of desktop hosts, read as routes."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from gateway.config.files import Document
from gateway.config.values import ConfigError

KEYS = ("mcpServers", "servers")
_URL_MEMBERS = ("url", "serverUrl", "httpUrl")
_REFERENCE = re.compile(r"\$\{([^{}]*)\}")
_VARIABLE = re.compile(r"(?:env:)?([A-Za-z_][A-Za-z0-9_]*)(?::-(.*))?", re.S)


def adopt_servers(document: Document, environment: Mapping[str, str], settings: Collection[str]) -> None:
    """Replaces the hosts' section by routes. Members that only mean something to a host are passed over."""
    for key in KEYS:
        if key not in document.data:
            continue
        servers = document.data.pop(key)
        routes = document.data["routes"] = document.data.get("routes") or {}
        if not isinstance(servers, dict) or not isinstance(routes, dict):
            raise ConfigError(f"{document.place([key])}: {key} must map names to servers")
        for name, server in servers.items():
            place = document.place([key, name])
            if not isinstance(server, dict):
                raise ConfigError(f"{place}: the server {name!r} needs a command or a url")
            if name in routes:
                raise ConfigError(f"{place}: there is already a route named {name!r}")
            if server.get("disabled") is not True and server.get("enabled") is not False:
                upstream = _expanded(_upstream(server, place), _known_names(document) | {**environment}, place)
                routes[name] = {"upstream": upstream}
                _copy_lines(document, key, name)
        document.data = {name: value for name, value in document.data.items() if name in (*settings, *KEYS)}


def _copy_lines(document: Document, key: str, name: str) -> None:
    for location, line in list(document.lines.items()):
        if location[:2] == (key, name):
            document.lines["routes", name, "upstream", *location[2:]] = line
    document.lines["routes", name] = document.lines.get((key, name), 1)


def _upstream(server: dict[str, Any], place: str) -> dict[str, Any]:
    if server.get("envFile"):
        raise ConfigError(f"{place}: envFile is not supported; put the variables under env")
    upstream = {name: server[name] for name in ("env", "cwd", "headers") if server.get(name)}
    if url := next(filter(None, map(server.get, _URL_MEMBERS)), None):
        upstream["url"] = url
    if server.get("command"):
        arguments = server.get("args") or []
        if not isinstance(arguments, list):
            raise ConfigError(f"{place}: args must be a list")
        upstream["command"] = [server["command"], *arguments]
    if "sse" in (server.get("type"), server.get("transport")):
        upstream["transport"] = "sse"
    return upstream


def _known_names(document: Document) -> dict[str, str]:
    """Editors keep the file in a hidden folder of the workspace."""
    folder = document.path.absolute().parent
    return {"workspaceFolder": str(folder.parent if folder.name.startswith(".") else folder)}


def _expanded(value: Any, variables: Mapping[str, str], place: str) -> Any:
    """Hosts fill in `${NAME}`, `${NAME:-default}` and `${env:NAME}`."""

    def fill(reference: re.Match[str]) -> str:
        if (variable := _VARIABLE.fullmatch(reference[1])) is None:
            raise ConfigError(f"{place}: only the host can fill in {reference[0]}; use ${{NAME}} and set that variable")
        name, default = "HOME" if variable[1] == "userHome" else variable[1], variable[2]
        if default is None and name not in variables:
            raise ConfigError(f"{place}: the variable {name} is not set")
        return variables.get(name) or default or ""

    if isinstance(value, dict):
        return {name: _expanded(member, variables, place) for name, member in value.items()}
    if isinstance(value, list):
        return [_expanded(member, variables, place) for member in value]
    return _REFERENCE.sub(fill, value) if isinstance(value, str) else value
