"""Keep ended incidents, each with its calls, for longer than the history keeps single minutes."""

from collections.abc import Mapping, Sequence
from operator import sub
from typing import Any, NamedTuple

from cb_core.circuit.counts import added
from cb_core.features.history.availability import Period
from cb_core.features.history.layout import DAYS, MINUTES, TIERS, Tier, Totals, read_page
from cb_core.features.incidents.record import IncidentRecord
from cb_core.fleet import codec
from cb_core.stores.base import Page, Store

_LEAD_SECONDS = 10.0  # The failures that open a circuit come just before the incident starts.
_MARGIN_STEPS = 5  # A chart shows this many before an incident and after it.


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
        total = self._between(incident, incident.started - _LEAD_SECONDS, incident.ended or now)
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
    return is_later and tier.number(earlier.ended) >= tier.number(started - _LEAD_SECONDS)


class Archived(NamedTuple):
    incident: IncidentRecord
    series: Series

    def page(self) -> Page:
        period, day = self.series.period, DAYS.number(self.incident.started)
        fields = {
            "incident": self.incident._asdict(),
            "step": period.tier.step,
            "first": period.numbers.start,
            "totals": [codec.write(totals) for totals in self.series.totals],
        }
        return Page(_partition(day), self.incident.id, codec.dump(fields), DAYS.expires(day))

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "Archived | None":
        if not fields:
            return None
        tier = next((each for each in TIERS if each.step == fields.get("step")), None)
        rows = codec.get(fields, "totals", list, [])
        first = int(codec.number(fields, "first", 0))
        if not (tier and rows and all(isinstance(row, dict) for row in rows)):
            raise ValueError("its totals are of the wrong type")
        incident = IncidentRecord.read(codec.get(fields, "incident", dict, {}))
        if first > tier.number(incident.started):
            raise ValueError("its totals begin after it")
        period = Period(tier, range(first, first + len(rows)))
        return cls(incident, Series(period, list(map(Totals.read, rows))))


def archived(store: Store, now: float) -> list[Archived]:
    days = range(DAYS.number(now) - DAYS.steps_kept, DAYS.number(now) + 1)
    pages = store.pages([_partition(day) for day in days])
    return [found for page in pages if (found := read_page(page, Archived.read))]


def period_around(incident: IncidentRecord, now: float) -> Period:
    """Choose the finest steps in which the history still has all of it."""
    for tier in TIERS:
        oldest = tier.number(now) - tier.steps_kept
        first = tier.number(min(incident.started, now) - _LEAD_SECONDS)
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
    partitions = sorted({key for period in periods.values() for key in period.partitions})
    names = sorted({incident.name for incident in incidents})
    pages = {page[:2]: page for page in store.pages(partitions, names)} if names else {}

    def series(name: str, period: Period) -> Series:
        found = (pages.get((key, name)) for key in period.partitions)
        return Series(period, [read_page(page, Totals.read) for page in found])

    return {incident.id: series(incident.name, periods[incident.id]) for incident in incidents}


def _partition(day: int) -> str:
    """A day's pages expire together."""
    return f"incidents:{day}"
