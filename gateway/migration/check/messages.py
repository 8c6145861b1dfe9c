"""What happens to one message on its way to a client of the target revision."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, get_args

from mcp_types import methods
from pydantic import ValidationError

from gateway.core.wire import codec
from gateway.core.wire.codec import Json
from gateway_rules import LATEST_LEGACY, Rule, Translation, Untranslatable
from gateway_rules.shapes import choices, form_fields

_MOST_PROBLEMS = 3


@dataclass(slots=True)
class CheckedMessage:
    """What translating one message for the target revision showed."""

    # The rules without which the client would not get what it needs.
    needed: list[Rule] = field(default_factory=list)
    refused: Untranslatable | None = None
    # Why the official types reject the message even after translation.
    problem: str | None = None


class MessageChecker:
    """Translates messages for the target revision, and validates them with the official types."""

    def __init__(self, target: str, source: str) -> None:
        self._target = target
        self._fired: list[Rule] = []
        self._translation = Translation(target, source, dumps=codec.dumps_text, fired=self._fired.append)

    def result(self, method: str, params: Json, result: Json) -> CheckedMessage:
        def problem(value: Json) -> None:
            official = methods.SERVER_RESULTS.get((method, self._target))
            # Almost anything passes for an `input_required` result, which this one is not.
            models: tuple[Any, ...] = get_args(official) or (official,)
            for model in filter(None, models):
                if model.__name__ != "InputRequiredResult":
                    model.model_validate(value, by_name=False)

        return self._check(lambda: self._translation.result(method, params, result), problem)

    def question(self, method: str, params: Json) -> CheckedMessage:
        def problem(value: Json) -> str | None:
            # 2026-07-28 has no requests from servers, but its questions have the same parameters.
            revision = min(self._target, LATEST_LEGACY)
            if (method, revision) in methods.SERVER_REQUESTS:
                named = {"elicitationId": "the gateway's"} if value.get("mode") == "url" else {}
                methods.parse_server_request(method, revision, named | value)
            odd = [name for name, schema in form_fields(value).items() if not _is_form_field(schema)]
            return f"the field {odd[0]!r} is not a string, a number, a boolean or a choice" if odd else None

        return self._check(lambda: self._translation.question(method, params)[0], problem)

    def error(self, method: str, params: Json, error: Json) -> CheckedMessage:
        return self._check(lambda: self._translation.error(method, params, error), lambda value: None)

    def _check(self, translate: Callable[[], Json], problem: Callable[[Json], str | None]) -> CheckedMessage:
        self._fired.clear()
        try:
            translated = translate()
        except Untranslatable as refusal:
            return CheckedMessage(refused=refusal)
        needed = [rule for rule in self._fired if rule.advice is not None]
        try:
            return CheckedMessage(needed, problem=problem(translated))
        except ValidationError as error:
            return CheckedMessage(needed, problem=_problems(error))


def _is_form_field(schema: object) -> bool:
    """The official Python types leave a form's fields unchecked."""
    if not isinstance(schema, dict):
        return False
    if schema.get("type") == "array":
        return choices(schema.get("items")) is not None
    return schema.get("type") in ("string", "number", "integer", "boolean")


def _problems(error: ValidationError) -> str:
    """Each branch of a union fails in its own way. The deepest failures come from the branch that was meant."""
    found: dict[tuple[str, ...], str] = {}
    for item in error.errors(include_input=False, include_url=False):
        # Steps that name a branch of a union are no part of the message.
        place = tuple(step for step in map(str, item["loc"]) if step and not step[0].isupper() and "[" not in step)
        found.setdefault(place, item["msg"])
    deepest = max(map(len, found))
    problems = [f"{'.'.join(place) or 'the message'}: {text}" for place, text in found.items() if len(place) == deepest]
    return "; ".join(problems[:_MOST_PROBLEMS])
