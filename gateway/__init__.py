"""A reverse proxy between the eras of the Model Context Protocol. docs/library.md describes these names."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0"
__all__ = ["Call", "Channel", "ConfigError", "Fault", "Gateway", "Handler", "Outcome", "Question", "Stage"]

if TYPE_CHECKING:
    from gateway.library import Call, Channel, ConfigError, Fault, Gateway, Handler, Outcome, Question, Stage
else:

    def __getattr__(name: str) -> object:
        """Loads the gateway on first use, so that a command such as `keygen` starts without it."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("gateway.library"), name)
