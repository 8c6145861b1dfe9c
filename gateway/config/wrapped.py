"""A host's entry for a server, with the gateway in front and without.

A server's command goes after `--`. A server's URL and headers may hold secrets, so they go into variables of the entry,
which keep the host's own names: `headers: {X-Key: …}` becomes `MCP_WRAPPED_headers__X-Key`. The host fills in its own
variables there as it did before, and the wrapped entry holds all that is needed to put the old one back.

These entries stay in users' files, so every later release must run them. This is version 1 of their form.
"""

import itertools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gateway.config.child_environment import PROXIES
from gateway.config.files import Document
from gateway.config.host_files import (
    COMMAND_NAMES,
    TYPE_NAMES,
    URL_NAMES,
    Entry,
    HostEntry,
    HostVariables,
    needs_its_host,
    words_of,
)

VARIABLE_PREFIX = "MCP_WRAPPED_"
# -E and -P keep the server's PYTHONPATH, and a project's folder named `gateway`, from replacing the gateway's modules.
_START = ["-E", "-P", "-m", "gateway", "stdio"]
_TEXTS = (*URL_NAMES, *TYPE_NAMES, "bearer_token_env_var", "apiKey", "oauth")
_TABLES = ("headers", "http_headers", "env_http_headers", "requestOptions")
# With one of these, the host signs in or connects in a way that the gateway would not.
_HOSTS_OWN_WAYS = (
    *("oauth", "auth", "authProviderType", "headersHelper", "http_headers_helper", "oauth_resource", "scopes"),
    *("client_id", "client_secret_key", "socket", "bearer_token"),
)
# Codex hands a command few variables, so an entry names those that open a browser and that reach a server.
_FOR_BROWSER = ["BROWSER", "DISPLAY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR"]
_FOR_NETWORK = [*PROXIES, *map(str.lower, PROXIES), "SSL_CERT_FILE", "SSL_CERT_DIR"]


class CannotWrapError(Exception):
    """The message says why the entry is left as it is."""


def launcher_with(flags: list[str], earlier: list[str]) -> list[str]:
    """The words that start the gateway. A flag takes the place of the earlier launcher's flag of that name."""
    by_name = {flag.partition("=")[0]: flag for flag in (*earlier[len(_START) + 1 :], *flags)}
    return [sys.executable, *_START, *by_name.values()]


def _command_of(entry: Entry) -> tuple[str | None, list[Any]]:
    """The member that names the program, and all the words of the command."""
    name = next((name for name in (*COMMAND_NAMES, "path") if entry.get(name)), None)
    if not isinstance(arguments := entry.get("args") or [], list):
        raise CannotWrapError("args must be a list")
    try:
        return name, words_of(entry[name], arguments) if name else []
    except ValueError as error:
        raise CannotWrapError(f"command: {error}") from None


def _with_command(entry: Entry, name: str, words: list[Any]) -> Entry:
    if isinstance(entry.get(name), list):
        return entry | {name: words}
    return entry | {name: words[0], "args": words[1:]}


def _variables_name(entry: Entry) -> str:
    usual = "envs" if "cmd" in entry else "environment" if isinstance(entry["command"], list) else "env"
    return "env" if "env" in entry and usual == "envs" and "envs" not in entry else usual


def launcher_of(entry: Entry) -> list[str]:
    """The words that start the gateway. There are none unless `wrap` wrote the entry."""
    if isinstance(entry.get("command"), dict):  # Zed's older form
        return launcher_of(entry["command"])
    words = list(itertools.takewhile(lambda word: word != "--", map(str, _command_of(entry)[1])))
    is_wrapped = words[1 : len(_START) + 1] == _START and any(word.startswith("--wrapped=") for word in words)
    return words if is_wrapped else []


def wrapped(entry: Entry, launcher: list[str], *, for_codex: bool) -> Entry:
    if isinstance(entry.get("command"), dict):
        return entry | {"command": wrapped(entry["command"], launcher, for_codex=for_codex)}
    name, words = _command_of(entry)
    if name is None:
        return _wrapped_address(entry, launcher, for_codex=for_codex)
    if any(entry.get(url) for url in URL_NAMES):
        raise CannotWrapError("it has both a command and a url")
    for word, following in itertools.pairwise(words):
        if Path(str(word)).name in ("mcp-era-gateway", "gateway") and following == "stdio":
            raise CannotWrapError("it starts the gateway already")
    if for_codex and "--review=browser" in launcher:
        entry = entry | {"env_vars": [*_FOR_BROWSER, *entry.get("env_vars", ())]}
    return _with_command(entry, name, [*launcher, "--", *words])


