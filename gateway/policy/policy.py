"""The operator's rules for one process."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gateway.config.settings import Settings
from gateway.exchange.call import Call
from gateway.exchange.clock import Clock
from gateway.exchange.log import log
from gateway.exchange.outcome import Outcome
from gateway.exchange.ports import Handler
from gateway.exchange.question import Channel

if TYPE_CHECKING:
    from gateway.policy.ruleset import LoadedRule


class Policy:
    """With a rule file, make it inside a running event loop. A wrong file raises `ConfigError`."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._watcher = None
        if settings.rules is not None:
            # Imported here because a gateway with no rules never needs them.
            from gateway.policy.reload import RuleWatcher
            from gateway.policy.stage import RoutePolicy

            self._routes = {name: RoutePolicy(name) for name in settings.routes}
            self._watcher = RuleWatcher(settings.rules, clock, self._adopt)

    def _adopt(self, rules: Sequence["LoadedRule"]) -> None:
        for route in self._routes.values():
            route.adopt(rules)
        if idle := [rule.label for rule in rules if not any(map(rule.covers_route, self._routes))]:
            log.warning("rules_match_no_route", rules=idle, routes=list(self._routes))

    def stage(self, inner: Handler) -> Handler:
        if self._watcher is None:
            return inner

        async def apply_rules(call: Call, channel: Channel) -> Outcome:
            return await self._routes[call.route].run(call, channel, inner)

        return apply_rules

    def close(self) -> None:
        if self._watcher is not None:
            self._watcher.close()
