"""Spares a command the work that libraries do on import for features that it never uses: a third of its start."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator, MutableMapping
from typing import Any


@contextlib.contextmanager
def _replaced(mapping: MutableMapping[str, Any], key: str, value: object) -> Iterator[None]:
    earlier = {key: mapping[key]} if key in mapping else {}
    mapping[key] = value
    try:
        yield
    finally:
        del mapping[key]
        mapping.update(earlier)


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        # structlog would load rich, for tracebacks that the logs never draw. None makes that import fail.
        stack.enter_context(_replaced(sys.modules, "rich", None))
        # aiohttp would parse every authority's certificate twice. The gateway gives each TLS client its own context.
        stack.enter_context(_replaced(os.environ, "SSL_CERT_FILE", os.devnull))
        yield
