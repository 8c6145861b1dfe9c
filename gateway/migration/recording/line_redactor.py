"""Redacts a recording's lines. A long one goes to a process of its own, which runs this module.

A thread would not do: parsing or searching many megabytes holds the interpreter's lock, and so stops the event loop.
"""

import os
import resource
import subprocess
import sys

from gateway.config.record import RecordSettings
from gateway.core.wire import codec
from gateway.migration.recording.redaction import Redactor

LONG_LINE_BYTES = 2 * 2**20
_TIMEOUT_SECONDS = 300


class LineRedactor:
    def __init__(self, settings: RecordSettings, memory: int | None) -> None:
        """`memory` bounds the other process, so that it fails before the container is killed for it."""
        self._redactor = Redactor(settings)
        self._set_up = [settings.model_dump(mode="json"), memory]

    def redact(self, line: bytes, credentials: list[str]) -> bytes:
        """Returns the line without its secrets. It blocks, so only the writer's thread calls it."""
        if len(line) < LONG_LINE_BYTES:
            return codec.dumps(self._redactor.line(codec.loads(line), credentials))
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=b"\n".join([codec.dumps([*self._set_up, credentials]), line]),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            check=False,
            start_new_session=True,  # Ctrl-C is for the gateway, which waits for this line
        )
        if done.returncode:
            raise OSError(
                0, f"a line of {len(line) / 2**20:.0f} MiB could not be redacted, probably for lack of memory"
            )
        return done.stdout


def _main() -> None:
    settings, memory, credentials = codec.loads(sys.stdin.buffer.readline())
    if memory is not None:
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    redactor = Redactor(RecordSettings.model_validate(settings))
    sys.stdout.buffer.write(codec.dumps(redactor.line(codec.loads(sys.stdin.buffer.read()), credentials)))


if __name__ == "__main__":
    _main()
