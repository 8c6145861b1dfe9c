"""Work that nobody waits for."""

import asyncio
from collections.abc import Coroutine
from contextvars import Context
from typing import Any, TypeVar

from gateway.core.exchange.faults import Fault
from gateway.core.log import log

T = TypeVar("T")

# The event loop keeps only weak references to its tasks.
_running: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A fault in the work is expected and only logged at debug level; any other exception is a bug.

    The work may outlive the call that starts it and serve others, so its log lines do not name that call.
    """
    context = Context()
    task = asyncio.get_running_loop().create_task(work, context=context)
    _running.add(task)
    task.add_done_callback(_finished, context=context)
    return task


def spawn_into(tasks: set[asyncio.Task[T]], work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """The task is in `tasks` until it ends, so that their owner can count, cancel or await them."""
    tasks.add(task := spawn(work))
    task.add_done_callback(tasks.discard)
    return task


async def cancel_and_wait(task: "asyncio.Future[Any] | None") -> None:
    if task is not None and task.cancel():
        await asyncio.wait([task])


def _finished(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    error = None if task.cancelled() else task.exception()
    if isinstance(error, Fault):
        log.debug("background_fault", reason=error.reason, error=error.message)
    elif error is not None:
        log.error("internal_error", exc_info=error)
