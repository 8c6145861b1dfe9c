"""A network namespace with only loopback, so that a host can reach nothing but what the test started."""

import contextlib
import ctypes
from pathlib import Path

import pytest

from tests.support.processes import run
from tests.support.tools import require

CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def only_loopback():
    """Moves this thread there, and with it the threads and processes that it starts."""
    ip, libc = require("ip"), ctypes.CDLL(None)  # Python has `os.unshare` from 3.12
    with Path("/proc/thread-self/ns/net").open("rb") as outside:
        if libc.unshare(CLONE_NEWNET) != 0:
            pytest.skip("a network namespace needs root")
        try:
            run([ip, "link", "set", "lo", "up"])
            yield
        finally:
            assert libc.setns(outside.fileno(), CLONE_NEWNET) == 0
