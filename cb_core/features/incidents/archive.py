"""Keep ended incidents, each with its calls, for longer than the history keeps single minutes."""

from collections.abc import Sequence
from operator import sub
from typing import Annotated, Any, NamedTuple

from cb_core.circuit.counts import added
from cb_core.features.history import layout
from cb_core.features.history.availability import Period
from cb_core.features.history.layout import DAYS, MINUTES, TIERS, Tier, Totals, read_page
from cb_core.features.incidents.record import LEAD_SECONDS, IncidentRecord
from cb_core.fleet import codec
from cb_core.fleet.codec import Fields, Form
from cb_core.stores.base import Page, Store

_MARGIN_STEPS = 5  # A chart shows this many before an incident and after it.
_TIERS = {tier.step: tier for tier in TIERS}


class Calls(NamedTuple):
    failed: int
    refused: int
    fallbacks: int


class Series(NamedTuple):
    """One breaker's calls in each step of a period."""

    period: Period
    totals: Sequence[Totals]

    def during(self, incident: IncidentRecord, now: float) -> Calls:
        """Add up the whole steps that the incident touches, less the previous incident's calls."""
        total = self._between(incident, incident.started - LEAD_SECONDS, incident.ended or now)
        pairs = zip(total, incident.counted_before or (0, 0, 0), strict=True)
        return Calls(*(max(0, count - before) for count, before in pairs))

    def last_minute(self, incident: IncidentRecord) -> tuple[int, ...]:
        calls = self._between(incident, incident.ended, incident.ended)
        return tuple(calls) if self.period.tier == MINUTES else ()

    def _between(self, incident: IncidentRecord, start: float, end: float) -> Calls:
        """Count the injected calls for a rehearsal's incident, and the rest for a real one."""
        first, last = self.period.tier.number(start), self.period.tier.number(end)
        steps = zip(self.period.numbers, self.totals, strict=True)
        counts = added(totals.counts for number, totals in steps if first <= number <= last)
        failed = min(counts.injected - counts.injected_refusals, counts.failures)
        refused = min(counts.injected - failed, counts.refused)
        injected = Calls(failed, refused, counts.injected_fallbacks)
        every = Calls(counts.failures, counts.refused, counts.fallbacks)
        return injected if incident.injected else Calls(*map(sub, every, injected))


def share_a_step(earlier: IncidentRecord, started: float, tier: Tier = MINUTES) -> bool:
    """Tell whether an incident's last step in the history is the first of a later one."""
    is_later = 0 < earlier.ended <= started and earlier.started < started
    return is_later and tier.number(earlier.ended) >= tier.number(started - LEAD_SECONDS)


_INCIDENT = Form(dict[str, Any], lambda given, _: IncidentRecord.read(given), codec.write)


class Archived(NamedTuple):
    incident: Annotated[IncidentRecord, _INCIDENT]
    step: int  # Of its tier,
    first: int  # and the number of the step with which its totals begin.
    totals: Annotated[Sequence[Totals], layout.listed(Totals.read)]

    @property
    def series(self) -> Series:
        numbers = range(self.first, self.first + len(self.totals))
        return Series(Period(_TIERS[self.step], numbers), self.totals)

    @classmethod
    def read(cls, fields: Fields) -> "Archived | None":
        if not fields:
            return None
        found = codec.read(cls, fields)
        if not (found.step in _TIERS and found.totals):
            raise ValueError("its totals are of the wrong type")
        if found.first * found.step > found.incident.started:
            raise ValueError("its totals begin after it")
        return found


def keep(store: Store, ended: Sequence[IncidentRecord], now: float) -> dict[str, IncidentRecord]:
    """Count their calls, and archive them. Return them with those counts, by id."""
    counted, pages, histories = {}, [], from_history(store, ended, now)
    for incident in ended:
        series, day = histories[incident.id], DAYS.number(incident.started)
        calls, (tier, numbers) = series.during(incident, now)._asdict(), series.period
        counted[incident.id] = incident._replace(**calls, last_minute=series.last_minute(incident))
        kept = Archived(counted[incident.id], tier.step, numbers.start, series.totals)
        data = codec.dump(codec.write(kept))
        pages.append(Page(_partition(day), incident.id, data, DAYS.expires(day)))
    store.write_pages(pages)
    return counted


def archived(store: Store, now: float) -> list[Archived]:
    days = range(DAYS.number(now) - DAYS.steps_kept, DAYS.number(now) + 1)
    pages = store.pages([_partition(day) for day in days])
    return [found for page in pages if (found := read_page(page, Archived.read))]


def period_around(incident: IncidentRecord, now: float) -> Period:
    """Choose the finest steps in which the history still has all of it."""
    for tier in TIERS:
        oldest = tier.number(now) - tier.steps_kept
        first = tier.number(min(incident.started, now) - LEAD_SECONDS)
        if first >= oldest:
            break
    last = min(tier.number(incident.ended or now) + _MARGIN_STEPS, tier.number(now))
    first = max(first - _MARGIN_STEPS, oldest)
    return Period(tier, range(first, max(first, last) + 1))


def from_history(
    store: Store, incidents: Sequence[IncidentRecord], now: float
) -> dict[str, Series]:
    """Return the calls around each incident, by its id."""
    periods = {incident.id: period_around(incident, now) for incident in incidents}
    partitions = {key for period in periods.values() for key in period.partitions}
    pages = layout.fetch(store, partitions, {incident.name for incident in incidents})

    def series(name: str, period: Period) -> Series:
        found = (pages.get((key, name)) for key in period.partitions)
        return Series(period, [read_page(page, Totals.read) for page in found])

    return {incident.id: series(incident.name, periods[incident.id]) for incident in incidents}


def _partition(day: int) -> str:
    """A day's pages expire together."""
    return f"incidents:{day}"
