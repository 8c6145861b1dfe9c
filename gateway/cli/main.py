"""The `mcp-era-gateway` command."""

import importlib
import pkgutil
import sys
from typing import Any

import click

from gateway import __version__, cli
from gateway.config.values import ConfigError


class CouldNotRun(click.ClickException):
    exit_code = 2


def _import_structlog_without_rich() -> None:
    """structlog loads rich for tracebacks that the gateway never draws, which costs 4 MiB and a tenth of the start."""
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("structlog")
        finally:
            del sys.modules["rich"]


class Commands(click.Group):
    """Each module of this package that is named after a command holds it, and is imported only when it runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        names = (module.name for module in pkgutil.iter_modules(cli.__path__))
        return sorted(name for name in names if name != "main" and not name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        _import_structlog_without_rich()
        command: click.Command = getattr(importlib.import_module(f"{cli.__name__}.{cmd_name}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            raise CouldNotRun(str(error)) from None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="mcp-era-gateway")
def main() -> None:
    """Lets any MCP client talk to any MCP server, whatever revision each speaks."""
