"""What a long-running command needs of its process: an event loop, signals and file descriptors."""

import asyncio
import contextlib
import gc
import resource
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop
from prometheus_client import disable_created_metrics

from gateway.process.signals import Signals

T = TypeVar("T")

# Each parked call holds up to two sockets, and macOS refuses an unlimited request.
_WANTED_DESCRIPTORS = 65536
# Calls free their objects by reference counts, so the first is above what the calls in flight hold. The others are low,
# so that the cycles of failed calls and closed sessions do not pile up in the older generations.
_COLLECTOR_THRESHOLDS = (10_000, 1, 1)
# Thousands of calls at once pass that threshold again and again, and each collection looks at them all in vain. So
# after a collection, this one holds until the next tick.
_THRESHOLDS_AFTER_COLLECTION = (500_000, 1, 1)
_COLLECTOR_TICK_SECONDS = 1.0


def run(main: Coroutine[Any, Any, T]) -> T:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return uvloop.run(main)


def tune_collector() -> None:
    """What start-up made lives for ever, so the collector need not look at it again."""
    gc.collect()
    gc.freeze()
    gc.callbacks.append(lambda phase, info: gc.set_threshold(*_THRESHOLDS_AFTER_COLLECTION))
    _allow_collection()


def _allow_collection() -> None:
    gc.set_threshold(*_COLLECTOR_THRESHOLDS)
    asyncio.get_running_loop().call_later(_COLLECTOR_TICK_SECONDS, _allow_collection)


def stop_signal() -> "asyncio.Future[None]":
    return Signals().any
