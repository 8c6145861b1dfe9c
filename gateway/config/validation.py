"""What happens before and after pydantic validates a file's values.

Before, each value is read as the type of its setting, because the same word can be a switch, a text or a path.
After, pydantic's errors are put in words for an operator. They never quote a value, which may be a secret.
"""

import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from gateway.config.files import Location
from gateway.config.values import SWITCH_WORDS


def kinds_of(annotation: Any) -> list[Any]:
    """The alternatives of a type."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return kinds_of(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [kind for alternative in get_args(annotation) for kind in kinds_of(alternative)]
    return [annotation]


def is_section(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel)


def member_type(annotation: Any, name: str) -> Any:
    """None if the type has no such member."""
    for kind in kinds_of(annotation):
        if is_section(kind) and name in kind.model_fields:
            return kind.model_fields[name].annotation
        if get_origin(kind) is dict:
            return get_args(kind)[1]
    return None


def resolve_path(text: str, base: Path | None) -> Path:
    """Links are not followed, because Kubernetes updates a mounted file by moving a link."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - unlike pathlib, it leaves an unknown ~user alone
    return path if base is None else base / path


def conform(value: Any, annotation: Any, base: Path | None) -> Any:
    """Relative paths resolve against `base`. What does not fit is left for validation to report."""
    kinds = kinds_of(annotation)
    if isinstance(value, dict):
        members = {name: (member, member_type(annotation, name)) for name, member in value.items()}
        return {
            name: conform(member, kind, base)
            for name, (member, kind) in members.items()
            if not (member is None and _may_be_left_empty(annotation, kind))
        }
    if isinstance(value, list):
        item = next((get_args(kind)[0] for kind in kinds if get_origin(kind) is list), None)
        return [conform(member, item, base) for member in value]
    if value is None:
        return None
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if bool in kinds:
        return SWITCH_WORDS.get(text.strip().lower(), value)
    if Path in kinds:
        return resolve_path(text, base) if text else None
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    if choices:
        return next((choice for choice in choices if str(choice) == text.strip().lower()), value)
    return text if str in kinds or any(get_origin(kind) is list for kind in kinds) else value


def _may_be_left_empty(owner: Any, annotation: Any) -> bool:
    """A section or a list whose lines are all commented out."""
    is_group = any(is_section(kind) or get_origin(kind) in (dict, list) for kind in kinds_of(annotation))
    return is_group and any(is_section(kind) for kind in kinds_of(owner))


_ALTERNATIVE = re.compile(r"bool|(function-\w+|list|dict|literal)?\[.+\]")
# The release in which each former setting went.
_REMOVED = {"resume_get_stream": "0.3.0", "skip_question_window": "0.3.0"}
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
    if problem["type"] == "string_too_short" and problem["ctx"]["min_length"] > 1:
        return f"expected at least {problem['ctx']['min_length']} characters"
    if problem["type"] != "extra_forbidden":
        message = str(problem["msg"]).removeprefix("Value error, ")
        return _CAUSES.get(problem["type"]) or re.sub("^Input should be", "expected", message)
    *around, name = problem["loc"]
    if name in _REMOVED:
        return f"this {noun} was removed in {_REMOVED[name]}; delete it"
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
