"""Copy-on-write edits. Each returns its argument itself when nothing changes or the shape is not the expected one."""

from collections.abc import Callable

from gateway_rules.model import Json

Edit = Callable[[Json], Json]


def without(value: Json, *keys: str) -> Json:
    edited = value
    for key in keys:
        if key in value:
            if edited is value:
                edited = value.copy()
            del edited[key]
    return edited


def edit_object(value: Json, key: str, edit: Edit) -> Json:
    """Edit the object at `key`."""
    old = value.get(key)
    if not isinstance(old, dict):
        return value
    new = edit(old)
    return value if new is old else {**value, key: new}


def edit_items(value: Json, key: str, edit: Edit) -> Json:
    """Edit each object in the array at `key`."""
    items = value.get(key)
    if not isinstance(items, list):
        return value
    edited = None
    for index, old in enumerate(items):
        if isinstance(old, dict) and (new := edit(old)) is not old:
            if edited is None:
                edited = items.copy()
            edited[index] = new
    return value if edited is None else {**value, key: edited}


def edit_values(value: Json, edit: Edit) -> Json:
    """Edit each member that is an object."""
    changes = {key: new for key, old in value.items() if isinstance(old, dict) and (new := edit(old)) is not old}
    return {**value, **changes} if changes else value


def without_inside(value: Json, key: str, *keys: str) -> Json:
    """Remove `keys` from the object at `key`, and that object too if nothing else was in it."""
    old = value.get(key)
    if not isinstance(old, dict):
        return value
    new = without(old, *keys)
    if new is old:
        return value
    return {**value, key: new} if new else without(value, key)
