"""Idle memory and start-up time have a budget, so a plain gateway loads no library that it does not use."""

import sys

from tests.support.processes import run

LOAD_SERVE = """
import sys
from gateway.cli.main import main
main.get_command(None, "serve")
print(*sys.modules)
import rich.console  # the commands that draw can still have it
"""


def test_serve_loads_no_library_of_another_feature():
    loaded = set(run([sys.executable, "-c", LOAD_SERVE]).stdout.split())

    assert {"aiohttp", "structlog"} <= loaded
    assert loaded.isdisjoint({"rich", "jinja2", "jsonschema", "jwt", "authlib", "redis", "opentelemetry", "ruamel"})
