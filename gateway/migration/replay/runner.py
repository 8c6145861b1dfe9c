"""Runs a whole replay: the lists, the calls on each path that is to be tested, and the probes."""

import asyncio
import contextlib
import copy
import re
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field, replace

from gateway.auth.secret_sources import SeenSecrets
from gateway.config.settings import RouteSettings, Settings
from gateway.core.clock import Clock
from gateway.core.exchange.call import LOCAL_CALLER, EraChoice
from gateway.core.exchange.faults import Fault, NotDelivered
from gateway.core.wire import mcp
from gateway.migration.check.survey import PROFILES
from gateway.migration.driver import Driver
from gateway.migration.recording.conversation import RecordedCall
from gateway.migration.recording.redaction import Redactor
from gateway.migration.replay.calls import CallReplayer, graded_entries
from gateway.migration.replay.clients import RecordedClients
from gateway.migration.replay.criteria import Criteria
from gateway.migration.replay.definitions import Definitions
from gateway.migration.replay.ids import IdMap
from gateway.migration.replay.reset import Reset
from gateway.migration.replay.results import Results
from gateway.migration.replay.selection import Selection
from gateway.migration.text import quoted
from gateway.telemetry.redaction.secrets import Secrets
from gateway_rules import LATEST_LEGACY, is_modern

_SESSIONS_OVER_HTTP = 256
# Fewer may be the server refusing particular calls.
_UNDELIVERED_IN_A_ROW = 5
_LATE_ANNOUNCEMENT_SECONDS = 1.0


@dataclass(slots=True)
class Server:
    """A server under test, and how to reach it."""

    settings: Settings
    timeout: float
    headers: Mapping[str, str] = field(default_factory=dict)
    reset: Reset | None = None
    clock: Clock | None = None
    seen: SeenSecrets = field(default_factory=SeenSecrets)

    @property
    def route(self) -> RouteSettings:
        [route] = self.settings.routes.values()
        return route

    @contextlib.asynccontextmanager
    async def clients(self, era: EraChoice | None = None, *, listens: bool = False) -> AsyncIterator[RecordedClients]:
        """Each use starts a stdio server anew."""
        [(name, route)] = self.settings.routes.items()
        if era is not None:
            route = route.model_copy(update={"upstream": route.upstream.model_copy(update={"era": era})})
        if route.upstream.url is not None and route.sessions.max_total is None:
            # A long recording has many callers, and the default cap would keep a session for thousands of them.
            sessions = route.sessions.model_copy(update={"max_total": _SESSIONS_OVER_HTTP})
            route = route.model_copy(update={"sessions": sessions})
        settings = self.settings.model_copy(update={"routes": {name: route}})
        async with Driver(settings, self.headers, self.clock, self.seen) as driver:
            with contextlib.closing(RecordedClients(driver, self.timeout, listens=listens)) as clients:
                yield clients


def is_url(target: str) -> bool:
    """Where one flag takes a URL or a command."""
    return re.match(r"https?://|unix:", target.strip(), re.IGNORECASE) is not None


def redactor_for(*servers: Server) -> Redactor:
    """It hides the credentials of all of them."""
    credentials = [value for server in servers for value in server.headers.values()]
    for server in servers:
        [route] = server.settings.routes
        credentials += Secrets(server.settings).of(route, LOCAL_CALLER, only_certain=True).values
    return Redactor(servers[0].settings.record, credentials, [server.seen for server in servers])


async def read_lists(clients: RecordedClients, reader: RecordedCall) -> tuple[Definitions, dict[str, str]]:
    """The lists that this client is shown, and the error of each that failed."""
    played = clients.of(reader)
    lists: Definitions = {}
    failures = {}
    for method in mcp.LISTS:
        listed = await clients.read_list(played, method)
        if isinstance(listed, NotDelivered) and not lists:
            raise listed
        if isinstance(listed, list):
            lists[method] = listed
        else:
            failures[method] = listed.message if isinstance(listed, Fault) else listed.failure_text
    played.disconnect()
    return lists, failures


