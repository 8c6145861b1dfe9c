"""The servers in a desktop host's or an editor's own file, read as routes.

Hosts agree on the idea and differ in every name. Each member of an entry is honoured, known to be harmless, or
reported. An entry that only its host can run is left out, so that the file's other servers still work.
"""

import difflib
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from gateway.config.files import Document, Location, read_text
from gateway.config.values import SWITCH_WORDS, ConfigError

Entry = dict[str, Any]

COMMAND_NAMES = ("command", "cmd")
URL_NAMES = ("url", "serverUrl", "httpUrl", "uri")
TYPE_NAMES = ("type", "transport", "transportType")
_SECTIONS = ("mcpServers", "servers", "mcp_servers", "context_servers")
_REGISTRY = (("remotes",), ("packages",))
# These only change how the host shows the server, how long it waits, or when it asks its user.
_FOR_THE_HOST = frozenset(
    {"name", "description", "icon", "version", "gallery", "source", "dev", "required", "bundled", "faviconUrl"}
    | {"timeout", "startup_timeout_sec", "startup_timeout_ms", "tool_timeout_sec", "connectionTimeout"}
    | {"autoApprove", "alwaysAllow", "trust"}
)
_ADVICE = {
    "headersHelper": "the command is not run, so the server gets none of its headers; use upstream.credentials",
    "oauth": "use upstream.oauth",
}

# `$NAME` counts only in capitals and at the start of a word, because passwords hold dollar signs too.
_REFERENCE = re.compile(
    r"\$\{\{\s*(?P<doubled>[^{}\s]*)\s*\}\}|\$\{(?P<braced>[^{}]*)\}|\{(?P<bare>env:\w+)\}|\{file:(?P<file>[^{}]+)\}"
    r"|(?<![^\s=:,;])\$(?P<short>[A-Z_][A-Z0-9_]*)\b"
)
_VARIABLE = re.compile(r"(?:env:|secrets\.)?([A-Za-z_][A-Za-z0-9_]*)(?::-(.*))?", re.S)
_HOSTS_OWN_PREFIXES = ("env:", "input:", "command:", "config:")
_SHELLS = frozenset({"sh", "bash", "zsh", "dash", "fish"})
_SHELL_FLAG = re.compile(r"-[a-z]*c")
_PACKAGE_RUNNERS = {"npm": "npx -y", "pypi": "uvx", "oci": "docker run -i --rm"}


class _OnlyForHostError(ConfigError):
    """The entry is not wrong, but it needs something that only its host has."""


class HostVariables:
    """`place` is the entry's file and line, for errors."""

    def __init__(self, file: Path, environment: Mapping[str, str], place: str, warn: Callable[[str], object]) -> None:
        # Editors keep the file in a hidden folder of the workspace.
        folder = file.absolute().parent
        workspace = folder.parent if folder.name.startswith(".") else folder
        known = {"workspaceFolder": str(workspace), "workspaceFolderBasename": workspace.name, "pathSeparator": "/"}
        self._values = known | dict(environment)
        self._folder = folder
        self._place = place
        self._warn = warn

    def add(self, values: Mapping[str, Any]) -> None:
        self._values |= {name: str(value) for name, value in values.items() if value is not None}

    def fill_command(self, words: list[Any], own: Mapping[str, Any]) -> list[Any]:
        """A variable in a shell's script, or one that the entry sets for the child, is left for the child."""

        def is_own(reference: re.Match[str]) -> bool:
            name = reference["braced"]
            return reference["short"] in own or (name in own and own[name] != self._values.get(name))

        def is_the_shells(reference: re.Match[str]) -> bool:
            if (name := reference["braced"]) is None or is_own(reference):
                return bool(name or reference["short"])
            return name.partition(":-")[0] not in (*self._values, "userHome") and not name.startswith(
                _HOSTS_OWN_PREFIXES
            )

        script = next((index for index, word in enumerate(words) if _SHELL_FLAG.fullmatch(str(word))), len(words))
        if not _SHELLS.intersection(str(word).rpartition("/")[2] for word in words[:script]):
            script = len(words)
        return [
            self.fill(word, "args", is_own if index < script else is_the_shells) for index, word in enumerate(words)
        ]

    def fill(self, value: Any, member: str, is_for_child: Callable[[re.Match[str]], bool] = lambda _: False) -> Any:
        def replacement(reference: re.Match[str]) -> str:
            if is_for_child(reference):
                return reference[0]
            if (name := reference["short"]) is None:
                return self._value_of(reference)
            if name not in self._values:  # the name is not quoted, because it may be a password after all
                self._warn(f"{self._place}: {member} has a $NAME that is not set here, so it stays as it is")
            return self._values.get(name, reference[0])

        if isinstance(value, dict):
            return {name: self.fill(inner, f"{member}.{name}") for name, inner in value.items()}
        return _REFERENCE.sub(replacement, value) if isinstance(value, str) else value

    def _value_of(self, reference: re.Match[str]) -> str:
        if reference["file"]:
            return read_text(self._folder / os.path.expanduser(reference["file"])).strip()  # noqa: PTH111
        if (variable := _VARIABLE.fullmatch(reference[reference.lastgroup or 0])) is None:
            advice = "use ${NAME} and set that variable"
            raise _OnlyForHostError(f"{self._place}: only the host can fill in {reference[0]}; {advice}")
        name, default = "HOME" if variable[1] == "userHome" else variable[1], variable[2]
        if default is None and name not in self._values:
            raise ConfigError(f"{self._place}: the variable {name} is not set")
        return self._values.get(name) or default or ""


