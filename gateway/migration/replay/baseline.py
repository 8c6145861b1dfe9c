"""The baseline file: what varies by itself, which differences are accepted, and what the old server listed."""

import io
import itertools
import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from gateway.config.files import read_document, read_text
from gateway.config.validation import describe_problem, location_of
from gateway.config.values import ConfigError, Section
from gateway.core.wire import codec
from gateway.core.wire.codec import Json
from gateway.migration.paths import Paths, Place, last_name

VERSION = 1
VariationKind = Literal["id", "time", "number", "order", "value"]
ProbeKind = Literal[
    "refusal_ignored",
    "unasked_answer_accepted",
    "invalid_answer_accepted",
    "work_repeated",
    "altered_state_accepted",
    "state_not_bound",
    "state_in_one_process",
]
DifferenceKind = Literal[
    "outcome_changed",
    "error_text_hidden",
    "arguments_refused",
    "call_failed",
    "question_added",
    "question_changed",
    "question_dropped",
    "notification_changed",
    "definition_changed",
    "not_tested",
    ProbeKind,
]
ListMethod = Literal["tools/list", "prompts/list", "resources/list", "resources/templates/list"]

_NEW_FILE = f"""\
# A baseline for `mcp-era-gateway replay --baseline`. Read it, edit it, and keep it with the recording.
version: {VERSION}

# Differences that you intend, such as:
#   - {{call: get_invoice, path: result.structuredContent.currency, reason: new in 2.0}}
accepted:

# What differed when the old server was compared with its own recording. It must still be there, with its type.
# `as` is id, time, number, order or value. In a sentence, `after` is the word that comes before it.
varies:
"""


def _path(text: str) -> str:
    try:
        Paths([text])
    except ConfigError as error:
        raise ValueError(str(error)) from None
    return text.strip()


def _listed(value: Any) -> Any:
    """A heading with nothing under it is an empty list."""
    return [] if value is None else value


def _definition(text: Any) -> Any:
    """Each is JSON in a string, because YAML would respell its numbers."""
    try:
        return codec.loads(text.encode()) if isinstance(text, str) else text
    except codec.InvalidJsonError:
        raise ValueError("this is not JSON; delete `definitions`, and run --learn again") from None


Definition = Annotated[Json, BeforeValidator(_definition)]
PathPattern = Annotated[str, AfterValidator(_path)]
Glob = Annotated[str, Field(min_length=1), AfterValidator(str.strip)]


