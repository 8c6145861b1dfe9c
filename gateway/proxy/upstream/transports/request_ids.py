"""Request ids that no other session, replica or run of the gateway uses.

The Python SDK 1.x names a resumable stream by its request's id alone, in one store for all sessions. Two sessions
with the same id would be replayed each other's messages.
"""

import itertools
import secrets

# Ordinary clients count from 0, and never get this far.
_LOWEST = 2**40
# A random start below 2^52 leaves every id exact as a JavaScript number, however long the process counts.
_ids = itertools.count(_LOWEST + secrets.randbelow(2**52 - _LOWEST))


def unique_id() -> int:
    return next(_ids)
