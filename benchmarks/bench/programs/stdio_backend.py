"""The legacy backend on standard input and output, slow to start as real ones are. Usage: stdio_backend SECONDS"""

import sys
import time

import orjson

from benchmarks.bench.programs.tools import LegacySession


class Output:
    def send(self, data):
        sys.stdout.buffer.write(data + b"\n")
        sys.stdout.buffer.flush()

    finish = send


def main(start_seconds):
    time.sleep(float(start_seconds))
    session = LegacySession()
    for line in sys.stdin.buffer:
        message = orjson.loads(line)
        if "method" in message and "id" in message:
            session.request(message, Output())
        else:
            session.notice(message)


if __name__ == "__main__":
    main(*sys.argv[1:])
