"""The list of servers in a desktop host's or an editor's own file, read as routes."""

import difflib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from gateway.config.files import Document, Location
from gateway.config.host_entry import HostEntry
from gateway.config.values import ConfigError

_SECTIONS = ("mcpServers", "servers", "mcp_servers", "context_servers")
_TARGETS = ("command", "url", "serverUrl", "httpUrl")


def route_name_for(name: str) -> str:
    """A route's name is one segment of a path, and a registry's names are like `io.example/notes`."""
    return re.sub(r"[/?#%]", "-", name).lstrip(". ")


def adopt_servers(
    document: Document, environment: Mapping[str, str], settings: Collection[str], warn: Callable[[str], object]
) -> None:
    """Replaces the host's servers by routes, and drops the rest of the host's own settings."""
    if not (sections := list(_sections(document, settings))):
        return
    routes = document.data.get("routes") or {}
    if not isinstance(routes, dict):
        raise ConfigError(f"{document.place(['routes'])}: routes must map names to servers")
    for section, servers in sections:
        for location, name, server in _entries(document, section, servers):
            if _is_excluded(document.data.get("mcp"), name):
                continue
            if (route := HostEntry(server, document, location, environment, warn).as_route()) is None:
                continue
            if (name := route_name_for(name)) in routes:
                raise ConfigError(f"{document.place(location)}: there is already a route named {name!r}")
            routes[name] = route
            _copy_lines(document, location, name)
    is_bare = sections[0][0] == ()
    rest = {} if is_bare else document.data
    for name in rest.keys() - {*settings, *_SECTIONS}:
        if close := difflib.get_close_matches(name, settings, n=1, cutoff=0.75):
            warn(f"{document.place([name])}: {name} has no effect here; did you mean {close[0]!r}?")
    document.data = {name: value for name, value in rest.items() if name in settings} | {"routes": routes}


def _sections(document: Document, settings: Collection[str]) -> Iterator[tuple[Location, Any]]:
    data = document.data
    # In YAML, which no host writes so, a server with no wrapper is more likely a misspelt `upstream`.
    is_json = document.path.suffix.lower() in (".json", ".jsonc")
    is_wrapped = not data.keys().isdisjoint({"upstream", "routes", *_SECTIONS})
    if is_json and not is_wrapped and any(_is_server(data[name]) for name in data.keys() - settings):
        yield (), data
        return
    yield from (((name,), data[name]) for name in _SECTIONS if name in data)
    if isinstance(nested := data.get("mcp"), dict):
        if any(map(_is_server, nested.values())):  # OpenCode
            yield ("mcp",), nested
        elif "servers" in nested:  # VS Code's settings
            yield ("mcp", "servers"), nested["servers"]


def _is_server(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(value.get(name), str | list) for name in _TARGETS)


def _entries(document: Document, section: Location, servers: Any) -> Iterator[tuple[Location, str, dict[str, Any]]]:
    if isinstance(servers, dict):
        entries = [((*section, name), name, server) for name, server in servers.items()]
    elif isinstance(servers, list) and all(isinstance(server, dict) and "name" in server for server in servers):
        entries = [((*section, index), str(server["name"]), server) for index, server in enumerate(servers)]
    else:
        raise ConfigError(f"{document.place(section)}: {section[-1]} must map names to servers")
    for location, name, server in entries:
        if not isinstance(server, dict):
            raise ConfigError(f"{document.place(location)}: the server {name!r} needs a command or a url")
        yield location, name, server


def _is_excluded(choice: object, name: str) -> bool:
    """Gemini CLI switches servers off in a section of its own."""
    if not isinstance(choice, dict):
        return False
    allowed, excluded = choice.get("allowed"), choice.get("excluded")
    return (isinstance(allowed, list) and name not in allowed) or (isinstance(excluded, list) and name in excluded)


def _copy_lines(document: Document, entry: Location, name: str) -> None:
    for location, line in list(document.lines.items()):
        if location[: len(entry)] == entry:
            document.lines["routes", name, "upstream", *location[len(entry) :]] = line
    document.lines["routes", name] = document.line(entry) or 1
