"""A modern-only server on standard input and output. It answers `server/discover`, and refuses all else."""

import sys

import orjson

from benchmarks.bench.programs.tools import encode

VERSIONS = ["2026-07-28"]
DESCRIPTION = {"resultType": "complete", "supportedVersions": VERSIONS, "capabilities": {"tools": {}}}
REFUSAL = {"code": -32022, "message": "Unsupported protocol version", "data": {"supported": VERSIONS}}

if __name__ == "__main__":
    for message in map(orjson.loads, sys.stdin.buffer):
        if "id" in message:
            outcome = {"result": DESCRIPTION} if message["method"] == "server/discover" else {"error": REFUSAL}
            sys.stdout.buffer.write(encode(id=message["id"], **outcome) + b"\n")
            sys.stdout.buffer.flush()
