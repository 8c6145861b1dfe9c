"""One server in a host's file, read as a route. Each of its members is honoured, known to be harmless, or reported."""

import shlex
from collections.abc import Callable, Mapping
from typing import Any

from gateway.config.files import Document, Location
from gateway.config.host_variables import HostVariables
from gateway.config.values import SWITCH_WORDS, ConfigError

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
