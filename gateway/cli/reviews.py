"""`mcp-era-gateway reviews`."""

import json
import socket
from pathlib import Path
from typing import Any

import click

from gateway.config.review import sockets_folder
from gateway.config.values import ConfigError
from gateway.proxy.stages.policy.confirm_text import spelled_out

_PATIENCE_SECONDS = 15


@click.command()
@click.argument("review_id", metavar="[ID]", required=False)
def reviews(review_id: str | None) -> None:
    """List the reviews that wait at your gateways on this machine, or open one in the browser.

    The gateway opens the browser. No link is printed, so an agent that runs this gains no way to answer.
    """
    rows: dict[str, list[str]] | None = None
    for path in sorted(sockets_folder().glob("*.sock")):
        if (reply := _ask(path, review_id or "")) is None:
            continue
        if review_id in reply["reviews"]:
            if reply["problem"]:
                raise ConfigError(reply["problem"])
            click.echo("The review is opening in your browser.")
            return
        if reply["is_partial"]:
            click.echo("Not every replica could be asked, so some reviews may be missing.", err=True)
        rows = (rows or {}) | reply["reviews"]
    if rows is None:
        raise ConfigError("no gateway with --review is running as this user on this machine")
    if review_id is not None:
        raise ConfigError(f"no review {review_id!r} is waiting. Run `mcp-era-gateway reviews` for the list")
    if not rows:
        click.echo("No review is waiting.")
        return
    table = [["ID", "TIME LEFT", "SERVER", "CALLER", "TOOL"]]
    table += [[short_id, *map(spelled_out, row)] for short_id, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _ask(path: Path, line: str) -> dict[str, Any] | None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_PATIENCE_SECONDS)
        try:
            connection.connect(str(path))
            connection.sendall(f"{line}\n".encode())
            reply: dict[str, Any] = json.load(connection.makefile("rb"))
        except ConnectionRefusedError:  # its gateway was killed
            path.unlink(missing_ok=True)
        except (OSError, ValueError) as error:
            click.echo(f"The gateway at {path} did not answer: {error}", err=True)
        else:
            return reply
    return None
