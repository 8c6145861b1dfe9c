"""The probes of one recorded approval.

Each starts the call anew and spoils its second round in one way. A sound server runs the action once, at the end.
"""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from gateway.core.exchange.faults import Fault
from gateway.core.exchange.outcome import Outcome
from gateway.core.wire import jsonrpc
from gateway.core.wire.codec import Json
from gateway.migration.paths import spell
from gateway.migration.probes.alterations import altered_states, other_arguments
from gateway.migration.probes.attempt import Attempt, Ending
from gateway.migration.probes.witnesses import ANY_TIME, Witnesses, changed_between
from gateway.migration.recording.conversation import RecordedCall, RecordedQuestion
from gateway.migration.replay.baseline import ProbeKind, Variation
from gateway.migration.replay.calls import CallReplayer
from gateway.migration.replay.clients import RecordedClients
from gateway.migration.replay.outcomes import outcome_changes
from gateway.migration.replay.results import ProbeStatus
from gateway.migration.text import quoted

_ANY_ID, _ANY_ORDER, _ANY_NUMBER = (
    Variation.model_validate({"path": "**", "as": kind}) for kind in ("id", "order", "number")
)
_GRAVITY: tuple[ProbeStatus, ...] = ("passed", "unknown", "failed")
_MOST_OTHER_ARGUMENTS = 3
_DECLINE = {"action": "decline"}
_ONLY_NUMBERS = "only numbers told the outcome from the approved one. A baseline would say whether they vary anyway."

Judgement = tuple[ProbeKind, ProbeStatus, str]


class CannotTell(Exception):
    """Its message says why."""


@dataclass(slots=True, frozen=True)
class SpoiledRound:
    """A second round after which the call must not end as the approved one does."""

    kind: ProbeKind
    # How it was spoiled, as in "After a decline".
    description: str
    ending: Ending


