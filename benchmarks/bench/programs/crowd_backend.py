"""The legacy backend on standard input and output, which starts no call until a whole crowd has come.

Usage: crowd_backend SIZE. So all the calls run at once, and each question may be any call's.
"""

import sys

import orjson

from benchmarks.bench.programs.stdio_backend import Output
from benchmarks.bench.programs.tools import LegacySession


def main(size):
    session, crowd = LegacySession(), []
    for line in sys.stdin.buffer:
        message = orjson.loads(line)
        if message.get("method") == "tools/call":
            crowd.append(message)
            if len(crowd) == size:
                for call in crowd:
                    session.request(call, Output())
                crowd = []
        elif "method" in message and "id" in message:
            session.request(message, Output())
        else:
            session.notice(message)


if __name__ == "__main__":
    main(int(sys.argv[1]))
