"""Finds the recorded approvals to probe, each with the calls that make its data and those that read it."""

from collections import deque
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from gateway.core.wire import codec, jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.migration.recording.conversation import RecordedCall, RecordedQuestion
from gateway.migration.replay.ids import things_in
from gateway.migration.replay.selection import Selection, approvals_in, reason_to_skip

# Of each question, the approvals that are tried until one lets the probes tell.
_MOST_TRIED = 4
_CALLS_LOOKED_BACK = 2000
_LONGEST_SETUP = 10
_MOST_READS_KEPT = 500
_MOST_READS_ASKED = 5

# A recorded call, with the things that it names.
_Named = tuple[RecordedCall, set[str]]


@dataclass(slots=True)
class Refusal:
    """A recorded call in which a question was declined or cancelled."""

    recorded: RecordedCall
    # Whether the old server then asked another question.
    went_on: bool
    # For a call from `compare`: the rest of its scenario, in which the same reads come just before it and after it.
    before: list[RecordedCall]
    after: list[RecordedCall] = field(default_factory=list)


@dataclass(slots=True)
class Target:
    line: int
    recorded: RecordedCall
    approval: RecordedQuestion
    # The earlier calls that made its data. They are sent again before each attempt.
    setup: list[RecordedCall]
    reads: list[RecordedCall] = field(default_factory=list)
    # The arguments of another recorded approval of the same tool.
    other_arguments: Json | None = None
    # For `decline` and `cancel`, how the old server took it at this question.
    refusals: dict[str, Refusal] = field(default_factory=dict)


def targets_in(selection: Selection, read_tools: Collection[str]) -> list[list[Target]]:
    """One list for each question of each tool."""
    targets: dict[Hashable, list[Target]] = {}
    refusals: dict[Hashable, dict[str, Refusal]] = {}
    latest: Refusal | None = None
    reads: dict[str, _Named] = {}
    earlier: deque[_Named] = deque(maxlen=_CALLS_LOOKED_BACK)
    for line, recorded in selection:
        if reason_to_skip(recorded) or recorded.method not in (mcp.CALL_TOOL, mcp.GET_PROMPT, mcp.READ_RESOURCE):
            continue
        for approval in approvals_in(recorded):
            known = targets.setdefault(key := _key(recorded, approval), [])
            if len(known) < _MOST_TRIED:
                known.append(target := Target(line, recorded, approval, _setup(recorded, earlier)))
                target.refusals = refusals.setdefault(key, {})
        if latest and recorded.scenario is not None and latest.recorded.scenario == recorded.scenario:
            latest.after.append(recorded)
        for asked in recorded.questions:
            action = asked.answer and asked.answer.body.get("action")
            if action in ("decline", "cancel"):
                before = [] if recorded.scenario is None else _setup(recorded, earlier)
                latest = Refusal(recorded, asked is not recorded.questions[-1], before)
                refusals.setdefault(_key(recorded, asked), {}).setdefault(action, latest)
        is_read = (recorded.method != mcp.CALL_TOOL or recorded.name in read_tools) and not recorded.questions
        if not is_read or recorded.scenario is not None:
            earlier.append((recorded, things_in(recorded, with_result=True)))
        is_of_a_target = any(known[-1].recorded.scenario == recorded.scenario for known in targets.values())
        if is_read and (is_of_a_target or recorded.scenario is None) and len(reads) < _MOST_READS_KEPT:
            request = codec.digest([recorded.scenario, recorded.method, recorded.params])
            reads.setdefault(request, (recorded, things_in(recorded)))
    for known in targets.values():
        for target in known:
            target.reads = _reads_for(target, list(reads.values()))
            own, *arguments = (jsonrpc.object_at(each.recorded.params, "arguments") for each in (target, *known))
            target.other_arguments = next((other for other in arguments if other != own), None)
        known.sort(key=lambda target: not target.reads)
    return list(targets.values())


def _key(recorded: RecordedCall, asked: RecordedQuestion) -> Hashable:
    fields = jsonrpc.object_at(jsonrpc.object_at(asked.params, "requestedSchema"), "properties")
    return recorded.subject, recorded.questions.index(asked), *sorted(fields)


def _setup(recorded: RecordedCall, earlier: deque[_Named]) -> list[RecordedCall]:
    if recorded.scenario is not None:
        return [call for call, _ in earlier if call.scenario == recorded.scenario]
    needed, setup = things_in(recorded), []
    for call, things in reversed(earlier):
        if needed & things:
            setup.append(call)
            needed |= things_in(call)
    if setup:
        return setup[::-1][:_LONGEST_SETUP]
    # A call such as `checkout` names nothing, and acts on what its caller did just before.
    for call, _ in reversed(earlier):
        if call.caller == recorded.caller:
            if call.questions or len(setup) == _LONGEST_SETUP:
                break
            setup.append(call)
    return setup[::-1]


def _reads_for(target: Target, reads: list[_Named]) -> list[RecordedCall]:
    """First those that name the same things as the call, and then those that name nothing."""
    named = things_in(target.recorded)
    fitting = [(call, things) for call, things in reads if call.scenario == target.recorded.scenario]
    fitting.sort(key=lambda read: (not named & read[1], len(read[1])))
    return [call for call, _ in fitting[:_MOST_READS_ASKED]]
