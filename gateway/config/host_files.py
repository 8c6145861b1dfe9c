"""The servers in a desktop host's or an editor's own file, read as routes."""

import difflib
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from gateway.config.files import Document, Location
from gateway.config.values import SWITCH_WORDS, ConfigError

# `$NAME` counts only in capitals and at the start of a word, because passwords hold dollar signs too.
_REFERENCE = re.compile(r"\$\{(?P<braced>[^{}]*)\}|\{(?P<bare>env:\w+)\}|(?<![^\s=:,;])\$(?P<short>[A-Z_][A-Z0-9_]*)\b")
_VARIABLE = re.compile(r"(?:env:)?([A-Za-z_][A-Za-z0-9_]*)(?::-(.*))?", re.S)
_SHELLS = frozenset({"sh", "bash", "zsh", "dash", "fish"})
_SHELL_FLAG = re.compile(r"-[a-z]*c")


class HostVariables:
    """`place` is the entry's file and line, for errors."""

    def __init__(self, file: Path, environment: Mapping[str, str], place: str, warn: Callable[[str], object]) -> None:
        # Editors keep the file in a hidden folder of the workspace.
        folder = file.absolute().parent
        workspace = folder.parent if folder.name.startswith(".") else folder
        known = {"workspaceFolder": str(workspace), "workspaceFolderBasename": workspace.name, "pathSeparator": "/"}
        self._values = known | dict(environment)
        self._place = place
        self._warn = warn

    def fill_command(self, words: list[Any], own_variables: Collection[str]) -> list[Any]:
        """A `$NAME` in a shell's script, or one that the entry sets for the child, is left for the child."""
        script = next((index for index, word in enumerate(words) if _SHELL_FLAG.fullmatch(str(word))), len(words))
        if not _SHELLS.intersection(str(word).rpartition("/")[2] for word in words[:script]):
            script = len(words)
        return [
            *(self.fill(word, "args", lambda name: name in own_variables) for word in words[:script]),
            *(self.fill(word, "args", lambda name: True) for word in words[script:]),
        ]

    def fill(self, value: Any, member: str, is_for_child: Callable[[str], bool] = lambda name: False) -> Any:
        def replacement(reference: re.Match[str]) -> str:
            if (name := reference["short"]) is None:
                return self._value_of(reference)
            if is_for_child(name):
                return reference[0]
            if name not in self._values:  # the name is not quoted, because it may be a password after all
                self._warn(f"{self._place}: {member} has a $NAME that is not set here, so it stays as it is")
            return self._values.get(name, reference[0])

        if isinstance(value, dict):
            return {name: self.fill(inner, f"{member}.{name}") for name, inner in value.items()}
        return _REFERENCE.sub(replacement, value) if isinstance(value, str) else value

    def _value_of(self, reference: re.Match[str]) -> str:
        if (variable := _VARIABLE.fullmatch(reference["bare"] or reference["braced"])) is None:
            advice = "use ${NAME} and set that variable"
            raise ConfigError(f"{self._place}: only the host can fill in {reference[0]}; {advice}")
        name, default = "HOME" if variable[1] == "userHome" else variable[1], variable[2]
        if default is None and name not in self._values:
            raise ConfigError(f"{self._place}: the variable {name} is not set")
        return self._values.get(name) or default or ""


# These only change how the host shows the server, how long it waits, or when it asks its user.
_FOR_THE_HOST = frozenset(
    {"name", "description", "icon", "version", "gallery", "source", "dev", "required"}
    | {"timeout", "startup_timeout_sec", "startup_timeout_ms", "tool_timeout_sec"}
    | {"autoApprove", "alwaysAllow", "trust"}
)
_ADVICE = {
    "headersHelper": "the command is not run, so the server gets none of its headers; use upstream.credentials",
    "oauth": "use upstream.oauth",
}


