"""Merges the sources of settings: flags beat `MCP_GATEWAY_*` variables, which beat the file."""

import difflib
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from gateway.config import mcp_servers
from gateway.config.files import Document, Location, read_document
from gateway.config.settings import DEFAULT_ROUTE, RouteSettings, Settings
from gateway.config.values import ConfigError

VARIABLE_PREFIX = "MCP_GATEWAY_"
CONFIG_VARIABLE = VARIABLE_PREFIX + "CONFIG"
# Variables that are named after a flag. Every setting also has one named after its path: SESSIONS__MAX_TOTAL.
SHORT_VARIABLES = {
    "UPSTREAM": "upstream.url",
    "UPSTREAM_ERA": "upstream.era",
    "PARK_TIMEOUT": "timeouts.park",
    "MAX_MESSAGE_BYTES": "limits.max_message_bytes",
    "ALLOW_UNAUTHENTICATED": "auth.allow_unauthenticated",
    "LOG_LEVEL": "log.level",
    "LOG_FORMAT": "log.format",
    "STORE": "store.url",
    "RECORD": "record.file",
}
_SHARED_SECTIONS = [name for name in RouteSettings.model_fields if name not in ("prefix", "upstream")]

Tree = dict[str, Any]


def load_settings(flags: Mapping[str, Any], environment: Mapping[str, str], config: Path | None = None) -> Settings:
    """`flags` maps dotted paths, such as `timeouts.park`, to values; None means not given."""
    if config is None and environment.get(CONFIG_VARIABLE):
        config = Path(environment[CONFIG_VARIABLE])
    document = _read(config) if config else None
    variables, given = _variables(environment), {path: value for path, value in flags.items() if value is not None}
    layers = [_tree({path: value for path, (_, value) in variables.items()}), _tree(given)]
    tree = _routed(document.data if document else {}, layers)
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        origins = {path: name for path, (name, _) in variables.items()} | dict.fromkeys(given, "command line")
        problems = [_explain(problem, document, origins) for problem in error.errors(include_input=False)]
        raise ConfigError("\n".join(dict.fromkeys(problems))) from None


def _read(path: Path) -> Document:
    document = read_document(path)
    from_host = any(key in document.data for key in mcp_servers.KEYS)
    mcp_servers.adopt_servers(document)
    if from_host:  # such a file also holds the host's own preferences
        known = {*Settings.model_fields, *RouteSettings.model_fields}
        document.data = {name: value for name, value in document.data.items() if name in known}
    document.data = {name: value for name, value in document.data.items() if value is not None}
    return document


def _variables(environment: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Other names are passed over: Kubernetes makes MCP_GATEWAY_PORT and more for a Service of that name."""
    found = {}
    for variable, value in environment.items():
        name = variable.removeprefix(VARIABLE_PREFIX)
        if name == variable or not value:
            continue
        path = SHORT_VARIABLES.get(name) or name.lower().replace("__", ".")
        if path.split(".")[0] in {*Settings.model_fields, *RouteSettings.model_fields} - {"routes"}:
            found[path] = (variable, value)
    return found


def _tree(values: Mapping[str, Any]) -> Tree:
    tree: Tree = {}
    for path, value in values.items():
        for step in reversed(path.split(".")):
            value = {step: value}
        tree = _merge(tree, value)
    return tree


def _merge(base: Any, over: Any) -> Any:
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {name: _merge(base.get(name), value) for name, value in over.items()}
    return base if over is None and isinstance(base, dict) else over


def _upstream(value: Any) -> Any:
    """A bare URL stands for `url`, and a command may be one line."""
    if isinstance(value, str):
        return {"url": value}
    if isinstance(value, dict) and isinstance(value.get("command"), str):
        try:
            return value | {"command": shlex.split(value["command"])}
        except ValueError as error:
            raise ConfigError(f"upstream.command: {error}") from None
    return value


def _routed(file: Tree, layers: list[Tree]) -> Tree:
    """Makes the top-level upstream a route, and hands the shared sections down to every route."""
    tree = dict(file)
    defaults = {name: tree.pop(name) for name in _SHARED_SECTIONS if name in tree}
    routes, upstream = tree.pop("routes", {}), _upstream(tree.pop("upstream", {}))
    if not isinstance(routes, dict) or not isinstance(upstream, dict):
        raise ConfigError("routes must map names to servers, and upstream must be a URL or have a url or a command")
    overrides: Tree = {}
    for layer in layers:
        target = _upstream(layer.pop("upstream", {}))
        if "url" in target and "command" in upstream:
            upstream = {name: value for name, value in upstream.items() if name not in ("command", "env", "cwd")}
        if "command" in target and "url" in upstream:
            upstream = {name: value for name, value in upstream.items() if name not in ("url", "headers")}
        upstream = _merge(upstream, target)
        overrides = _merge(overrides, {name: layer.pop(name) for name in _SHARED_SECTIONS if name in layer})
        tree = _merge(tree, layer)
    if upstream:
        if DEFAULT_ROUTE in routes:
            raise ConfigError(f"there is both an upstream and a route named {DEFAULT_ROUTE!r}; keep one")
        routes = {DEFAULT_ROUTE: {"upstream": upstream, "prefix": tree.pop("prefix", None)}, **routes}
    if not routes:
        raise ConfigError("no server to serve: give --upstream URL, or -- COMMAND ARGS..., or --config FILE")
    for name, route in routes.items():
        if isinstance(route, dict):
            own = route | {"upstream": _upstream(route["upstream"])} if "upstream" in route else route
            routes[name] = _merge(_merge(defaults, own), overrides)
    return tree | {"routes": routes}


def _explain(problem: Any, document: Document | None, origins: Mapping[str, str]) -> str:
    location: Location = tuple(step for step in problem["loc"] if "[" not in str(step))
    cause = describe_problem(problem, Settings)
    shared = location[2:] if location[:1] == ("routes",) else location
    dotted = ".".join(map(str, shared))
    for path, origin in origins.items():
        if dotted and f"{dotted}.".startswith(f"{path}."):
            return f"{origin}: {path}: {cause}"
    if document is None:
        return f"{dotted}: {cause}" if dotted else cause
    if location not in document.lines and (shared in document.lines or location[:2] not in document.lines):
        location = shared
    return f"{document.place(location)}: {'.'.join(map(str, location)) or 'settings'}: {cause}"


def describe_problem(problem: Any, root: type[BaseModel]) -> str:
    """One of pydantic's errors, in words for an operator."""
    if problem["type"] != "extra_forbidden":
        return str(problem["msg"]).removeprefix("Value error, ")
    close = difflib.get_close_matches(str(problem["loc"][-1]), _names(root), n=1)
    if close and close[0] == problem["loc"][-1]:
        return "this setting belongs in another section"
    return "unknown setting" + (f"; did you mean {close[0]!r}?" if close else "")


def _names(annotation: Any) -> list[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [name for key, info in annotation.model_fields.items() for name in (key, *_names(info.annotation))]
    return [name for argument in get_args(annotation) for name in _names(argument)]
