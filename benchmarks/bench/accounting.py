"""What the kernel says that processes use (Linux)."""

import contextlib
import ctypes
import os
import time
from collections import defaultdict
from pathlib import Path

_libc = ctypes.CDLL(None)


def with_descendants(pids):
    children = defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            children[int(stat.read_text().rpartition(")")[2].split()[1])].append(int(stat.parent.name))
    found = list(pids)
    for pid in found:
        found.extend(children[pid])
    return found


def processor_seconds(pids):
    """User and system time from each process's CPU clock, which counts nanoseconds and every thread, ended or not."""
    total, clock = 0, ctypes.c_int()
    for pid in pids:
        if error := _libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise OSError(error, f"process {pid} ended while it was measured: {os.strerror(error)}")
        total += time.clock_gettime_ns(clock.value)
    return total / 1e9


def resident_mib(pids, *, peak=False):
    field = "VmHWM:" if peak else "VmRSS:"
    return sum(int(Path(f"/proc/{pid}/status").read_text().partition(field)[2].split()[0]) for pid in pids) / 1024
