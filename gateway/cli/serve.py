"""`mcp-era-gateway serve`."""

import asyncio
import os
from typing import Any

import click

from gateway.app import Gateway
from gateway.cli._options import file_options, review_option, settings_from, target_options
from gateway.cli._process import run, tune_collector
from gateway.config.load import config_path
from gateway.config.settings import Settings
from gateway.config.watching import SettingsSource
from gateway.process.drain import Signals
from gateway.telemetry.logs import configure_logs

_HOOK_SECONDS = 2.0


@click.command()
@target_options
@review_option
@click.option("--listen", metavar="HOST:PORT", help="Where clients connect. [default: 127.0.0.1:8080]")
@click.option("--admin-listen", metavar="HOST:PORT", help="Health checks and metrics. [default: 127.0.0.1:9464]")
@click.option("--store", metavar="URL", help="Redis or Valkey, for several replicas.")
@file_options
@click.option("--public-url", metavar="URL", help="The address that clients use, behind a proxy.")
@click.option(
    "--allow-unauthenticated",
    is_flag=True,
    default=None,
    help="Off loopback or through a proxy, serves a server that checks no client, such as a stdio one.",
)
def serve(**options: Any) -> None:
    """Serve clients of both eras over HTTP, at /mcp and /sse."""
    source = SettingsSource(config_path(options["config"], os.environ), lambda: settings_from(options))
    settings = source.load()
    configure_logs(settings.log)
    run(_serve(settings, source))


async def _serve(settings: Settings, source: SettingsSource) -> None:
    signals = Signals(reloads=True)
    async with Gateway(settings, source=source) as gateway:
        tune_collector()
        await gateway.drain_on(signals)
        # A preStop hook dies with its container, so it gets a moment to report that the drain is over.
        await asyncio.wait([signals.any], timeout=_HOOK_SECONDS)
