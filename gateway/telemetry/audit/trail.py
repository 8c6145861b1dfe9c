"""Takes each decision to the file and the log, and holds an approval back until it is recorded, if that is required."""

import asyncio
from concurrent.futures import Future
from functools import partial

from gateway.config.settings import AuditSettings
from gateway.core.clock import Clock
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import NotDelivered
from gateway.core.exchange.outcome import Decider, Outcome
from gateway.core.log import log
from gateway.core.wire.codec import Json
from gateway.telemetry.audit.entries import AuditedCall, action_of_answer, describe_question, entry_of, line_of
from gateway.telemetry.audit.file import AuditFile
from gateway.telemetry.redaction.secrets import SHORTEST_ANSWER, Secrets, values_in

# A refusal is always delivered, since it lets nothing happen.
_APPROVING = ("accept", "answered")


class AuditTrail:
    def __init__(self, settings: AuditSettings, clock: Clock, secrets: Secrets) -> None:
        self._secrets = secrets
        self._settings = settings
        self._clock = clock
        self._file = None if settings.file is None else AuditFile(settings.file)

    def describe(self, call: Call, method: str, params: Json, earlier_answers: object) -> Json:
        """A question may repeat an earlier answer or a credential, which are hidden."""
        scrubber = self._secrets.of(call.route, call.caller, only_certain=True)
        answers = values_in(earlier_answers, self._settings.fields)
        return describe_question(method, params, scrubber.also(answers, SHORTEST_ANSWER))

    async def record_answer(self, call: Call, about: AuditedCall, question: Json | None, answer: Outcome) -> None:
        """Raises `NotDelivered` if the answer must not reach the server. It waits only where a record is required."""
        action = action_of_answer(answer)
        written = self._write(entry_of(call, about, question, action, answer.decided_by), answer)
        if written is None or not self._settings.required or action not in _APPROVING:
            return
        on_disk = asyncio.wrap_future(written)
        on_disk.add_done_callback(lambda done: done.exception())  # a late failure is logged, and needs no other reader
        if not await self._clock.wait(self._settings.timeout, on_disk) or on_disk.exception() is not None:
            cause = "The approval could not be recorded, so it was not delivered (audit.required)."
            raise NotDelivered("audit_failed", f"{cause} Tell the gateway's operator, and answer again.", status=503)

    def record_no_answer(self, call: Call, about: AuditedCall, question: Json, decider: Decider) -> None:
        self._write(entry_of(call, about, question, action_of_answer(None), decider), None)

    def _write(self, entry: Json, answer: Outcome | None) -> Future[None] | None:
        if self._settings.log is not False:
            log.info("decision", **entry)
        if self._file is None:
            return None
        written = self._file.append(line_of(entry, self._clock.wall(), answer, self._settings.fields))
        written.add_done_callback(partial(_log_failure, entry["call_id"]))
        return written

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _log_failure(call_id: str, written: Future[None]) -> None:
    if (error := written.exception()) is not None:
        log.error("audit_failed", call_id=call_id, error=str(error))
