"""Prints docs/settings.md from the settings' own descriptions: `make docs`."""

import json
from typing import get_args

from pydantic import BaseModel

from gateway.cli._options import SETTING_OF_FLAG
from gateway.config.settings import RouteSettings, Settings
from gateway.config.values import HostPort

INTRODUCTION = """\
# Settings

Generated from the code by `make docs`. [Configuration](configuration.md) explains the file, the variables and the
spellings of values. Durations are in seconds and sizes in bytes. The settings from `prefix` to
`keep_tool_errors`, and the sections from `upstream` on, belong to a route.
"""
FLAGS = {path: f"--{flag.replace('_', '-')}" for flag, path in SETTING_OF_FLAG.items()}
FLAGS |= {"upstream.command": "-- COMMAND", "upstream.env": "--env"}


def _section_in(annotation):
    """The section that a field holds, and what its path gains on the way there."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation, ""
    for argument in get_args(annotation):
        if found := _section_in(argument):
            step = {dict: ".NAME", list: "[]"}.get(getattr(annotation, "__origin__", None), "")
            return found[0], step + found[1]
    return None


def fields_of(model, prefix=""):
    """The dotted path and the field of each setting that holds a value."""
    for name, field in model.model_fields.items():
        if name == "routes":
            continue
        if name != "candidate" and (found := _section_in(field.annotation)):
            yield from fields_of(found[0], f"{prefix}{name}{found[1]}.")
        else:
            yield prefix + name, field


def all_settings():
    return dict([*fields_of(Settings), *fields_of(RouteSettings)])


def _default(field):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value is None or value in ([], {}, ""):
        return ""
    return f"`{value if isinstance(value, str | HostPort) else json.dumps(value)}`"


def render():
    sections = {}
    for path, field in all_settings().items():
        flag = f" Flag: `{FLAGS[path]}`." if path in FLAGS else ""
        row = f"| `{path}` | {_default(field)} | {field.description}{flag} |"
        sections.setdefault(f"`{path.split('.')[0]}`" if "." in path else "Top level", []).append(row)
    tables = [
        f"## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|\n" + "\n".join(rows)
        for title, rows in sections.items()
    ]
    return "\n".join([INTRODUCTION, "\n\n".join(tables)])


if __name__ == "__main__":
    print(render())
