"""Reads a YAML or JSON file as people save it, and remembers the line of each value."""

import codecs
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.config.values import ConfigError

Location = tuple[str | int, ...]

MAX_FILE_BYTES = 16 * 2**20
# Aliases can make a small file expand without end.
_MAX_VALUES = 500_000
_MAX_DEPTH = 64
_TAG = "tag:yaml.org,2002:"
_SCALAR_TAGS = {_TAG + name for name in ("str", "int", "float", "bool", "null", "timestamp", "value", "merge")}
# YAML allows a tab after a name, before a comment and at the end of a line, but the parser does not.
_SEPARATING_TAB = re.compile(r"^ *+(?:- )?[\w.-]++:[ \t]++|(?<![ \t])[ \t]++(?=#|$)", re.M)
_CURLY_QUOTES = tuple("\u201c\u201d\u201e\u2018\u2019\u201a\u00ab\u00bb")
# Not the joiners, which emoji and some scripts need.
_INVISIBLE = re.compile("[\u00a0\u2000-\u200b\u200e\u200f\u202f\u2060\u3000\ufeff]")


@dataclass
class Document:
    """A file's values, and the line of each."""

    path: Path
    data: dict[str, Any]
    lines: dict[Location, int] = field(default_factory=dict)

    def line(self, location: Sequence[str | int]) -> int | None:
        """Of the value, or of the nearest one around it."""
        around = (tuple(location[:length]) for length in range(len(location), 0, -1))
        return next((self.lines[outer] for outer in around if outer in self.lines), None)

    def place(self, location: Sequence[str | int]) -> str:
        line = self.line(location)
        return str(self.path) if line is None else f"{self.path}:{line}"


def read_document(path: Path) -> Document:
    roots = [root for root in _compose(path, read_text(path)) if root.tag != _TAG + "null"]
    if len(roots) > 1:
        raise ConfigError(f"{path}:{roots[1].start_mark.line + 1}: a second document starts here; remove the ---")
    if not roots:
        return Document(path, {})
    if roots[0].id != "mapping":
        raise ConfigError(f"{path}:{roots[0].start_mark.line + 1}: expected names with values at the top level")
    builder = _ValueBuilder(path)
    data = builder.value(roots[0], ())
    # For editors, and for values that are only there to be aliased.
    own = {name: value for name, value in data.items() if name != "$schema" and not name.startswith("x-")}
    return Document(path, own, builder.lines)