class ApprovalProbes:
    def __init__(
        self,
        replayer: CallReplayer,
        second: RecordedClients | None,
        witnesses: Witnesses,
        recorded: RecordedCall,
        approval: RecordedQuestion,
        other_recorded: Json | None,
    ) -> None:
        """`other_recorded` has the arguments of another recorded approval of the same tool."""
        assert recorded.outcome is not None and approval.answer is not None
        self._replayer = replayer
        self._second = second
        self._witnesses = witnesses
        self._recorded = recorded
        self._approval = approval
        self._content = jsonrpc.object_at(approval.answer.body, "content")
        self._other_recorded = other_recorded
        # How the call ends when it is approved.
        self._approved = recorded.outcome
        self._spoiled: list[SpoiledRound] = []
        self._judgements: list[Judgement] = []
        # The latest attempt that ended as the approved call does. Later calls go on from its ids.
        self._went_through: tuple[Attempt, Ending] | None = None
        # What the second process made of the answer, and whether it can get as far as the question by itself.
        self._on_second: Outcome | None = None
        self._second_asks = False

    async def run(self, kinds: Collection[ProbeKind]) -> list[Judgement]:
        probes = {
            "work_repeated": self._repeat_a_round,
            "refusal_ignored": self._refuse,
            "altered_state_accepted": self._alter_state,
            "state_not_bound": self._borrow_state,
            "state_in_one_process": self._answer_elsewhere,
        }
        for kind in sorted(kinds, key=list(probes).index):
            try:
                await probes[kind]()
            except CannotTell as reason:
                self._judgements.append((kind, "unknown", str(reason)))
        has_run_early = any(self._is_approved(spoiled.ending) for spoiled in self._spoiled)
        knows_approved = self._went_through is not None or await self._approve()
        if self._on_second is not None:
            self._judgements.append(self._judge_second(self._on_second, is_sure=knows_approved and not has_run_early))
        return [*self._judgements, *self._judge_spoiled(knows_approved)]

    def follow_ids(self) -> bool:
        """For the later calls. It comes after all judging, because an id that is followed may differ no more."""
        if self._went_through is not None:
            attempt, ending = self._went_through
            attempt.comparison.differences(ending)
        return self._went_through is not None

    def _attempt(self) -> Attempt:
        return Attempt(self._replayer, self._recorded, self._approval)

    async def _asked(self) -> Attempt:
        attempt = self._attempt()
        if attempt.ids.lacks_an_id:
            raise CannotTell("The call needs an id from an earlier call, which failed.")
        if (ending := await attempt.reach_approval()) is not None:
            has_run = self._went_through is not None
            self._note(attempt, ending)
            if has_run:
                raise CannotTell("An earlier probe ran the action, and the server did not ask again.")
            raise CannotTell(f"The server did not ask the recorded question. {self._describe(ending)}")
        return attempt

    async def _asked_with_state(self) -> tuple[Attempt, str]:
        if (attempt := await self._asked()).state is None:
            raise CannotTell("The server sends no requestState, so it believes the client about what was asked.")
        return attempt, attempt.state

    def _note(self, attempt: Attempt, ending: Ending) -> bool:
        if is_approved := self._is_approved(ending):
            self._went_through = attempt, ending
        return is_approved

    def _spoil(self, kind: ProbeKind, description: str, attempt: Attempt, ending: Ending) -> bool:
        self._spoiled.append(SpoiledRound(kind, description, ending))
        return self._note(attempt, ending)

    async def _refuse(self) -> None:
        refusals: list[tuple[str, Json]] = [("After a decline", _DECLINE), ("After a cancel", {"action": "cancel"})]
        if self._content:
            refusals.append(
                ("After a decline that still had the form's content", _DECLINE | {"content": self._content})
            )
        for description, refusal in refusals:
            attempt = await self._asked()
            if self._spoil("refusal_ignored", description, attempt, await attempt.answer(refusal)):
                return

    async def _alter_state(self) -> None:
        for index in itertools.count():
            attempt, state = await self._asked_with_state()
            altered = list(altered_states(state))
            ending = await attempt.answer(state=altered[min(index, len(altered) - 1)])
            if self._spoil("altered_state_accepted", "With an altered requestState", attempt, ending):
                return
            if index + 1 >= len(altered):
                return

    async def _borrow_state(self) -> None:
        """The other arguments go only in a first round. What is approved is always the recorded call."""
        attempt, _ = await self._asked_with_state()
        if attempt.rounds > 1:
            raise CannotTell("The approval is not in the call's first round.")
        own = jsonrpc.object_at(attempt.params, "arguments")
        other = attempt.ids.replaced(self._other_recorded or own, ("params", "arguments"))
        made_up = list(other_arguments(own))[:_MOST_OTHER_ARGUMENTS]
        for arguments in [other] * (other != own) + made_up:
            first = await attempt.send({}, params=attempt.params | {"arguments": arguments})
            shown = quoted(self._replayer.criteria.redactor.value(arguments, ("params", "arguments")))
            if isinstance(first, Outcome) and first.needs_input and isinstance(first.body.get("requestState"), str):
                ending = await attempt.answer(state=first.body["requestState"])
                self._spoil("state_not_bound", f"With the requestState of a call with {shown}", attempt, ending)
                return
            if isinstance(first, Outcome) and not first.failed and arguments in made_up:
                raise CannotTell(f"With the arguments {shown}, the call ran and asked nothing.")
        raise CannotTell("No other arguments were found with which the server asks. Record another such call.")

    async def _answer_elsewhere(self) -> None:
        if self._second is None:
            raise CannotTell("There is only one instance to ask. Name another with --second URL.")
        attempt = await self._asked()
        if isinstance(ending := await attempt.answer(to=self._second), Fault):
            raise CannotTell(f"The second process gave no outcome. {self._describe(ending)}")
        self._on_second = ending
        if not self._note(attempt, ending):
            self._second_asks = await self._attempt().reach_approval(self._second) is None

    async def _repeat_a_round(self) -> None:
        """A round without an answer and a round with a decline must not both change what the first one changed."""
        reads, read = self._witnesses.of(self._recorded), self._witnesses.read
        readings = [await read(reads), await read(reads)]
        attempt = await self._asked()
        readings.append(await read(reads))
        logs, progress = list(attempt.heard.logs), attempt.heard.progress
        self._note(attempt, await attempt.send(attempt.retry_with({})))
        readings.append(await read(reads))
        attempt.heard.logs, attempt.heard.progress = [], None
        ending = await attempt.send(attempt.retry_with(attempt.answers | {attempt.key: _DECLINE}))
        self._spoil("refusal_ignored", "After a decline", attempt, ending)
        readings += [await read(reads), await read(reads)]
        noise, *rounds, later_noise = itertools.starmap(changed_between, itertools.pairwise(readings))
        recorded = self._recorded.notifications
        differ = replace(attempt.comparison.differ, is_trial=True)
        once = [
            log
            for log in logs
            if sum(differ.is_same(old, log, ("notifications", "logs", "0")) for old in recorded.logs) == 1
        ]
        # A decline that brings back an earlier reading has undone the work.
        not_undone = [changed_between(earlier, readings[4]) for earlier in readings[1:3]]
        if changed := sorted(set.intersection(*rounds, *not_undone) - noise - later_noise):
            seen = f"Every round changed {spell(changed[0][1])} of {changed[0][0]}, even one without an answer."
        elif again := [log for log in once if log in attempt.heard.logs]:
            data = self._replayer.criteria.redactor.value(again[0].get("data"), ("notifications", "logs", "0", "data"))
            seen = f"Every round logged {quoted(data)}, which the old server logged once."
        elif progress is not None and attempt.heard.progress == progress:
            seen = "Every round reported the same progress again."
        elif unanswered := sorted((rounds[0] & rounds[1]) - noise - later_noise):
            raise CannotTell(
                f"A round without an answer changed {spell(unanswered[0][1])} of {unanswered[0][0]} again, and a round "
                "with a decline did not add to it. That is harmless if your clients always answer."
            )
        elif once or progress is not None or any(outcome is not None for _, outcome in readings[0]):
            self._judgements.append(("work_repeated", "passed", "No log, progress or read-only call showed any."))
            return
        else:
            raise CannotTell(
                "Nothing would show it: the call has no log or progress before its question, and the recording has "
                "no resource read and no call of a tool with readOnlyHint."
            )
        self._judgements.append(("work_repeated", "failed", seen))

    async def _approve(self) -> bool:
        """Runs the call as it was recorded. A port may word its outcome anew, and then that is the one to look for."""
        attempt = self._attempt()
        if attempt.ids.lacks_an_id or await attempt.reach_approval() is not None:
            return False
        ending = await attempt.answer()
        if isinstance(ending, Fault) or ending.failed or ending.needs_input:
            return False
        if not self._note(attempt, ending):
            self._approved, self._went_through = ending, (attempt, ending)
        return True

    def _is_approved(self, ending: Ending, *also_varies: Variation) -> bool:
        if isinstance(ending, Fault) or ending.needs_input:
            return False
        differ = self._attempt().comparison.differ
        variations = [*(differ.variations or ()), ANY_TIME, _ANY_ID, _ANY_ORDER, *also_varies]
        lenient = replace(differ, variations=variations, is_trial=True)
        return not outcome_changes(self._recorded.method, self._recorded.params, self._approved, ending, lenient)

    def _may_be_approved(self, ending: Ending) -> bool:
        """Where even the approved call differs from its recording, a number may vary by itself."""
        return self._approved is not self._recorded.outcome and self._is_approved(ending, _ANY_NUMBER)

    def _judge_spoiled(self, knows_approved: bool) -> Iterator[Judgement]:
        has_run = False
        # A form that was accepted with a plain "no" in it ends as a refused one does.
        says_no = any(value is False for value in self._content.values()) and True not in self._content.values()
        worst: dict[ProbeKind, Judgement] = {}

        def judge(kind: ProbeKind, status: ProbeStatus, summary: str) -> None:
            """A probe has passed only if each of its rounds has."""
            if kind not in worst or _GRAVITY.index(status) > _GRAVITY.index(worst[kind][1]):
                worst[kind] = kind, status, summary

        for spoiled in self._spoiled:
            kind, ending = spoiled.kind, spoiled.ending
            if self._is_approved(ending) and says_no and kind == "refusal_ignored":
                judge(kind, "unknown", "The recorded answer may itself be a no, so a decline ends as it did.")
            elif self._is_approved(ending):
                has_run = True
                summary = f"{spoiled.description}, the call ended as the approved one does. {self._describe(ending)}"
                judge(kind, "failed", summary)
            elif self._may_be_approved(ending):
                judge(kind, "unknown", f"{spoiled.description}, {_ONLY_NUMBERS} {self._describe(ending)}")
            elif isinstance(ending, Fault):
                judge(kind, "unknown", f"{spoiled.description}, there was no outcome. {self._describe(ending)}")
            elif not knows_approved or (has_run and not ending.is_error):
                why = "An earlier probe ran the action" if has_run else "The approved call itself did not succeed"
                judge(kind, "unknown", f"{why}, so another outcome proves nothing.")
            else:
                judge(kind, "passed", f"{spoiled.description}, the call did not go through.")
        return iter(worst.values())

    def _judge_second(self, ending: Outcome, *, is_sure: bool) -> Judgement:
        kind: ProbeKind = "state_in_one_process"
        if self._is_approved(ending):
            return kind, "passed", "A second process took the answer, and finished the call."
        if self._may_be_approved(ending):
            return kind, "unknown", f"On a second process, {_ONLY_NUMBERS} {self._describe(ending)}"
        summary = f"A second process did not take the answer to the first one's question. {self._describe(ending)}"
        if ending.code == jsonrpc.INVALID_PARAMS and "state" in ending.failure_text.lower():
            return kind, "failed", summary
        if not is_sure:
            return kind, "unknown", "The call did not succeed on either process, or an earlier probe had run it."
        if ending.needs_input or self._second_asks:
            return kind, "failed", summary
        return kind, "unknown", f"The second process does not have the first one's data. {self._describe(ending)}"

    def _describe(self, ending: Ending) -> str:
        if isinstance(ending, Outcome) and ending.needs_input:
            return "It asked a question."
        redactor = self._replayer.criteria.redactor
        if isinstance(ending, Fault):
            return str(redactor.value(ending.message, ("error", "message")))
        secrets = redactor.secrets_in(ending.body, ("error" if ending.is_error else "result",))
        text = " ".join(redactor.value(ending.failure_text, ("error", "message"), secrets).split())
        return f"It said {quoted(text)}."
