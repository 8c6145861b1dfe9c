"""Real processes on loopback: free ports, start, wait, read the output, end."""

import contextlib
import itertools
import os
import random
import shlex
import signal
import socket
import subprocess
import time
from pathlib import Path

from tests.support.tools import SEARCH_PATH

# Generous, because a wait ends as soon as its condition holds and test machines are often loaded.
PATIENCE_SECONDS = 60

# Below the range that the kernel gives to outgoing connections, so none takes a port before its server binds it.
# The random order keeps parallel test runs apart.
_ports = itertools.cycle(random.SystemRandom().sample(range(12_000, 32_000), 20_000))


def free_port():
    """A loopback port that nothing listens on and that this run has not handed out."""
    for port in itertools.islice(_ports, 1000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no free port on 127.0.0.1")


def heed_interrupts():
    """A shell starts a background job with SIGINT ignored, and the job's own children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def unwind_on_signals():
    """SIGINT and SIGTERM both unwind the program, which ends the processes that it started."""
    heed_interrupts()
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


def is_listening(port):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(("127.0.0.1", port)) == 0


def process_exists(pid):
    """True of a zombie too."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def wait_until(condition, what, timeout=PATIENCE_SECONDS):
    """Polls `condition` and returns its first true value. It blocks: from async code, use `asyncio.to_thread`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.02)
    return value


def environment(extra=None):
    """This process's environment with .tools on PATH and without the developer's own gateway settings."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MCP_GATEWAY_")}
    return {**inherited, "PATH": SEARCH_PATH, **(extra or {})}


def run(command, *, env=None, timeout=2 * PATIENCE_SECONDS, check=True, stdin="", cwd=None):
    """Runs a command to its end and returns the `CompletedProcess`. A failure shows the command's output."""
    command = [str(part) for part in command]
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, env=environment(env), cwd=cwd, timeout=timeout
    )
    if check and done.returncode != 0:
        raise AssertionError(f"{shlex.join(command)} exited {done.returncode}\n{done.stdout}\n{done.stderr}")
    return done


class Process:
    """A background process in a process group of its own. Its output goes to a file, so it never blocks on a pipe."""

    def __init__(self, command, log_path, *, env=None, cwd=None):
        self.command = [str(part) for part in command]
        self._log_path = Path(log_path)
        with self._log_path.open("ab") as log:
            self._popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(env),
                cwd=cwd,
                start_new_session=True,
            )
        self.pid = self._popen.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def running(self):
        return self._popen.poll() is None

    def logs(self):
        """Standard error and standard output so far, as text."""
        return self._log_path.read_text(errors="replace")

    stop_signal = signal.SIGTERM

    def wait_listening(self, *ports):
        """Returns once every port accepts connections. Fails at once, with the output, if the process ends first."""

        def listening():
            if not self.running:
                raise AssertionError(f"{shlex.join(self.command)} exited {self._popen.returncode}\n{self.logs()}")
            return all(is_listening(port) for port in ports)

        wait_until(listening, f"{shlex.join(self.command)} to listen on {ports}")

    def send_signal(self, number):
        self._popen.send_signal(number)

    def wait(self, timeout=PATIENCE_SECONDS):
        """The exit status, once the process has ended."""
        return self._popen.wait(timeout)

    def kill(self):
        """Ends the process and its group with no chance to clean up."""
        if self.running:
            os.killpg(self.pid, signal.SIGKILL)
        return self.wait()

    def stop(self, grace=3):
        """Asks the process to end, kills it if it outlasts `grace` seconds, and returns the exit status."""
        self.send_signal(self.stop_signal)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(grace)
        return self.kill()
