"""Servers that are deployed again, and clients that move between replicas."""

import base64
import copy

# The state key that replicas share.
KEY = base64.b64encode(b"k" * 32).decode()


def at(client, gateway):
    moved = copy.copy(client)
    moved.url = gateway.url
    return moved


def redeploy(server, revision):
    """As a restart would, it ends every session and stream."""
    server.revision = revision
    while server.sessions:
        server.sessions.popitem()[1].stream_ends.set()
    for turn in server.listens:
        turn.drop()
