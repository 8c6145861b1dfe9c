"""The kinds of value that settings have, in the spellings that people use."""

import ipaddress
import re
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_BYTES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_QUANTITY = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*([a-z]*)\s*")


class ConfigError(Exception):
    """The gateway cannot start as configured. The message is for the operator."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def _quantity(value: object, units: dict[str, float] | dict[str, int], example: str) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected {example}")
    if not isinstance(value, str):
        return value
    match = _QUANTITY.fullmatch(value.lower())
    if match is None or match[2] not in units:
        raise ValueError(f"expected {example}")
    return float(match[1]) * units[match[2]]


def _seconds(value: object) -> object:
    return _quantity(value, _SECONDS, "a duration such as 30, 30s, 500ms, 10m or 2h")


def _bytes(value: object) -> object:
    return _quantity(value, _BYTES, "a size such as 1048576, 512KiB or 32MiB")


def _words(value: object) -> object:
    return [word.strip() for word in value.split(",") if word.strip()] if isinstance(value, str) else value


def _http_url(value: str) -> str:
    parts = urlsplit(value.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected a URL that starts with http:// or https://")
    return value.strip()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class HostPort(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _address(value: object) -> object:
    if isinstance(value, HostPort):
        return value
    host, _, port = str(value).strip().rpartition(":")
    if not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:8080")
    return HostPort(host.strip("[]") or "127.0.0.1", int(port))


Duration = Annotated[float, BeforeValidator(_seconds), Field(gt=0, allow_inf_nan=False)]
DurationOrZero = Annotated[float, BeforeValidator(_seconds), Field(ge=0, allow_inf_nan=False)]
Size = Annotated[int, BeforeValidator(_bytes), Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
Words = Annotated[list[str], BeforeValidator(_words)]
HttpUrl = Annotated[str, AfterValidator(_http_url)]
Address = Annotated[HostPort, BeforeValidator(_address)]
