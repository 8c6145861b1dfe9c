"""The stage that feeds the audit log. It sits just inside the operator's rules, so it sees what they answer too."""

from gateway.config.settings import Settings
from gateway.core.clock import Clock
from gateway.core.exchange.call import Call
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Handler
from gateway.core.exchange.question import Channel
from gateway.core.wire.sealing import Sealer
from gateway.telemetry.audit.channel import AuditedChannel
from gateway.telemetry.audit.relayed import RelayedDecisions
from gateway.telemetry.audit.trail import AuditTrail
from gateway.telemetry.redaction.secrets import Secrets


class Audit:
    """A file that cannot be written raises `ConfigError`."""

    def __init__(self, settings: Settings, clock: Clock, sealer: Sealer, secrets: Secrets) -> None:
        self._routes = settings.routes
        self._trail = AuditTrail(settings.audit, clock, secrets)
        self._relayed = RelayedDecisions(self._trail, clock, sealer if settings.state_keys else None)

    def stage(self, inner: Handler) -> Handler:
        async def audit(call: Call, channel: Channel) -> Outcome:
            params = call.params
            first = await self._relayed.record_answers(call)
            audited = AuditedChannel(self._trail, call, channel)
            try:
                outcome = await inner(call, audited)
            finally:
                audited.end()
            if outcome.is_error or not call.relays_rounds:
                return outcome
            timeout = call.rules.park_timeout or self._routes[call.route].timeouts.park
            return Outcome(self._relayed.note_questions(call, params, first, outcome.body, timeout))

        return audit

    def close(self) -> None:
        self._relayed.close()
        self._trail.close()
