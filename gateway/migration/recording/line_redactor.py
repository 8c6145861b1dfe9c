"""Redacts a recording's lines. A long one goes to a process of its own, which runs this module.

A thread would not do: parsing or searching many megabytes holds the interpreter's lock, and so stops the event loop.
"""

import os
import subprocess
import sys
from collections.abc import Iterable

from gateway.config.record import RecordSettings
from gateway.migration.recording.redaction import Redactor
from gateway.wire import codec

LONG_LINE_BYTES = 2 * 2**20
_TIMEOUT_SECONDS = 300


class LineRedactor:
    def __init__(self, settings: RecordSettings, own_credentials: Iterable[str]) -> None:
        credentials = list(own_credentials)
        self._redactor = Redactor(settings, credentials)
        self._set_up = [settings.model_dump(mode="json"), credentials]

    def redact(self, line: bytes, credentials: list[str]) -> bytes:
        """It blocks."""
        if len(line) < LONG_LINE_BYTES:
            return codec.dumps(self._redactor.line(codec.loads(line), credentials))
        return subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=b"\n".join([codec.dumps([*self._set_up, credentials]), line]),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            check=True,
            start_new_session=True,  # Ctrl-C is for the gateway, which waits for this line
        ).stdout


def _main() -> None:
    settings, own_credentials, credentials = codec.loads(sys.stdin.buffer.readline())
    redactor = Redactor(RecordSettings.model_validate(settings), own_credentials)
    sys.stdout.buffer.write(codec.dumps(redactor.line(codec.loads(sys.stdin.buffer.read()), credentials)))


if __name__ == "__main__":
    _main()
