"""Pydantic's errors, in words for an operator. They never quote a value, which may be a secret."""

import difflib
import re
from collections.abc import Iterable
from typing import Any, get_args

from pydantic import BaseModel

from gateway.config.conform import is_section, kinds_of, member_type
from gateway.config.files import Location

_ALTERNATIVE = re.compile(r"bool|(function-\w+|list|dict|literal)?\[.+\]")
_CAUSES = {
    "missing": "this is required",
    "model_type": "expected names with values",
    "dict_type": "expected names with values",
    "list_type": "expected a list",
    "string_type": "expected text",
    "bool_type": "expected true or false",
    "bool_parsing": "expected true or false",
    "int_parsing": "expected a whole number",
    "int_from_float": "expected a whole number",
    "too_short": "this cannot be empty",
    "string_too_short": "this cannot be empty",
}


def location_of(problem: Any) -> Location:
    """Without the steps that name an alternative of a union."""
    return tuple(step for step in problem["loc"] if not _ALTERNATIVE.fullmatch(str(step)))


def describe_problem(
    problem: Any, root: type[BaseModel], noun: str = "setting", also_at_top: Iterable[str] = ()
) -> str:
    if problem["type"] != "extra_forbidden":
        message = str(problem["msg"]).removeprefix("Value error, ")
        return _CAUSES.get(problem["type"]) or re.sub("^Input should be", "expected", message)
    *around, name = problem["loc"]
    here = _names_at(root, around) + ([] if around else list(also_at_top))
    if close := difflib.get_close_matches(str(name), here, n=1, cutoff=0.8):
        return f"unknown {noun}; did you mean {close[0]!r}?"
    if name in _names(root):
        return f"this {noun} belongs in another section; check its indentation"
    close = difflib.get_close_matches(str(name), here, n=1) or difflib.get_close_matches(str(name), _names(root), n=1)
    return f"unknown {noun}" + (f"; did you mean {close[0]!r}?" if close else f"; expected one of {', '.join(here)}")


def _names_at(annotation: Any, location: list[str | int]) -> list[str]:
    for step in location:
        if isinstance(step, int):
            annotation = next((get_args(kind)[0] for kind in kinds_of(annotation) if get_args(kind)), annotation)
        else:
            annotation = member_type(annotation, step)
    return [
        info.alias or name
        for kind in kinds_of(annotation)
        if is_section(kind)
        for name, info in kind.model_fields.items()
    ]


def _names(annotation: Any) -> list[str]:
    if is_section(annotation):
        return [name for key, info in annotation.model_fields.items() for name in (key, *_names(info.annotation))]
    return [name for argument in get_args(annotation) for name in _names(argument)]
