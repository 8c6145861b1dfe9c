"""What happens to one message on its way to a client of the target revision."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mcp_types import methods
from pydantic import ValidationError

from gateway.wire import codec
from gateway.wire.codec import Json
from gateway_rules import Rule, Translation, Untranslatable

_MOST_PROBLEMS = 3


@dataclass(slots=True)
class Crossing:
    # The rules without which the client would not get what it needs.
    needed: list[Rule] = field(default_factory=list)
    refused: Untranslatable | None = None
    # Why the official types reject the message even after translation.
    problem: str | None = None


class Examiner:
    def __init__(self, target: str, source: str) -> None:
        self._target = target
        self._fired: list[Rule] = []
        self._translation = Translation(target, source, dumps=codec.dumps_text, fired=self._fired.append)

    def result(self, method: str, params: Json, result: Json) -> Crossing:
        return self._cross(
            lambda: self._translation.result(method, params, result),
            lambda value: methods.validate_server_result(method, self._target, value),
            (method, self._target) in methods.SERVER_RESULTS,
        )

    def question(self, method: str, params: Json) -> Crossing:
        def validate(value: Json) -> None:
            if (method, self._target) not in methods.SERVER_REQUESTS:
                asking = {"resultType": "input_required", "inputRequests": {"": {"method": method, "params": value}}}
                methods.validate_server_result("tools/call", self._target, asking)
            else:  # the gateway supplies the id
                named = {"elicitationId": "id"} if value.get("mode") == "url" else {}
                methods.parse_server_request(method, self._target, named | value)

        return self._cross(lambda: self._translation.question(method, params)[0], validate, True)

    def error(self, method: str, params: Json, error: Json) -> Crossing:
        return self._cross(lambda: self._translation.error(method, params, error), lambda value: None, False)

    def _cross(self, translate: Callable[[], Json], validate: Callable[[Json], object], has_type: bool) -> Crossing:
        self._fired.clear()
        try:
            translated = translate()
        except Untranslatable as refusal:
            return Crossing(refused=refusal)
        crossing = Crossing([rule for rule in self._fired if rule.advice is not None])
        try:
            if has_type:
                validate(translated)
        except ValidationError as error:
            crossing.problem = _problems(error)
        return crossing


def _problems(error: ValidationError) -> str:
    """Of a union, each branch fails in its own way. The deepest failures come from the one that was meant."""
    found: dict[tuple[str, ...], str] = {}
    for item in error.errors(include_input=False, include_url=False):
        # Steps that name a branch of a union are no part of the message.
        place = tuple(step for step in map(str, item["loc"]) if step and not step[0].isupper() and "[" not in step)
        found.setdefault(place, item["msg"])
    deepest = max(map(len, found))
    problems = [f"{'.'.join(place) or 'the message'}: {text}" for place, text in found.items() if len(place) == deepest]
    return "; ".join(problems[:_MOST_PROBLEMS])