def words_of(program: Any, arguments: list[Any]) -> list[Any]:
    """Some hosts take a whole command line. A path with a space in it is one word."""
    if isinstance(program, list):
        return [*program, *arguments]
    first = str(program).strip().partition(" ")[0]
    is_path = {"/", "\\", "$", "{"} & set(first) and not os.path.isfile(first)  # noqa: PTH113 - it never raises
    return [program, *arguments] if arguments or not isinstance(program, str) or is_path else shlex.split(program)


def needs_its_host(entry: Entry) -> str | None:
    """Why the gateway cannot reach this server, if it cannot."""
    if not any(entry.get(name) for name in (*COMMAND_NAMES, *URL_NAMES)):
        return "it has no command or url, so only its host can run it"
    if any(str(entry.get(name)).startswith(("ws://", "wss://")) for name in URL_NAMES):
        return "the gateway does not speak WebSocket"
    return None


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
        if reason := needs_its_host(self._unread):
            raise _OnlyForHostError(f"{self._place}: {reason}")
        if self._unread.get("envFile"):
            raise _OnlyForHostError(f"{self._place}: envFile is not supported; put the variables under env")
        if "uri" in self._unread:  # Goose fills an address in from the entry's own variables
            self._variables.add(self._table("envs"))
            self._take("env_keys")
        upstream = self._child() | self.address(self._variables.fill)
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
        if isinstance(program := self._take(*COMMAND_NAMES), dict):  # Zed's older form
            self._unread |= program
            program = self._take("path")
        arguments = self._list("args") or []
        passed_on = [
            each.get("name") if isinstance(each, dict) else each for each in self._list("env_vars", "env_keys") or ()
        ]
        own = self._variables.fill(self._table("env", "environment", "envs"), "env")
        try:
            words = words_of(program, arguments) if program else []
        except ValueError as error:
            raise ConfigError(f"{self._place}: command: {error}") from None
        return {
            "command": self._variables.fill_command(words, own),
            "env": dict.fromkeys(map(str, passed_on)) | own,
            "cwd": self._variables.fill(self._take("cwd"), "cwd"),
        }

    def address(self, fill: Callable[[Any, str], Any]) -> dict[str, Any]:
        """The settings for a server at a URL. `fill` fills in the variables of a member."""
        options = self._table("requestOptions")  # Continue's
        self._unread |= {f"requestOptions.{name}": value for name, value in options.items()}
        headers = self._table("headers", "http_headers", "requestOptions.headers")
        if key := self._take("apiKey"):
            headers = headers | {"Authorization": f"Bearer {key}"}
        credentials = {
            header: {"env": variable}
            for header, variable in self._table("env_http_headers").items()
            if self._environment.get(str(variable))  # Codex leaves the others out
        }
        if variable := self._take("bearer_token_env_var"):
            credentials["Authorization"] = {"env": variable, "scheme": "Bearer"}
        kinds = [self._take(name) for name in TYPE_NAMES]
        may_sign_in = self._unread.get("oauth") is not False or self._take("oauth")
        return {
            "url": fill(self._take(*URL_NAMES), "url"),
            "headers": fill(headers, "headers"),
            "credentials": credentials,
            "transport": "sse" if "sse" in kinds else None,
            "oauth": None if may_sign_in else {"grant": "none"},
        }

    def _tools(self) -> dict[str, Any]:
        lists = {
            "hidden_tools": self._list("disabledTools", "disabled_tools", "excludeTools"),
            "only_tools": self._list("enabledTools", "enabled_tools", "includeTools"),
        }
        if available := self._list("available_tools"):  # in Goose, an empty list allows all
            lists["only_tools"] = available
        if lists["only_tools"] is None and isinstance(self._unread.get("tools"), list):
            lists["only_tools"] = self._take("tools")
        return {setting: names for setting, names in lists.items() if names is not None}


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
    left_out = []
    lines_of_routes: dict[Location, str] = {}
    for section, servers in sections:
        for location, name, server in _entries(document, section, servers):
            if _is_excluded(document.data.get("mcp"), name):
                continue
            try:
                route = HostEntry(server, document, location, environment, warn).as_route()
            except _OnlyForHostError as error:
                left_out.append(f"{error}. The server {name!r} is left out")
                continue
            if route is None:
                continue
            if section == ("mcp",):
                route |= _opencodes_tools(document.data, name)
            if (name := route_name_for(name)) in routes:
                raise ConfigError(f"{document.place(location)}: there is already a route named {name!r}")
            routes[name] = route
            lines_of_routes[location] = name
    if left_out and not routes and "upstream" not in document.data:
        raise ConfigError("\n".join(left_out))
    for warning in left_out:
        warn(warning)
    _copy_lines(document, lines_of_routes)
    rest = {} if sections[0][0] in ((), *_REGISTRY) else document.data
    if isinstance(rest.get("rules"), list) and isinstance(rest.get("mcpServers"), list):
        del rest["rules"]  # Continue's instructions to its model
    for name in rest.keys() - {*settings, *_SECTIONS}:
        if close := difflib.get_close_matches(name, settings, n=1, cutoff=0.75):
            warn(f"{document.place([name])}: {name} has no effect here; did you mean {close[0]!r}?")
    document.data = {name: value for name, value in rest.items() if name in settings} | {"routes": routes}


