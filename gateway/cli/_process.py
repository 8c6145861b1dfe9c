"""What a long-running command needs of its process: an event loop, signals and file descriptors."""

import asyncio
import contextlib
import gc
import resource
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

from gateway.exchange.clock import resolve

T = TypeVar("T")

# Each parked call holds up to two sockets, and macOS refuses an unlimited request.
_WANTED_DESCRIPTORS = 65536
# Calls free their objects by reference counts, so the first is above what the calls in flight hold. The others are low,
# so that the cycles of failed calls and closed sessions do not pile up in the older generations.
_COLLECTOR_THRESHOLDS = (10_000, 1, 1)


def run(main: Coroutine[Any, Any, T]) -> T:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    try:
        import uvloop
    except ImportError:
        return asyncio.run(main)
    return uvloop.run(main)


def tune_collector() -> None:
    """What start-up made lives for ever, so the collector need not look at it again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_COLLECTOR_THRESHOLDS)


class Signals:
    """SIGTERM asks for a drain. A second one, SIGINT and SIGHUP ask to stop now, which still reaps every child."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.any: asyncio.Future[None] = loop.create_future()
        self.urgent: asyncio.Future[None] = loop.create_future()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                loop.add_signal_handler(number, self._receive, number)

    def _receive(self, number: int) -> None:
        if number != signal.SIGTERM or self.any.done():
            resolve(self.urgent)
        resolve(self.any)


def stop_signal() -> "asyncio.Future[None]":
    return Signals().any
