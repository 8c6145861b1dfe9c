"""Globs for names and URIs: `*` is any text and `?` is one character."""

import fnmatch
import posixpath
import re
from collections.abc import Iterable
from urllib.parse import unquote

_EXPRESSION = re.compile(r"\{[^{}]+\}")
_SIMPLE_EXPRESSION = re.compile(r"\{[\w,]+\}")
_URI = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*:)?(//[^/?#]*)?([^?#]*)(\?[^#]*)?(#.*)?", re.S)
_BLANKS = "".join(map(chr, range(0x21)))


def _regex(glob: str) -> str:
    # fnmatch's regexes do not backtrack across stars. Brackets occur in URIs, so they stand for themselves.
    return fnmatch.translate(glob.replace("[", "[[]"))


def compile_globs(globs: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(_regex, globs)))


def normal_uri(uri: str, *, is_glob: bool = False) -> str:
    """The resource that a server probably takes the URI for, as URL parsers and file systems read it."""
    parts = _URI.fullmatch(re.sub(r"[\t\n\r]", "", uri.strip(_BLANKS)).replace("\\", "/"))
    assert parts is not None  # every part is optional
    scheme, host, path, query, fragment = (part or "" for part in parts.groups())
    scheme, host, path = scheme.lower(), unquote(host).lower(), unquote(path).replace("\\", "/")
    if scheme == "file:":
        host, query = "//" if host in ("", "//localhost") else host, query if is_glob else ""
        path = path if path.startswith("/") or is_glob else f"/{path}"
    if path.startswith("/"):
        is_folder = path.endswith(("/", "/.", "/.."))
        path = posixpath.normpath("/" + path.lstrip("/")).rstrip("/") + ("/" if is_folder else "")
    return f"{scheme}{host}{path}{unquote(query)}{fragment if is_glob else ''}"


class _UriGlob:
    """A URI template's expressions match what they can expand to."""

    def __init__(self, glob: str) -> None:
        self._regex = re.compile(_regex(_EXPRESSION.sub("*", glob)))
        rest = _SIMPLE_EXPRESSION.sub("", glob)
        # A simple expression never expands to a slash.
        self._slashes = None if rest == glob or "*" in rest or "{" in rest else rest.count("/")

    def matches(self, uri: str) -> bool:
        return self._slashes in (None, uri.count("/")) and self._regex.match(uri) is not None


class Uri:
    """A URI or the text of a template, with the other spellings that a server may take for the same resource."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.normal = normal_uri(text)
        self.loose = {self.normal, self.normal.partition("?")[0].rstrip("/")}


class UriGlobs:
    """A rule's resource patterns."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._globs = [(glob, _UriGlob(glob), _UriGlob(_normal_glob(glob))) for glob in globs]

    def may_match(self, uri: Uri) -> bool:
        """For a rule that restricts: any spelling is enough."""
        return any(
            as_written.matches(uri.text) or any(map(normal.matches, uri.loose)) for _, as_written, normal in self._globs
        )

    def surely_matches(self, uri: Uri) -> bool:
        """For a rule that permits: `public/../secret` is not under `public`."""
        return any(
            glob == uri.text or (as_written.matches(uri.text) and normal.matches(uri.normal))
            for glob, as_written, normal in self._globs
        )


def _normal_glob(glob: str) -> str:
    # `{?query}` and `{#part}` would be taken for the delimiters themselves.
    return normal_uri(_EXPRESSION.sub(lambda e: e[0] if _SIMPLE_EXPRESSION.match(e[0]) else "*", glob), is_glob=True)


def expand_template(template: str, values: dict[str, object]) -> str:
    """Enough of RFC 6570 to tell which resource a completion suggests."""

    def fill(expression: re.Match[str]) -> str:
        value = values.get(expression[2])
        return expression[0] if value is None else f"{expression[1].strip('+')}{value}"

    return re.sub(r"\{([+/]?)([\w.%]+)\*?\}", fill, template)
