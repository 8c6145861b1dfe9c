"""Fills in the variables in a host's entry for a server, as hosts do."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from gateway.config.values import ConfigError

# `$NAME` counts only in capitals and at the start of a word, because passwords hold dollar signs too.
_REFERENCE = re.compile(r"\$\{(?P<braced>[^{}]*)\}|\{(?P<bare>env:\w+)\}|(?<![^\s=:,;])\$(?P<short>[A-Z_][A-Z0-9_]*)\b")
_VARIABLE = re.compile(r"(?:env:)?([A-Za-z_][A-Za-z0-9_]*)(?::-(.*))?", re.S)
_SHELLS = frozenset({"sh", "bash", "zsh", "dash", "fish"})
_SHELL_FLAG = re.compile(r"-[a-z]*c")


class HostVariables:
    """`place` is the entry's file and line, for errors."""

    def __init__(self, file: Path, environment: Mapping[str, str], place: str, warn: Callable[[str], object]) -> None:
        # Editors keep the file in a hidden folder of the workspace.
        folder = file.absolute().parent
        workspace = folder.parent if folder.name.startswith(".") else folder
        known = {"workspaceFolder": str(workspace), "workspaceFolderBasename": workspace.name, "pathSeparator": "/"}
        self._values = known | dict(environment)
        self._place = place
        self._warn = warn

    def fill_command(self, words: list[Any], own_variables: Collection[str]) -> list[Any]:
        """A `$NAME` in a shell's script, or one that the entry sets for the child, is left for the child."""
        script = next((index for index, word in enumerate(words) if _SHELL_FLAG.fullmatch(str(word))), len(words))
        if not _SHELLS.intersection(str(word).rpartition("/")[2] for word in words[:script]):
            script = len(words)
        return [
            *(self.fill(word, "args", lambda name: name in own_variables) for word in words[:script]),
            *(self.fill(word, "args", lambda name: True) for word in words[script:]),
        ]

    def fill(self, value: Any, member: str, is_for_child: Callable[[str], bool] = lambda name: False) -> Any:
        def replacement(reference: re.Match[str]) -> str:
            if (name := reference["short"]) is None:
                return self._value_of(reference)
            if is_for_child(name):
                return reference[0]
            if name not in self._values:  # the name is not quoted, because it may be a password after all
                self._warn(f"{self._place}: {member} has a $NAME that is not set here, so it stays as it is")
            return self._values.get(name, reference[0])

        if isinstance(value, dict):
            return {name: self.fill(inner, f"{member}.{name}") for name, inner in value.items()}
        return _REFERENCE.sub(replacement, value) if isinstance(value, str) else value

    def _value_of(self, reference: re.Match[str]) -> str:
        if (variable := _VARIABLE.fullmatch(reference["bare"] or reference["braced"])) is None:
            advice = "use ${NAME} and set that variable"
            raise ConfigError(f"{self._place}: only the host can fill in {reference[0]}; {advice}")
        name, default = "HOME" if variable[1] == "userHome" else variable[1], variable[2]
        if default is None and name not in self._values:
            raise ConfigError(f"{self._place}: the variable {name} is not set")
        return self._values.get(name) or default or ""
