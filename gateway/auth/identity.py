"""How a caller's id is built: `KIND:WHO`, then `/DIGEST` if headers or variables set it apart from its namesakes."""

import hashlib


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def variant_of(caller_id: str, *differences: object) -> str:
    return f"{caller_id}/{digest(*differences)}"


def principal_of(caller_id: str) -> str:
    """What limits count by, so that changing a header brings no new allowance."""
    return caller_id.partition("/")[0]
