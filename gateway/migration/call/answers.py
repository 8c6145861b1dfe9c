"""Answers that were written down beforehand."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gateway.config.files import read_text
from gateway.config.values import ConfigError
from gateway.config.yaml_syntax import ValueBuilder, parse
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Question
from gateway.core.wire import codec, mcp
from gateway.core.wire.codec import Json
from gateway_rules.shapes import sampling_blocks

_SHAPES = "it needs an `action` for a form or a URL, a `text` for sampling, or `roots`"


def sampled(text: str) -> Json:
    return {"role": "assistant", "content": {"type": "text", "text": text}, "model": "human", "stopReason": "endTurn"}


def wording(question: Question) -> str:
    """What the question says to a person."""
    if question.method == mcp.SAMPLE:
        parts = [question.params.get("systemPrompt")]
        parts += [block.get("text", f"[{block.get('type')}]") for block in sampling_blocks(question.params)]
    else:
        parts = [question.params.get("message"), question.params.get("url")]
    return "\n".join(part for part in parts if isinstance(part, str))


@dataclass(slots=True, eq=False)
class _WrittenAnswer:
    method: str
    when: str
    answer: Json


class _ExactValues(ValueBuilder):
    """A setting keeps `1.10` as text until its type is known. An answer goes to the server as the JSON that it is."""

    def __init__(self, path: Path, text: str) -> None:
        super().__init__(path)
        self._source = text

    def _scalar(self, node: Any) -> Any:
        written = self._source[node.start_mark.index : node.end_mark.index]
        try:
            return codec.loads((written.lower() if node.tag.endswith(":bool") else written).encode())
        except codec.InvalidJsonError:
            return super()._scalar(node)


class AnswerFile:
    """The answers for `call`. Each entry answers the first question of its kind whose text holds the entry's `when`."""

    def __init__(self, path: Path) -> None:
        text = read_text(path)
        root = parse(path, text)
        entries = root and _ExactValues(path, text).value(root, ())
        listed = entries if isinstance(entries, list) else [entries]
        self._entries = [_entry(f"{path}, answer {number}", entry) for number, entry in enumerate(listed, 1)]
        self.has_roots = any(entry.method == mcp.LIST_ROOTS for entry in self._entries)

    def take(self, question: Question) -> Outcome | None:
        text = wording(question)
        for entry in self._entries:
            if entry.method == question.method and entry.when in text:
                if entry.method != mcp.LIST_ROOTS:
                    self._entries.remove(entry)
                return Outcome(entry.answer)
        return None


def _entry(where: str, entry: Any) -> _WrittenAnswer:
    if not isinstance(entry, dict) or not isinstance(when := entry.pop("when", ""), str):
        raise ConfigError(f"{where}: expected an object, whose `when` is a string")
    if "action" in entry:
        if entry["action"] not in ("accept", "decline", "cancel"):
            raise ConfigError(f"{where}: `action` must be accept, decline or cancel")
        if unknown := entry.keys() - {"action", "content", "_meta"}:  # a misspelt `when` would approve anything
            raise ConfigError(f"{where}: {min(unknown)!r} is not known. The members are when, action and content")
        return _WrittenAnswer(mcp.ELICIT, when, entry)
    if isinstance(entry.get("text"), str):
        return _WrittenAnswer(mcp.SAMPLE, when, sampled(entry["text"]))
    if "role" in entry:
        return _WrittenAnswer(mcp.SAMPLE, when, entry)
    if isinstance(entry.get("roots"), list):
        return _WrittenAnswer(mcp.LIST_ROOTS, when, entry)
    raise ConfigError(f"{where}: {_SHAPES}")
