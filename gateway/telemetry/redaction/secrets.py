"""What recordings, the console and the wire log agree on about secrets."""

import fnmatch
import re
from collections.abc import Iterable

# Shorter values would be found by chance in unrelated text.
SHORTEST_SECRET = 6
_LONGEST_NAME = 64


class SecretNames:
    """Matches the names of members against globs, whatever their case, `_` and `-`."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._pattern = re.compile("|".join(fnmatch.translate(_folded(glob)) for glob in globs) or "(?!)")

    def match(self, name: str) -> bool:
        return self._pattern.match(_folded(name[-_LONGEST_NAME:])) is not None


def spellings(credential: str) -> set[str]:
    """With and without a scheme such as `Bearer`."""
    return {credential, credential.rpartition(" ")[2]}


def _folded(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
