"""`--ignore` and `--ignore-text`, and what each of them turned out to hide."""

import re
from collections.abc import Iterable, Iterator

from gateway.migration.paths import Paths, Place, spell


class Ignores:
    def __init__(
        self, paths: Iterable[str] = (), patterns: Iterable[re.Pattern[str]] = (), *, in_questions: bool = False
    ) -> None:
        # Whether a question that differs only in what is ignored gets its recorded answer.
        self.in_questions = in_questions
        self._paths = {text: Paths([text]) for text in paths}
        self._patterns = list(patterns)
        self._unused = {*self._paths, *self._patterns}
        # For each flag and each sort of serious change that it hid, the first place.
        self._hidden: dict[tuple[str, str], str] = {}

    def path_at(self, place: Place) -> str | None:
        """The flag that covers exactly this place."""
        matching = [text for text, paths in self._paths.items() if paths.match(place)]
        self._unused.difference_update(matching)
        return matching[0] if matching else None

    def path_around(self, place: Place) -> str | None:
        return next(filter(None, (self.path_at(place[:length]) for length in range(1, len(place) + 1))), None)

    def masked(self, text: str) -> str:
        for pattern in self._patterns:
            text, matches = pattern.subn("\0", text)
            if matches:
                self._unused.discard(pattern)
        return text

    def note_hidden(self, path: str, what: str, place: Place) -> None:
        self._hidden.setdefault((path, what), spell(place))

    def warnings(self) -> Iterator[str]:
        for (path, what), place in self._hidden.items():
            yield f"--ignore {path} hid {what}, at {place}. A baseline from --learn would not."
        yield from (f"--ignore {path} matched nothing." for path in self._paths if path in self._unused)
        for pattern in self._patterns:
            if pattern in self._unused:
                yield f"--ignore-text {pattern.pattern} matched nothing."
