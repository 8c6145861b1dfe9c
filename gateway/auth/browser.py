"""Opens a page in the browser of the person at this machine."""

import asyncio
import contextlib
import os
import sys

# It runs in a process of its own, because `webbrowser` may block, and a browser's output would corrupt stdio mode's.
# The address goes through a pipe, because other users can read a command line.
_PROGRAM = "import sys, webbrowser; sys.exit(not webbrowser.open(input()))"


async def open_in_browser(address: str) -> bool:
    """Whether a browser took the page. With some browsers it returns only when they exit."""
    try:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-c", _PROGRAM),
            # With TERM, `webbrowser` would start a text browser that nobody can see.
            env={name: value for name, value in os.environ.items() if name != "TERM"},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError:
        return False
    try:
        await process.communicate(address.encode())
    finally:
        if process.returncode is None:  # the browser itself stays
            with contextlib.suppress(ProcessLookupError):
                process.kill()
    return process.returncode == 0