def _wrapped_address(entry: Entry, start: list[str], *, for_codex: bool) -> Entry:
    if reason := needs_its_host(entry):
        raise CannotWrapError(reason)
    if not all(isinstance(entry.get(name) or {}, dict) for name in (*_TABLES, "env", "envs")):
        raise CannotWrapError("its headers and variables must map names to values")
    options = entry.get("requestOptions") or {}
    own_ways = [name for name in _HOSTS_OWN_WAYS if entry.get(name)] + [name for name in options if name != "headers"]
    if own_ways:
        raise CannotWrapError(f"the gateway would not honour {own_ways[0]}; set this server up by hand, with --config")
    moved = {name: entry[name] for name in _TEXTS if entry.get(name) not in (None, {})}
    for table in _TABLES:
        headers = options.get("headers") if table == "requestOptions" else entry.get(table)
        moved |= {f"{table}__{header}": value for header, value in dict(headers or {}).items()}
    variables = {
        VARIABLE_PREFIX + name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in moved.items()
    }
    local = {name: value for name, value in entry.items() if name not in (*_TEXTS, *_TABLES)}
    is_opencode = entry.get("type") == "remote"
    local |= {name: "local" if is_opencode else "stdio" for name in TYPE_NAMES if name in moved}
    local |= {"command": start} if is_opencode else _with_command({}, "cmd" if "uri" in entry else "command", start)
    local[_variables_name(local)] = (local.get(_variables_name(local)) or {}) | variables
    if for_codex:
        named = [entry.get("bearer_token_env_var"), *(entry.get("env_http_headers") or {}).values()]
        local["env_vars"] = [*filter(None, named), *_FOR_BROWSER, *_FOR_NETWORK]
    return local


def unwrapped(entry: Entry) -> Entry:
    """For an entry that has a launcher. What was changed in it meanwhile is kept."""
    if isinstance(entry.get("command"), dict):
        return entry | {"command": unwrapped(entry["command"])}
    name, words = _command_of(entry)
    if name is not None and "--" in words[:-1]:
        if "--review=browser" in words and entry.get("env_vars", [])[: len(_FOR_BROWSER)] == _FOR_BROWSER:
            entry = entry | {"env_vars": entry["env_vars"][len(_FOR_BROWSER) :]}
        return _with_command(entry, name, words[words.index("--") + 1 :])
    variables = entry.get(_variables_name(entry)) or {}
    if not (address := _address_in(variables)).keys() & URL_NAMES:
        raise CannotWrapError(f"it has lost its server: there is no command after --, and no {VARIABLE_PREFIX}url")
    added = (name, "args", "env_vars", _variables_name(entry), *TYPE_NAMES)
    others = {variable: value for variable, value in variables.items() if not variable.startswith(VARIABLE_PREFIX)}
    remote = {member: value for member, value in entry.items() if member not in added} | address
    # Codex refuses variables beside a url.
    return remote | {_variables_name(entry): others} if others and "env_vars" not in entry else remote


def _address_in(variables: Mapping[str, Any]) -> Entry:
    address: Entry = {}
    for variable, value in variables.items():
        member, _, header = variable.removeprefix(VARIABLE_PREFIX).partition("__")
        if variable.startswith(VARIABLE_PREFIX) and member in _TABLES:
            table = address.setdefault(member, {})
            (table.setdefault("headers", {}) if member == "requestOptions" else table)[header] = value
        elif variable.startswith(VARIABLE_PREFIX):
            address[member] = False if member == "oauth" else value
    return address


def upstream_of_wrapped(environment: Mapping[str, str], warn: Callable[[str], object]) -> dict[str, Any]:
    """The settings of the server at a URL that the host's variables describe."""
    address, document = _address_in(environment), Document(Path("the host's entry"), {})
    # Goose fills in variables only in an address. The others have filled in these, and a `$` that is left is meant.
    variables = HostVariables(document.path, environment, str(document.path), warn)
    fill = variables.fill if "uri" in address else lambda value, member: value
    upstream = HostEntry(address, document, (), environment, warn).address(fill)
    return {name: value for name, value in upstream.items() if value}