class HostEntry:
    def __init__(
        self,
        members: Mapping[str, Any],
        document: Document,
        location: Location,
        environment: Mapping[str, str],
        warn: Callable[[str], object],
    ) -> None:
        self._unread = dict(members)
        self._document, self._location = document, location
        self._place = document.place(location)
        self._environment = environment
        self._variables = HostVariables(document.path, environment, self._place, warn)
        self._warn = warn

    def as_route(self) -> dict[str, Any] | None:
        """None for a server that is switched off."""
        if self._switch("disabled") is True or self._switch("enabled") is False:
            return None
        if self._unread.get("envFile"):
            raise ConfigError(f"{self._place}: envFile is not supported; put the variables under env")
        upstream = self._child() | self._address()
        route = {"upstream": {name: value for name, value in upstream.items() if value}} | self._tools()
        for name, value in self._unread.items():
            if name not in _FOR_THE_HOST and value not in (None, "", [], {}):
                advice = f": {_ADVICE[name]}" if name in _ADVICE else ""
                self._warn(f"{self._document.place([*self._location, name])}: {name} has no effect here{advice}")
        return route

    def _take(self, *names: str) -> Any:
        """Hosts have several names for one thing. A second one stays unread, and so is reported."""
        name = next((name for name in names if self._unread.get(name) not in (None, "")), None)
        return None if name is None else self._unread.pop(name)

    def _switch(self, name: str) -> bool | None:
        if (value := self._take(name)) is None:
            return None
        if (word := str(value).strip().lower()) not in SWITCH_WORDS:
            raise ConfigError(f"{self._place}: {name} must be true or false")
        return SWITCH_WORDS[word]

    def _list(self, *names: str) -> list[Any] | None:
        written = next((name for name in names if name in self._unread), None)
        if (value := self._take(*names)) is not None and not isinstance(value, list):
            raise ConfigError(f"{self._place}: {written} must be a list")
        return value

    def _table(self, *names: str) -> dict[str, Any]:
        written = next((name for name in names if name in self._unread), None)
        if not isinstance(value := self._take(*names) or {}, dict):
            raise ConfigError(f"{self._place}: {written} must map names to values")
        return value

    def _child(self) -> dict[str, Any]:
        if isinstance(program := self._take("command"), dict):  # Zed's older form
            self._unread |= program
            program = self._take("path")
        arguments = self._list("args") or []
        passed_on = dict.fromkeys(str(name) for name in self._list("env_vars") or ())
        own = self._table("env", "environment")
        words = [*self._words_of(program, arguments), *arguments] if program else []
        return {
            "command": self._variables.fill_command(words, own),
            "env": passed_on | self._variables.fill(own, "env"),
            "cwd": self._variables.fill(self._take("cwd"), "cwd"),
        }

    def _words_of(self, program: Any, arguments: list[Any]) -> list[Any]:
        """Some hosts take a whole command line. A path with a space in it is one word."""
        if isinstance(program, list):
            return program
        first = str(program).strip().partition(" ")[0]
        if arguments or not isinstance(program, str) or {"/", "\\", "$"} & set(first):
            return [program]
        try:
            return shlex.split(program)
        except ValueError as error:
            raise ConfigError(f"{self._place}: command: {error}") from None

    def _address(self) -> dict[str, Any]:
        headers = self._table("headers", "http_headers")
        credentials = {
            header: {"env": variable}
            for header, variable in self._table("env_http_headers").items()
            if self._environment.get(str(variable))  # Codex leaves the others out
        }
        if variable := self._take("bearer_token_env_var"):
            credentials["Authorization"] = {"env": variable, "scheme": "Bearer"}
        kinds = [self._take(name) for name in ("type", "transport", "transportType")]
        return {
            "url": self._variables.fill(self._take("url", "serverUrl", "httpUrl"), "url"),
            "headers": self._variables.fill(headers, "headers"),
            "credentials": credentials,
            "transport": "sse" if "sse" in kinds else None,
        }

    def _tools(self) -> dict[str, Any]:
        lists = {
            "hidden_tools": self._list("disabledTools", "disabled_tools", "excludeTools"),
            "only_tools": self._list("enabledTools", "enabled_tools", "includeTools"),
        }
        if lists["only_tools"] is None and isinstance(self._unread.get("tools"), list):
            lists["only_tools"] = self._take("tools")
        return {setting: names for setting, names in lists.items() if names is not None}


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
