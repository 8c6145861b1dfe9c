"""Bounds on what clients and servers can make the gateway hold."""

import contextlib
import functools
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from gateway.config.values import Count, Section, Size

# The folder of each version of control groups and its file, by the controller that /proc/self/cgroup names.
_LIMIT_FILES = {"": ("sys/fs/cgroup", "memory.max"), "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes")}
# Version 1 spells "no limit" as a huge number.
_NO_LIMIT_FROM = 2**60


def _memory(value: object) -> object:
    if value is False or (isinstance(value, str) and value.strip().lower() in ("auto", "off")):
        return value.strip().lower() if value else "off"
    return TypeAdapter(Size).validate_python(value)


@functools.cache
def cgroup_memory(root: Path = Path("/")) -> int | None:
    """The least limit of the process's control group and of those above it. A container may see only the topmost."""
    limits = [_NO_LIMIT_FROM]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for folder, file in filter(None, map(_LIMIT_FILES.get, controllers.split(","))):
                for each in (group, *group.parents):
                    with contextlib.suppress(OSError, ValueError):
                        limits.append(int((root / folder / each / file).read_text()))
    return min(limits) if min(limits) < _NO_LIMIT_FROM else None


class LimitSettings(Section):
    memory: Annotated[Literal["auto", "off"] | Size, BeforeValidator(_memory)] = Field(
        default="auto", description="What the whole process may use. `auto` is its cgroup's limit; `off` is none."
    )
    max_message_bytes: Size = Field(
        default=32 * 2**20, description="One message in either direction, after decompression."
    )
    max_nesting: Count = Field(default=200, description="Levels of arrays and objects in a client's message.")
    max_batch: Count = Field(default=100, description="Messages in one JSON-RPC batch.")
    max_calls: Count = Field(
        default=50_000, description="Calls in flight on a route, parked ones and listens included."
    )
    max_calls_per_caller: Count = Field(default=20_000, description="The same, for one caller.")
    requests_per_second: float | None = Field(
        default=None, gt=0, allow_inf_nan=False, description="New requests of one caller over HTTP. Unset: no limit."
    )
    request_burst: Count | None = Field(
        default=None, description="Requests that may come at once. The default is two seconds' worth, at least 10."
    )
    max_rounds: Count = Field(default=100, description="Rounds of questions in one call.")
    max_questions: Count = Field(default=100, description="Open questions of one call or one client session.")
    max_confirm_length: Count = Field(
        default=20_000, description="Characters of a `confirm` in a client's own form. A longer one needs a review."
    )
    max_parked: Count = Field(default=20_000, description="Calls of a route that wait for a modern client's answer.")
    max_parked_per_caller: Count = Field(default=10_000, description="The same, for one caller.")
    max_kept_outcomes: Count = Field(default=20_000, description="Outcomes that a route keeps for repeated retries.")
    max_kept_bytes: Size = Field(default=128 * 2**20, description="The size of those outcomes together.")
    max_client_sessions: Count = Field(default=10_000, description="Sessions of legacy clients on a route.")
    max_client_sessions_per_caller: Count = Field(default=1_000, description="The same, for one caller.")
    max_subscriptions: Count = Field(default=1_000, description="Resources in one listen filter or one client session.")
    max_backlog_bytes: Size = Field(
        default=16 * 2**20, description="Unsent messages after which a slow reader is dropped."
    )
    max_replay_bytes: Size = Field(
        default=2**20, description="What a legacy client's session keeps for `Last-Event-ID`."
    )
    max_tasks: Count = Field(default=10_000, description="Tasks that a route holds, finished ones included.")
    max_tasks_per_caller: Count = Field(default=1_000, description="The same, for one caller.")

    @property
    def memory_bytes(self) -> int | None:
        if isinstance(self.memory, int):
            return self.memory
        return cgroup_memory() if self.memory == "auto" else None

    @property
    def kept_bytes(self) -> int:
        """What is only kept must leave room for calls."""
        return self.max_kept_bytes if self.memory_bytes is None else min(self.max_kept_bytes, self.memory_bytes // 8)
