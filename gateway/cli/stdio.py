"""`mcp-era-gateway stdio`."""

import os
from typing import Any

import click

from gateway.app import Gateway
from gateway.cli._options import file_options, only_route, review_option, settings_from, target_options, with_sign_in
from gateway.cli._process import run, stop_signal
from gateway.config.child_environment import with_hosts_environment
from gateway.config.host_files import route_name_for
from gateway.config.settings import DEFAULT_ROUTE, Settings, StoreSettings
from gateway.proxy.listeners.stdio import serve_stdio
from gateway.telemetry.logs import configure_logs


@click.command()
@target_options
@review_option
@click.option("--route", metavar="NAME", help="The server to serve, if the configuration has several.")
@file_options
@click.option("--admin-listen", metavar="HOST:PORT", help="Also serves health checks and metrics.")
@click.option("--wrapped", metavar="NAME", help="Marks an entry that `wrap` wrote, and names its route.")
def stdio(route: str | None, **options: Any) -> None:
    """Serve a client of either era on standard input and output."""
    settings = with_hosts_environment(settings_from(options), os.environ)
    if options["wrapped"] is not None and DEFAULT_ROUTE in settings.routes:
        route = route_name_for(options["wrapped"]) or DEFAULT_ROUTE
        settings = settings.model_copy(update={"routes": {route: settings.routes[DEFAULT_ROUTE]}})
    settings = only_route(settings, route)
    configure_logs(settings.log)
    run(_serve(with_sign_in(settings), with_admin=options["admin_listen"] is not None))


async def _serve(settings: Settings, *, with_admin: bool) -> None:
    # Its one client can reach no other replica, so a store in a shared configuration file does not apply.
    stop, gateway = stop_signal(), Gateway(settings.model_copy(update={"store": StoreSettings()}))
    try:
        if with_admin:
            await gateway.serve_admin()
        await gateway.serve_reviews()
        (route,) = gateway.routes.values()
        await serve_stdio(route.with_wire_log(route.endpoint), route.settings.limits, stop)
    finally:
        await gateway.close()