@dataclass(slots=True)
class ReplayPlan:
    server: Server
    selection: Selection
    criteria: Criteria
    both_eras: bool = False
    probes: bool = False
    # The old server, for its lists; and another instance of the new one, for the probes.
    old: Server | None = None
    second: Server | None = None

    @property
    def steps(self) -> int:
        return self.selection.total * (1 + self.both_eras) + self.probes * len(self.selection.approvals)

    @property
    def eras(self) -> list[EraChoice | None]:
        """One for each pass. None keeps the setting."""
        if self.both_eras:
            return ["modern", "legacy"]
        # The port's clients will meet its modern path, whichever the recorded ones took. The old server's did not.
        is_chosen = self.server.route.upstream.era != "auto" or self.criteria.is_learning
        return [None if is_chosen else "prefer-modern"]


class Replay:
    def __init__(self, plan: ReplayPlan, results: Results, on_progress: Callable[[], object] = lambda: None) -> None:
        self._plan = plan
        self._criteria = plan.criteria
        self._results = results
        self._on_progress = on_progress

    async def run(self) -> None:
        plan, results = self._plan, self._results
        old_lists = await self._old_lists()
        for era in plan.eras:
            if plan.server.reset is not None:
                await plan.server.reset()
            async with plan.server.clients(era, listens=plan.selection.has_notifications) as clients:
                try:
                    await self._compare_lists(clients, old_lists)
                    if not results.stopped:
                        await self._replay_calls(clients, {"era": era} if plan.both_eras else {})
                finally:
                    results.revisions |= clients.revisions
            if results.stopped:
                if plan.both_eras:
                    results.stopped += f" That was on the {era} path, and --both-eras needs both."
                return
        if not results.totals["same"] + results.totals["different"]:
            results.stopped = "Every call was skipped, so nothing was compared."
            return
        if (
            plan.selection.has_legacy_clients
            and plan.eras == ["prefer-modern"]
            and all(map(is_modern, results.revisions))
        ):
            results.notes.append(
                "The legacy path was not tested. Legacy clients take it, if the server has one, unless a gateway with "
                "--upstream-era modern is in between. `replay --both-eras` tests it."
            )
        if plan.probes:
            await self._probe()
        if self._criteria.is_learning:
            results.learned = list(self._criteria.new_variations())
        elif self._criteria.baseline is None and any(
            difference["kind"] == "outcome_changed" and "grade" not in difference
            for call in results.calls("different")
            for difference in call["differences"]
        ):
            results.notes.append("If ids, times or order differ in every run, use --learn on the old server first.")
        results.warnings += self._criteria.warnings(has_probed=plan.probes, is_filtered=plan.selection.is_filtered)

    async def _old_lists(self) -> Definitions:
        plan, baseline = self._plan, self._criteria.baseline
        if plan.old is None:
            return {str(method): items for method, items in ((baseline and baseline.definitions) or {}).items()}
        async with plan.old.clients() as clients:
            try:
                return await self._read_lists(clients, "old server")
            except NotDelivered as fault:
                raise Fault(fault.reason, f"--old: {fault.message}") from None

    async def _read_lists(self, clients: RecordedClients, whose: str) -> Definitions:
        """As a client with every capability, which is shown the most."""
        lists, failures = await read_lists(
            clients, RecordedCall("", "", {}, LATEST_LEGACY, PROFILES["every capability"])
        )
        redact = self._criteria.redactor.value
        for method, cause in failures.items():
            self._results.warnings.append(
                f"The {whose}'s {method} failed: {quoted(redact(cause, ('error', 'message')))}"
            )
            if whose == "server":
                lists[method] = []  # its clients are shown nothing
        return {method: redact(items, ("result", mcp.LISTS[method].member)) for method, items in lists.items()}

    async def _compare_lists(self, clients: RecordedClients, old_lists: Definitions) -> None:
        """Before any call, because calls may change the lists."""
        if not old_lists and not self._criteria.is_learning:
            return
        try:
            lists = await self._read_lists(clients, "server")
        except NotDelivered as fault:
            self._results.stopped = f"Stopped before the first call: {fault.message}"
            return
        if self._criteria.is_learning:
            self._results.listed = lists
            return
        for method, old in old_lists.items():
            entries = list(graded_entries(method, old, lists[method], self._criteria))
            self._results.add_definitions(
                entries, "the old server" if self._plan.old or self._results.old_address else "the baseline"
            )

    async def _replay_calls(self, clients: RecordedClients, about: Mapping[str, object]) -> None:
        selection, results = self._plan.selection, self._results
        replayer = CallReplayer(clients, self._criteria, IdMap(selection.id_sources))
        undelivered, has_delivered = 0, False
        scenario, reset = None, self._plan.server.reset
        for line, recorded in selection:
            if reset is not None and recorded.scenario != scenario:
                await reset()
                # After a reset, the server may give the same ids to other things.
                results.followed_ids += replayer.ids.followed
                scenario, replayer.ids = recorded.scenario, IdMap(selection.id_sources)
            replayed = await replayer.replay(recorded, line)
            if replayed.verdict != "skipped":
                fault = replayed.fault if isinstance(replayed.fault, NotDelivered) else None
                undelivered = undelivered + 1 if fault else 0
                is_hopeless = not has_delivered or undelivered >= _UNDELIVERED_IN_A_ROW
                if fault and fault.reason != "forbidden" and is_hopeless:
                    results.stopped = f"Stopped at line {line}: {fault.message}"
                    return
                has_delivered = True
            results.add(line, recorded, replayed.verdict, {**about, **replayed.details})
            if replayed.definitions is not None:
                results.add_definitions(replayed.definitions, "the recording")
            self._on_progress()
        results.followed_ids += replayer.ids.followed
        await self._compare_announcements(clients)

    async def _compare_announcements(self, clients: RecordedClients) -> None:
        """A list change names no call and may come late, so it only has to come at some time."""
        recorded = self._plan.selection.list_changes
        if recorded.keys() - clients.list_changes:
            await asyncio.sleep(_LATE_ANNOUNCEMENT_SECONDS)
        for method in sorted(recorded.keys() - clients.list_changes):
            place = ("notifications", "list_changes", method.split("/")[1])
            entry = {
                "kind": "notification_changed",
                "summary": f"The server never sent {method}, which the recording has at line {recorded[method]}",
                "path": ".".join(place),
            }
            is_allowed = self._criteria.ignores.path_around(place) or self._criteria.accepts("*", entry["kind"], place)
            if not is_allowed and entry not in self._results.missing_announcements:
                self._results.missing_announcements.append(entry)

    async def _probe(self) -> None:
        from gateway.migration.probes.approval import probe_approvals

        plan, results = self._plan, self._results
        has_modern_path = any(map(is_modern, results.revisions))
        if results.old_address and not (has_modern_path and plan.selection.approvals):
            return  # `compare` asks for probes only where they apply
        if not has_modern_path:
            results.stopped = "--probe needs the server's modern path, and it was spoken to only in the legacy era."
            return
        if not plan.selection.approvals:
            results.warnings.append("Nothing was probed: the recording has no form that was accepted.")
            return
        server = plan.server
        can_start_another = server.route.upstream.command is not None and server.route.sessions.max_total != 1
        other = plan.second or (server if can_start_another else None)
        async with contextlib.AsyncExitStack() as stack:
            listens = plan.selection.has_notifications
            clients = await stack.enter_async_context(server.clients("modern", listens=listens))
            second = await stack.enter_async_context(other.clients("modern")) if other else None
            # The warnings of the ignores are about the first pass alone.
            criteria = replace(self._criteria, ignores=copy.deepcopy(self._criteria.ignores))
            replayer = CallReplayer(clients, criteria, IdMap(plan.selection.id_sources))
            await probe_approvals(plan.selection, replayer, second, server.reset, results, self._on_progress)
