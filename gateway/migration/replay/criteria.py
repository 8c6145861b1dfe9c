"""What a replay lets differ, and what it learns."""

import contextlib
import glob
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import get_args

from gateway.migration.paths import Place, spell
from gateway.migration.recording.conversation import RecordedCall
from gateway.migration.recording.redaction import Redactor
from gateway.migration.replay.baseline import Acceptance, Baseline, ProbeKind, Variation, VariationIndex
from gateway.migration.replay.diff import Differ, Noise
from gateway.migration.replay.ids import CallIds
from gateway.migration.replay.ignores import Ignores


@dataclass(slots=True)
class Criteria:
    redactor: Redactor
    ignores: Ignores = field(default_factory=Ignores)
    baseline: Baseline | None = None
    is_learning: bool = False
    # The noise of each call's name, which is a glob.
    _learned: dict[str, set[Noise]] = field(default_factory=dict)
    _used: set[Acceptance] = field(default_factory=set)
    # The baseline's globs that have matched a call.
    _matched: set[str] = field(default_factory=set)

    def differ(self, recorded: RecordedCall, ids: CallIds) -> Differ:
        variations = None if self.baseline is None else self.baseline.variations_of(recorded.subject)
        self._matched.update(variation.call for variation in variations or ())
        differ = Differ(ids, self.ignores, variations, set() if self.is_learning else None)
        with contextlib.suppress(ValueError, OverflowError):
            differ.recorded_at = datetime.fromisoformat(recorded.time or "").astimezone(UTC)
        return differ

    def learn_from(self, name: str, differ: Differ) -> None:
        if differ.learned:
            self._learned.setdefault(differ.ids.as_glob(glob.escape(name)), set()).update(differ.learned)

    def new_variations(self) -> Iterator[Variation]:
        """What was learned, and is not in the baseline yet."""
        for name, noises in sorted(self._learned.items()):
            known = VariationIndex(self.baseline.variations_of(name) if self.baseline else [])
            for noise in sorted(noises, key=lambda noise: (noise.place, noise.kind, noise.after or "")):
                is_implied = noise != (anything := Noise(noise.place, "value")) and anything in noises
                if not is_implied and not known.allows(noise.place, noise.kind, noise.after):
                    entry = {"call": name, "path": spell(noise.place), "as": noise.kind}
                    yield Variation.model_validate(entry | ({} if noise.after is None else {"after": noise.after}))

    def accepts(self, name: str, kind: str, place: Place = ()) -> bool:
        accepted = self.baseline.accepted if self.baseline and not self.is_learning else ()
        covering = [entry for entry in accepted if entry.covers(name, kind, place)]
        self._used.update(covering)
        return bool(covering)

    def warnings(self, *, has_probed: bool, is_filtered: bool) -> Iterator[str]:
        yield from self.ignores.warnings()
        if self.baseline is None or self.is_learning or is_filtered:
            return
        for call in sorted({variation.call for variation in self.baseline.varies} - self._matched):
            yield f"The baseline has values that vary for {call}, and no call of that name was replayed."
        for entry in self.baseline.accepted:
            is_unused = entry not in self._used and entry.reason != Acceptance.UNSTEADY
            if is_unused and (has_probed or entry.kind not in ("not_tested", *get_args(ProbeKind))):
                what = " ".join(filter(None, [entry.kind, entry.path]))
                yield f"The baseline accepts a difference that was not found: {what} of {entry.call}."
