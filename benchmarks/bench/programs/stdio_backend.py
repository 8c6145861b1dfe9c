"""The legacy backend on standard input and output. Usage: stdio_backend START_SECONDS CALL_SECONDS

It is slow to start, as real ones are. Its calls run at the same time, and each takes CALL_SECONDS.
"""

import sys
import threading
import time

import orjson

from benchmarks.bench.programs.tools import LegacySession


class Output:
    _lock = threading.Lock()

    def send(self, data):
        with self._lock:
            sys.stdout.buffer.write(data + b"\n")
            sys.stdout.buffer.flush()

    finish = send


def main(start_seconds, call_seconds):
    time.sleep(start_seconds)
    session = LegacySession()
    for line in sys.stdin.buffer:
        message = orjson.loads(line)
        if call_seconds and message.get("method") == "tools/call":
            threading.Timer(call_seconds, session.request, (message, Output())).start()
        elif "method" in message and "id" in message:
            session.request(message, Output())
        else:
            session.notice(message)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
