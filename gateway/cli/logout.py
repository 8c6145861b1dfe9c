"""`mcp-era-gateway logout`."""

from typing import Any

import click

from gateway.cli._migration import quiet_settings, run_to_end
from gateway.cli._options import remote_options, upstream_to_sign_in_to
from gateway.core.clock import Clock
from gateway.proxy.upstream.oauth.account import ServerAccount


@click.command()
@remote_options
def logout(**options: Any) -> None:
    """Revoke and delete the tokens of a sign-in."""
    account = ServerAccount(upstream_to_sign_in_to(quiet_settings(options)), Clock())
    if not account.file.path.exists():
        click.echo("You were not signed in.")
    elif problem := run_to_end(account.sign_out()):
        click.echo(f"The tokens are deleted here, but stay valid until they expire. {problem}")
    else:
        click.echo("Signed out.")