class BaselineEntry(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    call: Glob = "*"
    reason: str | None = None

    def is_for(self, name: str) -> bool:
        return name == self.call or fnmatchcase(name, self.call)


class Variation(BaselineEntry):
    path: PathPattern
    kind: VariationKind = Field(alias="as")
    after: str | None = None

    @model_validator(mode="after")
    def _not_in_a_question(self) -> Self:
        if self.path.removeprefix("$.").partition(".")[0].partition("[")[0] == "questions":
            raise ValueError("a question cannot vary, because its recorded answer was given for the recorded words")
        return self

    @model_validator(mode="after")
    def _after_is_a_word(self) -> Self:
        if self.after is None and "after" in self.model_fields_set:
            raise ValueError("`after` is empty, which would let every word vary; put a # in quotes")
        return self

    @cached_property
    def _paths(self) -> Paths:
        return Paths([self.path])

    @cached_property
    def last_name(self) -> str | None:
        return last_name(self.path)

    def allows(self, place: Place, kind: VariationKind, after: str | None) -> bool:
        is_kind = self.kind == kind or (self.kind == "value" and kind != "order")
        return is_kind and self.after in (None, after) and self._paths.match(place)


class VariationIndex:
    """A baseline may have a variation for each value of a large result, so they are not searched one by one."""

    def __init__(self, variations: Iterable[Variation]) -> None:
        self._by_ending: dict[tuple[str | None, str | None], list[Variation]] = {}
        for variation in variations:
            self._by_ending.setdefault((variation.last_name, variation.after), []).append(variation)

    def allows(self, place: Place, kind: VariationKind, after: str | None) -> bool:
        endings = itertools.product([*place[-1:], None], {after, None})
        return any(entry.allows(place, kind, after) for ending in endings for entry in self._by_ending.get(ending, ()))


class Acceptance(BaselineEntry):
    # The reason of an entry that `compare` made.
    UNSTEADY: ClassVar[str] = "the old server differs from itself here"

    path: PathPattern | None = None
    kind: DifferenceKind | None = None

    @model_validator(mode="after")
    def _names_a_difference(self) -> Self:
        if self.path is None and self.kind is None:
            raise ValueError("give the difference's path or kind, or this would accept every difference")
        return self

    @cached_property
    def _paths(self) -> Paths:
        return Paths(filter(None, [self.path]))

    def covers(self, name: str, kind: str, place: Place) -> bool:
        is_inside = self.path is None or any(self._paths.match(place[:end]) for end in range(1, len(place) + 1))
        return self.is_for(name) and self.kind in (None, kind) and is_inside


def _version(value: Any) -> Any:
    if isinstance(value, bool) or str(value).strip() not in (str(VERSION), f"{VERSION}.0"):
        raise ValueError(f"this gateway reads version {VERSION} of the baseline")
    return VERSION


class Baseline(Section):
    version: Annotated[int, BeforeValidator(_version)]
    accepted: Annotated[list[Acceptance], BeforeValidator(_listed)] = Field(default_factory=list)
    varies: Annotated[list[Variation], BeforeValidator(_listed)] = Field(default_factory=list)
    definitions: dict[ListMethod, Annotated[list[Definition], BeforeValidator(_listed)]] | None = None

    def variations_of(self, name: str) -> list[Variation]:
        return [variation for variation in self.varies if variation.is_for(name)]


def load_baseline(path: Path) -> Baseline:
    document = read_document(path)
    if not document.data:
        raise ConfigError(f"{path}:1: the file is empty; `replay --learn` writes a baseline")
    try:
        return Baseline.model_validate(document.data)
    except ValidationError as error:
        lines = []
        for problem in error.errors(include_input=False):
            location = location_of(problem)
            subject = ".".join(step for step in location if isinstance(step, str))
            lines.append(
                f"{path}:{document.line(location) or 1}: {subject}: {describe_problem(problem, Baseline, 'key')}"
            )
        raise ConfigError("\n".join(dict.fromkeys(lines))) from None


def save_baseline(path: Path, entries: Iterable[Variation | Acceptance], definitions: dict[str, list[Json]]) -> None:
    """Adds the entries that the file lacks, and replaces its definitions. What people wrote there stays."""
    from ruamel.yaml import YAML
    from ruamel.yaml.comments import CommentedMap
    from ruamel.yaml.error import YAMLError

    yaml = YAML()
    yaml.width = 2**30
    yaml.indent(sequence=4, offset=2)
    try:
        content = yaml.load(read_text(path) if path.exists() and path.stat().st_size else _NEW_FILE)
    except YAMLError:
        raise ConfigError(f"{path}: --learn can add only to plain YAML, without tabs or // comments") from None
    present = {frozenset(line.items()) for heading in ("varies", "accepted") for line in content.get(heading) or ()}
    for entry in entries:
        heading = "varies" if isinstance(entry, Variation) else "accepted"
        members = entry.model_dump(by_alias=True, exclude_none=True)
        if not content.get(heading):
            content[heading] = []
        if frozenset(members.items()) not in present:
            content[heading].append(line := CommentedMap(members))
            line.fa.set_flow_style()
    if "definitions" not in content:
        content.yaml_set_comment_before_after_key("definitions", "\nWhat the old server listed. --learn rewrites this.")
    content["definitions"] = {method: list(map(codec.dumps_text, items)) for method, items in definitions.items()}
    yaml.dump(content, text := io.StringIO())
    # The file holds people's edits, so a failed write must leave it as it was.
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(text.getvalue(), encoding="utf-8")
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise ConfigError(f"{path}: {error.strerror}") from None
