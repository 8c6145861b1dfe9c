"""Compares large responses in a process of its own.

A comparison can take a second of processor time. In the gateway's process it would hold up every client for that
long, and in a thread it would still take turns with them. Only the gateway writes to this process, and reads from it.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
from collections.abc import Callable

from gateway.core.exchange.faults import Fault
from gateway.core.wire import codec

_LONGEST_REPLY = 2**24


class ComparisonWorker:
    """It starts its process on first use, and runs one job at a time."""

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()

    async def run(self, job: Callable[[], list[str]]) -> list[str]:
        async with self._turn:
            try:
                return await self._exchange(pickle.dumps(job))
            except BaseException as error:
                await self.close()  # after a time-out, its late reply must not pass for the next job's
                if isinstance(error, OSError | ValueError):
                    raise Fault("comparison_failed", "The process that compares shadows gave no result.") from None
                raise

    async def _exchange(self, job: bytes) -> list[str]:
        if self._process is None:
            pipe, environment = asyncio.subprocess.PIPE, os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            self._process = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe, env=environment, limit=_LONGEST_REPLY
            )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._process.stdin.write(job)
        await self._process.stdin.drain()
        return list(codec.loads(await self._process.stdout.readline()))

    async def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()


def _serve() -> None:
    os.nice(19)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the gateway, which then ends this process
    with contextlib.suppress(EOFError):
        while True:
            job = pickle.load(sys.stdin.buffer)
            sys.stdout.buffer.write(codec.dumps(job()) + b"\n")
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
