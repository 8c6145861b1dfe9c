"""Prints docs/settings.md from the settings' own descriptions: `make docs`."""

import json
from typing import get_args

from pydantic import BaseModel

from gateway.cli._options import SETTING_OF_FLAG
from gateway.config.settings import RouteSettings, Settings
from gateway.config.values import HostPort

INTRODUCTION = """\
# Settings

Most gateways need only a few of [the usual settings](#the-usual-settings). The rest are listed
[by subject](#more-settings-by-subject), and those that you should rarely have to change are under [Tuning](#tuning).

A name such as `timeouts.park` is written in a file as `timeouts: {park: 2h}`. [Configuration](configuration.md)
explains the file, the variables and the spellings of values. Defaults are shown in seconds and bytes. `make docs`
generates this page from the code.
"""
# In the order in which a new operator meets them.
USUAL = (
    "upstream.url",
    "upstream.command",
    "upstream.env",
    "upstream.headers",
    "upstream.era",
    "listen",
    "admin_listen",
    "public_url",
    "auth.mode",
    "auth.keys.NAME.file",
    "auth.jwt.issuer",
    "sessions.state",
    "rules",
    "hidden_tools",
    "review.access",
    "review.webhook",
    "timeouts.park",
    "audit.file",
    "record.file",
    "store.url",
    "state_keys",
    "limits.memory",
    "log.level",
)
TUNING = (
    "review.webhook_timeout",
    "review.max_open",
    "review.max_open_per_caller",
    "store.lease",
    "store.timeout",
    "audit.timeout",
    "console.max_payload_bytes",
    "console.max_calls",
    "console.max_clients",
    "http.keep_alive",
    "http.read_timeout",
    "http.write_timeout",
    "sessions.max_opening",
    "sessions.wait",
    "sessions.turn_wait",
    "sessions.multiplex",
    "sessions.spare",
    "timeouts.idle_connection",
    "timeouts.probe",
    "timeouts.repeat",
    "timeouts.first_event",
    "timeouts.question_window",
    "timeouts.sessionless_answer",
    "limits.max_nesting",
    "limits.max_batch",
    "limits.max_kept_outcomes",
    "limits.max_kept_bytes",
    "limits.max_backlog_bytes",
    "limits.max_replay_bytes",
    "auth.jwt.leeway",
    "auth.jwt.refresh",
    "auth.jwt.max_stale",
    "shadow.max_calls",
    "shadow.timeout",
    "shadow.max_bytes",
)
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


def _table(paths, settings):
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for path in paths:
        flag = f" Flag: `{FLAGS[path]}`." if path in FLAGS else ""
        rows.append(f"| `{path}` | {_default(settings[path])} | {settings[path].description}{flag} |")
    return "\n".join(rows)


def render():
    settings, subjects = all_settings(), {}
    for path in settings:
        if path not in USUAL and path not in TUNING:
            subjects.setdefault(f"`{path.split('.')[0]}`" if "." in path else "Top level", []).append(path)
    of_a_route = ", ".join(f"`{name}`" for name in RouteSettings.model_fields)
    parts = [
        INTRODUCTION.rstrip(),
        "## The usual settings",
        _table(USUAL, settings),
        "## More settings, by subject",
        f"Each route can have its own {of_a_route}. The others hold for the whole process.",
        *(f"### {title}\n\n{_table(paths, settings)}" for title, paths in subjects.items()),
        "## Tuning",
        "These set the gateway's inner timing and sizes. Change one when an error or a page of this manual names it.",
        _table(TUNING, settings),
    ]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(render())
