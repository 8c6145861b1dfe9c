"""Reads each value as the type of its setting: the same word can be a switch, a text or a path."""

import os
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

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
