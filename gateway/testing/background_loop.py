"""An event loop in a thread of its own, so that the fixtures serve plain tests and those of any async plugin."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Self, TypeVar

T = TypeVar("T")


class BackgroundLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="mcp-era-gateway", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C or a test's time-out

    @contextlib.contextmanager
    def entered(self, make: Callable[[], contextlib.AbstractAsyncContextManager[T]]) -> Iterator[T]:
        """`make` is called inside the loop."""
        stack = contextlib.AsyncExitStack()

        async def enter() -> T:
            return await stack.enter_async_context(make())

        try:
            yield self.run(enter())
        finally:
            self.run(stack.aclose())