def servers_in(document: Document) -> Iterator[tuple[Location, str, Entry]]:
    """The entries that a host starts, with those that Claude Code keeps for each project."""
    sections = [(section, servers) for section, servers in _sections(document, ()) if section[:1] not in _REGISTRY]
    if isinstance(projects := document.data.get("projects"), dict):
        own = {folder: project.get("mcpServers") for folder, project in projects.items() if isinstance(project, dict)}
        sections += [(("projects", folder, "mcpServers"), servers) for folder, servers in own.items()]
    for section, servers in sections:
        yield from _entries(document, section, servers)


def _sections(document: Document, settings: Collection[str]) -> Iterator[tuple[Location, Any]]:
    data = document.data
    listing = next((name for name in ("remotes", "packages") if isinstance(data.get(name), list) and data[name]), None)
    if listing and isinstance(data.get("name"), str):
        try:
            yield (listing,), {data["name"]: _registrys_entry(data)}
        except (AttributeError, KeyError, TypeError):
            raise ConfigError(
                f"{document.place([listing])}: {listing} is not as a registry's server.json has it"
            ) from None
        return
    # In YAML, which no host writes so, a server with no wrapper is more likely a misspelt `upstream`.
    is_json = document.path.suffix.lower() in (".json", ".jsonc")
    is_wrapped = not data.keys().isdisjoint({"upstream", "routes", *_SECTIONS})
    if is_json and not is_wrapped and any(_is_server(data[name]) for name in data.keys() - settings):
        yield (), data
        return
    yield from (((name,), data[name]) for name in _SECTIONS if name in data)
    extensions = data.get("extensions")
    if isinstance(extensions, dict) and any(isinstance(each, dict) and "type" in each for each in extensions.values()):
        yield ("extensions",), extensions  # Goose
    if isinstance(nested := data.get("mcp"), dict):
        if any(map(_is_server, nested.values())):  # opencode
            yield ("mcp",), nested
        elif "servers" in nested:  # VS Code's settings
            yield ("mcp", "servers"), nested["servers"]


def _is_server(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(value.get(name), str | list) for name in ("command", *URL_NAMES))


def _entries(document: Document, section: Location, servers: Any) -> Iterator[tuple[Location, str, Entry]]:
    if isinstance(servers, dict | None):
        entries = [((*section, name), name, server) for name, server in (servers or {}).items()]
    elif isinstance(servers, list) and all(isinstance(each, dict) and {"name", "uses"} & set(each) for each in servers):
        entries = [((*section, at), str(each.get("name") or each.get("uses")), each) for at, each in enumerate(servers)]
    else:
        raise ConfigError(f"{document.place(section)}: {section[-1]} must map names to servers")
    for location, name, server in entries:
        yield location, name, server if isinstance(server, dict) else {}  # people write notes among the servers


