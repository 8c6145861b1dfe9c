"""How a report names a server."""

import re
import shlex
from urllib.parse import urlsplit

from gateway.config.upstream import UpstreamSettings
from gateway.migration.recording.conversation import REDACTED
from gateway.migration.text import shorten

_NAMES_CREDENTIAL = re.compile("auth|token|secret|key|pass|pwd|cookie|credential|header|bearer|dsn", re.IGNORECASE)
_URL = re.compile(r"(?<=://)(?:\S*@)?([^\s?#]*)\S*")
# A long run of letters and digits, as keys are made of.
_RANDOM = re.compile(r"(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]*[A-Za-z0-9]{16}[\w-]*")


def address_of(upstream: UpstreamSettings) -> str:
    """Without what may be a credential: a URL's user and query, and an argument that is named or shaped like one."""
    if upstream.command is None:
        url = urlsplit(upstream.url or "")
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
    program, *arguments = upstream.command
    shown = [_shown(word[:1000], before) for before, word in zip(["", *arguments], arguments, strict=False)]
    return shorten(" ".join([program.rpartition("/")[2], *shown]), 300)


def _shown(argument: str, before: str) -> str:
    if before.startswith("-") and "=" not in before and _NAMES_CREDENTIAL.search(before):
        return REDACTED
    argument = _URL.sub(r"\1", argument)
    if (named := _NAMES_CREDENTIAL.search(argument)) and (value := re.search(r"[=:\s]", argument[named.end() :])):
        return argument[: named.end() + value.end()] + REDACTED
    hidden = _RANDOM.sub(REDACTED, argument)
    return shlex.quote(argument) if hidden == argument else hidden
