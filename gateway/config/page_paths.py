"""The path prefixes of `upstream.pass_paths`."""

import re
from typing import Annotated
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator

from gateway.config.values import Words


def _prefixes(paths: list[str]) -> list[str]:
    prefixes = [path.removesuffix("/") for path in paths]
    for prefix in prefixes:
        if not re.fullmatch(r"(/(?!\.+(/|$))[\w.~@:-]+)+", prefix, re.ASCII):
            raise ValueError("expected path prefixes such as /authorize, with no *, query or escape, and not / alone")
    return prefixes


PagePaths = Annotated[Words, AfterValidator(_prefixes)]


def is_under(path: str, prefix: str) -> bool:
    return path == prefix or path.startswith(f"{prefix}/")


def check_page_paths(prefixes: list[str], url: str | None) -> None:
    if prefixes and url is None:
        raise ValueError("pass_paths is for a url, not for a command")
    endpoint = unquote(urlsplit(url or "").path).lower()
    for prefix in prefixes:
        if is_under(endpoint, prefix.lower()):
            raise ValueError(f"pass_paths: {prefix} holds the server's MCP endpoint; list only the pages' own paths")
