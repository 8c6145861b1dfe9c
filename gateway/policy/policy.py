"""The operator's rules for one process."""

from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING

from gateway.config.settings import Settings
from gateway.exchange.call import Call
from gateway.exchange.clock import Clock
from gateway.exchange.handover import NO_HANDOVER, Handover
from gateway.exchange.log import log
from gateway.exchange.outcome import Outcome
from gateway.exchange.ports import Handler
from gateway.exchange.question import Channel

if TYPE_CHECKING:
    from gateway.policy.ruleset import LoadedRule
    from gateway.policy.stage import RoutePolicy


class Policy:
    """Loads and follows the rule file, and gives each route its stage. A wrong file raises `ConfigError`.

    With a rule file, make it inside a running event loop.
    """

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._watcher = None
        self._has_reviews = settings.review.access is not None
        self._settings = settings
        self._routes: dict[str, RoutePolicy] = {}
        has_lists = any(route.hidden_tools or route.only_tools is not None for route in settings.routes.values())
        if settings.rules is not None or has_lists:
            # Imported here because a gateway with no rules never needs them.
            from gateway.policy import stage
            from gateway.policy.reload import RuleWatcher

            self._routes = {name: stage.RoutePolicy(name, route, clock) for name, route in settings.routes.items()}
            if settings.rules is None:
                self._adopt([])
            else:
                self._watcher = RuleWatcher(settings.rules, clock, self._adopt)

    def _adopt(self, rules: Sequence["LoadedRule"]) -> None:
        from gateway.policy.tool_lists import rules_of_tool_lists

        for name, route in self._routes.items():
            route.adopt([*rules, *rules_of_tool_lists(self._settings.routes[name])])
        wanting = [rule.label for rule in rules if rule.values.get("review", "never") != "never"]
        if wanting and not self._has_reviews:
            log.warning("reviews_off", rules=wanting, error="These rules do nothing until --review is given.")
        if idle := [rule.label for rule in rules if not any(map(rule.covers_route, self._routes))]:
            log.warning("rules_match_no_route", rules=idle, routes=list(self._routes))

    def review_choices(self, call: Call) -> set[str]:
        """The values of the action `review` that some call of this client can meet."""
        return {"if_unsupported"} if self._watcher is None else self._routes[call.route].review_choices(call)

    def stage(self, inner: Handler, handover: Handover = NO_HANDOVER) -> Handler:
        if not self._routes:
            return inner

        async def apply_rules(call: Call, channel: Channel) -> Outcome:
            return await self._routes[call.route].run(call, channel, inner, handover)

        return apply_rules

    def confirming_stage(self, inner: Handler, handover: Handover) -> Handler:
        """Asks what the rules have put in `call.confirmation`. It is a stage of its own, so that the audit sees it."""
        if not self._routes:
            return inner

        def confirm_first(call: Call, channel: Channel) -> Awaitable[Outcome]:
            if call.confirmation is None:
                return inner(call, channel)
            return self._routes[call.route].confirm(call, call.confirmation, channel, inner, handover)

        return confirm_first

    def close(self) -> None:
        if self._watcher is not None:
            self._watcher.close()
