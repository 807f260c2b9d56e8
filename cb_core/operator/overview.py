"""What the dashboard, the command line and the metrics need beyond the public `Control`."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from math import inf
from typing import Any, NamedTuple, TypeVar, cast

from cb_core.circuit.outcomes import without_text
from cb_core.control import Control
from cb_core.errors import StoreError
from cb_core.features import rehearsals
from cb_core.features.components.lifecycle import RESTARTING, STOPPED
from cb_core.features.components.operations import ComponentStatus, ComponentWorker
from cb_core.features.history import layout
from cb_core.features.history.availability import Period
from cb_core.features.history.layout import Spark, Totals, read_page
from cb_core.features.history.operations import FailureGroup
from cb_core.features.incidents.operations import Incident
from cb_core.features.parking import Location, Parking
from cb_core.features.parking.records import Backlog
from cb_core.features.shedding.operations import known_rules
from cb_core.features.shedding.rules import Rule
from cb_core.fleet.policies import combined
from cb_core.fleet.records import HistoryEntry
from cb_core.fleet.reports import is_calm
from cb_core.fleet.settings import Mode
from cb_core.operator import wording
from cb_core.operator.statuses import by_name, known_names, matching
from cb_core.stores.base import PARKING, Page
from cb_core.util import grouped
from cb_core.worker.status import Status, WorkerStatus, worst_first


class Overview(NamedTuple):
    notable: list[Status]  # Worst first.
    calm: list[str]  # The rest: closed, automatic, under no rule, and without failures.
    read: Callable[[Collection[str]], list[Status]]  # Gives the statuses of calm names.


class OperatorControl(Control):
    """One is made for each request, command or scrape."""

    def __init__(self, control: Control) -> None:
        super().__init__(control._find, control._catalog)
        self.worker, self.catalog = self._find(), self._catalog

    # These are private in `Control` only because they are no part of the public API.
    preview, retune, replay_pass = Control._preview, Control._retune, Control._replay

    def overview(self, *, with_errors: bool) -> Overview:
        """Like `statuses`, for a page that shows few of many. It parses fewer reports."""
        stored, stale = self._fetch(None)
        worker, rows = self.worker, grouped(stored, lambda row: row.name)

        def read(names: Collection[str]) -> list[Status]:
            reports = by_name(worker, [row for name in names for row in rows[name]], names)
            known = known_names(worker, reports)
            return [worker.statuses.of(n, reports[n], stale=stale) for n in names if n in known]

        view, now, known = worker.view, worker.now(), known_names(worker, rows)
        with worker.locked():
            switched = {n for n, each in view.settings.items() if each.applies(now)}
            notable = {*switched, *matching([*switched & view.settings.patterns], known)}
            declared = view.policies.items()
            notable.update(n for n, each in declared if combined(each).fields.get("shadow"))
            notable.update(name for name, state in worker.states.items() if state.news)
            notable.update(view.tripped_names(), view.damaged_names())
        for rule in self.cached_rules():  # A rule for a name also covers its keys, as in name/key.
            keys = [f"{pattern}/*" for pattern in rule.breakers]
            notable.update(filter(rule.covers, known), matching(keys, known))
        notable.update(row.name for row in stored if not is_calm(row, with_errors))
        calm = sorted(known - notable)
        return Overview(sorted(read(notable), key=worst_first), calm, read)

    def series(self, name: str, seconds: float) -> tuple[Period, list[Totals]]:
        """Return a breaker's totals for each step of the period that ends now."""
        span = Period.ending(None, seconds, self.worker.store_time())
        pages = {page.partition: page for page in self._pages(span.partitions, [name])}
        return span, [read_page(pages.get(partition), Totals.read) for partition in span.partitions]

    def sparklines(self, names: Sequence[str]) -> dict[str, Spark]:
        pages = self._pages([layout.SPARKS], names)
        return {page.name: read_page(page, layout.read_spark) for page in pages}

    def all_time_totals(self) -> list[Page]:
        self._catch_up()
        return self._pages([layout.TOTALS], ["*"])

    def cached_rules(self) -> list[Rule]:
        """Like `rules`, without asking the store."""
        return known_rules(self.worker)

    def cached_patterns(self) -> dict[str, tuple[Mode, str]]:
        """Return each pattern that is switched: its mode, and who set that, until when and why."""
        view, now, found = self.worker.view, self.worker.now(), {}
        with view.locked():
            patterns = {name: view.settings[name] for name in sorted(view.settings.patterns)}
        for name, each in patterns.items():
            if each.mode_at(now) is not Mode.AUTO:
                ends_in = each.until - now if each.until < inf else None
                author = wording.signed(each.actor, ends_in, "until released", each.reason)
                found[name] = each.mode, author
        return found

    def cached_rehearsals(self) -> dict[str, str]:
        return rehearsals.in_force(self.worker)

    def is_injection_allowed(self) -> bool:
        return rehearsals.is_known_to_be_allowed(self.worker)

    def rule_warnings(self, rule: Rule) -> list[str]:
        """Say if a rule that is in force hits nothing."""
        with suppress(StoreError):
            return self._preview(asdict(rule)).warnings
        return []

    def backlog_if_any(self) -> list[Backlog]:
        """Like `backlog`, but it never raises, and a program that parks nothing makes no query."""
        with suppress(StoreError):
            return self.backlog() if self.catalog.functions else []
        return []

    def unreplayed(self, backlog: Sequence[Backlog]) -> list[str]:
        """Return the breakers whose calls are waiting while no replayer runs."""
        names, worker = [each.name for each in backlog if each.waiting], self.worker
        if not names:
            return []
        return worker.sync.run(lambda: Parking.of(worker).replayers.missing(names), briefly=True)

    def parked_elsewhere(self) -> list[Location]:
        """Return where other services have lately parked calls that this one cannot read."""
        own, now = Parking.of(self.worker).locations.own, self.worker.store_time()
        pages = [page for page in self._pages([PARKING], ["*"]) if page.expires > now]
        found = {read_page(page, Location.read) for page in pages}
        return sorted({each._replace(key="") for each in found if each.key not in ("", own.key)})

    def failing_components(self) -> list[ComponentStatus]:
        """It never raises, and a program that supervises nothing makes no query."""
        with suppress(StoreError):
            found = self.components() if self.catalog.components else []
            return [status for status in found if status.state in (STOPPED, RESTARTING)]
        return []

    def shortest_pause(self, since: float) -> float:
        """Return the time left of the shortest replay pause of the last `since` seconds."""
        backoffs = list(Parking.of(self.worker).queue.backoffs.values())
        left = [each.paused_until - self.worker.now() for each in backoffs]
        return min((max(seconds, 0) for seconds in left if seconds > -since), default=inf)


# Take exceptions' texts out of what an operator is shown. They may hold customers' data.

T = TypeVar("T")


def withheld(shown: T) -> T:
    """Return a copy in which each error is described without its text."""
    changes: dict[str, Any] = {}
    if isinstance(shown, Status | ComponentStatus):
        changes["workers"] = tuple(map(withheld, shown.workers))
    if isinstance(shown, Status | WorkerStatus | ComponentWorker | Incident) and shown.last_error:
        changes["last_error"] = without_text(shown.last_error)
    if isinstance(shown, FailureGroup):
        changes["sample"] = without_text(shown.sample)
    if isinstance(shown, HistoryEntry) and (last_error := shown.details.get("last_error")):
        changes["details"] = {**shown.details, "last_error": without_text(str(last_error))}
    return cast(T, replace(cast(Any, shown), **changes)) if changes else shown