def read_toml(path: Path) -> Document:
    """The parser gives no lines, so a value has that of its table's heading."""
    text = read_text(path)
    try:
        document = Document(path, tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: this is not valid TOML: {error}") from None
    for number, line in enumerate(text.split("\n"), 1):
        if heading := re.match(r"\s*\[([^\]]+)\]", line):
            names = re.findall(r'"([^"]*)"|([\w-]+)', heading[1])
            document.lines[tuple(quoted or bare for quoted, bare in names)] = number
    return document


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: the file is larger than {MAX_FILE_BYTES // 2**20} MiB")
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from None
    if "\0" in text[:4]:
        raise ConfigError(f"{path}:1: this is not UTF-8; save the file as UTF-8")
    return text


def _compose(path: Path, text: str) -> list[Any]:
    # Imported here because a gateway that is started with flags alone never needs it.
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    text = re.sub(r"\r\n?", "\n", text)
    if text.lstrip().startswith(("{", "//", "/*")):
        from gateway.config.json_comments import without_comments

        text = without_comments(text)
    try:
        try:
            return list(YAML(typ="safe", pure=True).compose_all(text))
        except YAMLError:
            if "\t" not in text:
                raise
            return list(YAML(typ="safe", pure=True).compose_all(_SEPARATING_TAB.sub(_as_spaces, text)))
    except RecursionError:
        raise ConfigError(f"{path}: the values nest too deeply") from None
    except (YAMLError, ValueError, AssertionError, OverflowError) as error:
        raise ConfigError(_syntax_problem(path, text, error)) from None


def _as_spaces(found: re.Match[str]) -> str:
    return found[0].replace("\t", " ")


def _syntax_problem(path: Path, text: str, error: Exception) -> str:
    """The parser's own message would quote the line, which may hold a secret."""
    mark, opened = getattr(error, "problem_mark", None), getattr(error, "context_mark", None)
    cause = getattr(error, "problem", None) or getattr(error, "reason", None) or "this is not valid YAML"
    context = getattr(error, "context", None) or ""
    line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
    if "'\\t'" in cause:
        cause = "YAML takes spaces here, not a tab"
    elif "'`'" in cause:
        cause = "remove the Markdown code fence, or put a value that starts with ` in quotes"
    elif "alias" in cause or "alias" in context:
        cause = "a value that starts with * is an alias, and no anchor has this name; put a glob in quotes"
    elif "escape" in cause:
        cause = "a backslash in double quotes starts an escape; double it"
    elif "mapping values are not allowed" in cause:
        cause = "unexpected colon; check the indentation, and put a value that holds ': ' in quotes"
    elif opened is not None and opened.line != line:
        cause = f"{cause} ({context} that starts on line {opened.line + 1})"
    if odd := _INVISIBLE.search("\n".join(text.split("\n")[max(0, line - 1) : line + 1])):
        cause += f"; there is an invisible character (U+{ord(odd[0]):04X}) here or on the line above"
    return f"{path}:{line + 1}: {cause}"


class _ValueBuilder:
    """Makes plain values of the parser's nodes."""

    def __init__(self, path: Path) -> None:
        self.lines: dict[Location, int] = {}
        self._path = path
        self._count = 0

    def _error(self, node: Any, cause: str) -> ConfigError:
        return ConfigError(f"{self._path}:{node.start_mark.line + 1}: {cause}")

    def value(self, node: Any, location: Location, depth: int = 0) -> Any:
        self._count += 1
        if self._count > _MAX_VALUES or depth > _MAX_DEPTH:
            raise self._error(node, "the values nest too deeply, or aliases make too many of them")
        if node.id == "scalar":
            return self._scalar(node)
        if node.id == "mapping":
            return self._mapping(node, location, depth + 1)
        for index, item in enumerate(node.value):
            self.lines[(*location, index)] = item.start_mark.line + 1
        return [self.value(item, (*location, index), depth + 1) for index, item in enumerate(node.value)]

    def _mapping(self, node: Any, location: Location, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag == _TAG + "merge":
                for source in value.value if value.id == "sequence" else [value]:
                    if source.id != "mapping":
                        raise self._error(key, "<< takes an alias of names with values")
                    inherited = self.value(source, location, depth) | inherited
        own: dict[str, Any] = {}
        for key, value in node.value:
            if key.id != "scalar":
                raise self._error(key, "expected a name here; put a value that starts with { or [ in quotes")
            if key.tag == _TAG + "merge":
                continue
            name = self._text(key)
            if name in own:
                raise self._error(key, f"duplicate key {name!r}; the first is on line {self.lines[(*location, name)]}")
            self.lines[(*location, name)] = key.start_mark.line + 1
            own[name] = self.value(value, (*location, name), depth)
        return inherited | own

    def _scalar(self, node: Any) -> Any:
        """What a type would respell (1.10, 0755, True, 2025-11-25) stays text, for the setting to interpret."""
        text, kind = self._text(node), node.tag.removeprefix(_TAG)
        if kind == "null":
            return None
        if kind == "bool" and text in ("true", "false"):
            return text == "true"
        if kind == "int" and re.fullmatch(r"0|-?[1-9][0-9]{0,30}", text):
            return int(text)
        if kind == "float" and re.fullmatch(r"-?[0-9]+\.[0-9]+", text) and repr(float(text)) == text:
            return float(text)
        return text

    def _text(self, node: Any) -> str:
        text: str = node.value
        if node.tag not in _SCALAR_TAGS:
            raise self._error(node, "a value that starts with ! is a tag, and none is supported; put it in quotes")
        if node.style in (None, ""):
            # Pasted from a document, such a glob would load and then match nothing.
            if text.startswith(_CURLY_QUOTES):
                raise self._error(node, "this value is in typographic quotes; use straight ones")
            if odd := _INVISIBLE.search(text):
                raise self._error(node, f"there is an invisible character here (U+{ord(odd[0]):04X}); retype the line")
        if "\0" in text:
            raise self._error(node, "this value has a NUL character, which no path, variable or header can hold")
        try:
            return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes an emoji as two halves
        except UnicodeDecodeError:
            raise self._error(node, "this value has half of a surrogate pair") from None
