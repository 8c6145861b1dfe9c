"""What the backend and the clients agree on."""

import functools
import itertools
import zlib

import orjson

MODERN = "2026-07-28"
LEGACY = "2025-11-25"
META = "io.modelcontextprotocol/"
RESOURCE = "bench://ticker"


@functools.cache
def table(size):
    """About `size` bytes of JSON: many small records, which are dearer to parse than one long string."""
    rows, length = [], 0
    for number in itertools.count():
        row = {
            "id": number,
            "name": f"record {number:07}",
            "score": number * 7919 % 10007 / 100,
            "active": number % 3 == 0,
            "tags": ["alpha", "beta"],
            "owner": {"team": f"team-{number % 50}", "manager": None},
        }
        rows.append(orjson.dumps(row))
        length += len(rows[-1]) + 1
        if length >= size:
            break
    return b'{"rows":[' + b",".join(rows) + b"]}"


@functools.cache
def document(size):
    """A JSON string of about `size` bytes. It holds a table, as many tools' texts do, so it is full of escapes."""
    return orjson.dumps(table(int(0.83 * size)).decode())


def checksum(data):
    return f"{len(data)} bytes, {zlib.crc32(data):08x}"
