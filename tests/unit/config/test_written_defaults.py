"""Someone who copies a default from the settings page into a file changes nothing."""

import functools
import re

import pytest
from pydantic import BaseModel

from gateway.cli import _migration
from gateway.config.load import load_settings
from tests.support.tools import ROOT

DOCUMENTED = dict(re.findall(r"^\| `([^`]+)` \| `(.+?)` \|", (ROOT / "docs/settings.md").read_text(), re.M))
# Some sections exist only once their required members are given.
REQUIRED = {
    "auth.jwt": {"auth.jwt.issuer": "https://issuer.example", "auth.jwt.audience": "gateway"},
    "review.sign_in": {"review.sign_in.issuer": "https://issuer.example", "review.sign_in.client_id": "gateway"},
    "upstream.oauth": {"upstream.oauth.client_id": "gateway"},
}


def effects(value):
    """Every value that the gateway can read from the settings, with those that a section works out."""
    if isinstance(value, dict):
        return {name: effects(member) for name, member in value.items()}
    if not isinstance(value, BaseModel):
        return value
    derived = [
        name
        for name in dir(type(value))
        if isinstance(getattr(type(value), name, None), property | functools.cached_property)
        and not hasattr(BaseModel, name)
    ]
    return {name: effects(getattr(value, name)) for name in (*type(value).model_fields, *derived)}


def file_with(folder, path):
    *sections, name = path.split(".")
    lines = [f"{'  ' * depth}{section}:" for depth, section in enumerate(sections)]
    (file := folder / "gateway.yaml").write_text(
        "\n".join([*lines, f"{'  ' * len(sections)}{name}: {DOCUMENTED[path]}"])
    )
    return file


@pytest.mark.parametrize("path", DOCUMENTED)
def test_a_written_default_changes_nothing(tmp_path, path):
    flags = {"upstream.url": "http://127.0.0.1:1/mcp"} | REQUIRED.get(".".join(path.split(".")[:2]), {})

    assert effects(load_settings(flags, {}, file_with(tmp_path, path))) == effects(load_settings(flags, {}))


def test_the_commands_that_wait_longer_for_a_probe_still_do(tmp_path, monkeypatch):
    monkeypatch.setattr(_migration, "configure_logs", lambda settings: None)
    options = {"upstream": "http://127.0.0.1:1/mcp", "route": None}
    written = _migration.quiet_settings(options | {"config": file_with(tmp_path, "timeouts.probe")})

    assert effects(written) == effects(_migration.quiet_settings(options))


def test_only_the_guards_of_a_reload_ask_whether_a_setting_was_written():
    """The others that ask read rule files and baselines, where a member has no default."""
    asking = {path.name for path in (ROOT / "gateway").rglob("*.py") if "model_fields_set" in path.read_text()}

    assert asking == {"changes.py", "loading.py", "baseline.py"}