def _is_excluded(choice: object, name: str) -> bool:
    """Gemini CLI switches servers off in a section of its own."""
    if not isinstance(choice, dict):
        return False
    allowed, excluded = choice.get("allowed"), choice.get("excluded")
    return (isinstance(allowed, list) and name not in allowed) or (isinstance(excluded, list) and name in excluded)


def _opencodes_tools(data: dict[str, Any], server: str) -> dict[str, Any]:
    """opencode switches tools by globs over SERVER_TOOL, and the last one that matches counts."""
    tables = [data[name] for name in ("tools", "permission") if isinstance(data.get(name), dict)]
    prefix = re.sub(r"[^\w-]", "_", server, flags=re.ASCII) + "_"
    only: list[str] | None = None
    hidden: list[str] = []
    for pattern, choice in (pair for table in tables for pair in table.items()):
        is_off = choice is False or choice == "deny"
        # What is left of the glob once it has matched the prefix. A star may go on into the tool's name.
        ends = [end for end in range(1, len(pattern) + 1) if fnmatchcase(prefix, pattern[:end])]
        globs = [glob for end in ends if (glob := pattern[end - 1 :] if pattern[end - 1] == "*" else pattern[end:])]
        # opencode turns a dot into an underscore. Beside a star, `?` would stand for a letter too often.
        globs = [re.sub(r"(?<!\*)_(?!\*)", "?", glob) for glob in globs]
        globs += [glob.replace("_", ".") for glob in globs if "_" in glob]
        if "*" in globs:
            only, hidden = [] if is_off else None, []
        elif is_off:
            hidden += globs
        else:
            only, hidden = None if only is None else only + globs, [glob for glob in hidden if glob not in globs]
    return {"hidden_tools": hidden, "only_tools": only}


def _registrys_entry(listing: dict[str, Any]) -> Entry:
    """A registry's server.json as a host's entry. What a host would ask its user for comes from a variable."""

    def template(text: str, variables: dict[str, Any]) -> str:
        return re.sub(
            r"\{([\w-]+)\}", lambda name: value(name[1], variables[name[1]]) if name[1] in variables else name[0], text
        )

    def value(name: str, given: Entry) -> str:
        if "value" in given:
            return template(given["value"], given.get("variables") or {})
        default = f":-{given['default']}" if "default" in given else ""
        return "${" + re.sub(r"\W", "_", name.lstrip("-")).upper() + default + "}"

    def needed(inputs: list[Entry] | None) -> Iterator[tuple[Entry, str]]:
        for given in inputs or ():
            if given.get("isRequired") or {"value", "default"} & given.keys():
                yield given, value(given.get("name") or given.get("valueHint", ""), given)

    def words(inputs: list[Entry] | None) -> list[str]:
        return [word for given, text in needed(inputs) for word in (given.get("name"), text) if word]

    for remote in listing.get("remotes") or ():
        headers = {given["name"]: text for given, text in needed(remote.get("headers"))}
        url = template(remote["url"], remote.get("variables") or {})
        return {"type": remote.get("type"), "url": url, "headers": headers}
    for package in listing["packages"]:
        if package.get("registryType") in _PACKAGE_RUNNERS and package["transport"]["type"] == "stdio":
            runner, version = _PACKAGE_RUNNERS[package["registryType"]], package.get("version")
            names = [given["name"] for given in package.get("environmentVariables") or ()]
            command = [*runner.split(), *words(package.get("runtimeArguments"))]
            if runner.startswith("docker"):  # an image's name holds its version, and it sees only the named variables
                command += [*(f"--env={name}" for name in names), package["identifier"]]
            else:
                command += [package["identifier"] + (f"@{version}" if version else "")]
            own = {given["name"]: text for given, text in needed(package.get("environmentVariables"))}
            return {"command": command + words(package.get("packageArguments")), "env": own, "env_vars": names}
    return {}


def _copy_lines(document: Document, routes: Mapping[Location, str]) -> None:
    for location, line in list(document.lines.items()):
        for length in range(len(location) + 1):
            if (name := routes.get(location[:length])) is not None:
                document.lines["routes", name, "upstream", *location[length:]] = line
    for entry, name in routes.items():
        document.lines["routes", name] = document.line(entry) or 1
