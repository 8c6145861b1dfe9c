"""`mcp-era-gateway drain`."""

import http.client
import os

import click
from pydantic import TypeAdapter, ValidationError

from gateway.config.values import Address, ConfigError

# A draining gateway sends a line each second, so one that is silent for this long has hung.
_SILENCE_SECONDS = 10


@click.command()
@click.option("--admin-listen", metavar="HOST:PORT", help="The gateway's admin address. [default: 127.0.0.1:9464]")
def drain(admin_listen: str | None) -> None:
    """Drain the gateway on this machine, and wait until it has finished."""
    try:
        given = admin_listen or os.environ.get("MCP_GATEWAY_ADMIN_LISTEN") or "127.0.0.1:9464"
        address = TypeAdapter(Address).validate_python(given)
    except ValidationError:
        raise ConfigError("--admin-listen: expected HOST:PORT, such as 127.0.0.1:9464") from None
    host = "127.0.0.1" if address.host in ("0.0.0.0", "::") else address.host
    connection = http.client.HTTPConnection(host, address.port, timeout=_SILENCE_SECONDS)
    try:
        connection.request("POST", "/drain")
        response = connection.getresponse()
        said = response.read().decode(errors="replace").strip()
    except (OSError, http.client.HTTPException) as error:
        raise ConfigError(f"no gateway answered at {address}: {error}") from None
    finally:
        connection.close()
    if response.status != 200:
        raise ConfigError(f"the drain was refused: {said[:200]!r}")
