"""`--reset`: the user's way to put a server's data back."""

import asyncio
import contextlib
import os
import signal
import tempfile
from collections.abc import Awaitable, Callable

from gateway.core.exchange.faults import Fault

Reset = Callable[[], Awaitable[object]]

_MOST_QUOTED_BYTES = 1000


async def run_reset(command: str, timeout: float) -> None:
    # A pipe would stay open for as long as a server that the command has restarted.
    with tempfile.TemporaryFile() as output:
        process = await asyncio.create_subprocess_shell(
            command, stdin=asyncio.subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            status = await asyncio.wait_for(process.wait(), timeout)
        except TimeoutError:
            raise Fault("reset_failed", f"--reset did not end within {timeout:g} s (--timeout).") from None
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if status:
            output.seek(0)
            said = output.read()[-_MOST_QUOTED_BYTES:].decode(errors="replace").strip()
            raise Fault("reset_failed", f"--reset exited with status {status}. {said}")
