"""Keep this service's entry in each breaker's record up to date."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from math import inf

from cb_core.fleet import records
from cb_core.fleet.policies import UNKNOWN_SERVICE, Declared, weight, write
from cb_core.fleet.records import BREAKER
from cb_core.fleet.view import MOST_KEYS, View
from cb_core.stores.base import Store

_UNUSED_SECONDS = 600.0  # Options that no worker has had for this long are gone from the code.
_LOOK_SECONDS = 60.0  # Between two checks for such options.
_RETIRED_SECONDS = 86400.0  # A service that has not called for this long has its entry dropped.
_SEEN_SECONDS = 3600.0  # How often a service that shares a breaker says that it is still calling.


@dataclass(eq=False, repr=False)
class Declarer:
    """Runs on the sync thread."""

    store: Store
    view: View
    now: Callable[[], float]
    service: str

    def __post_init__(self) -> None:
        self._announced: dict[str, Declared] = {}
        self._looked_at = -inf

    def due(self, own: Mapping[str, Declared], active: Collection[str]) -> list[str]:
        """Return the names to declare. `active` ones have just been called."""
        listed = self.view.declarations
        unsure = [
            name
            for name, declared in own.items()
            if self._announced.get(name) is not declared or name in active or not listed.get(name)
        ]
        if self.view.is_partial and len(unsure) > MOST_KEYS:
            return []
        due = {name for name in unsure if self._should_replace(name, own[name])}
        self._announced.update({name: own[name] for name in unsure if name not in due})
        called = {name: own[name] for name in active if name in own}
        due.update(name for name, declared in called.items() if self._is_unseen(name, declared))
        return sorted(due | self._abandoned(called))

    def _should_replace(self, name: str, declared: Declared) -> bool:
        entry = self._entry(name)
        if entry is None:
            return True
        if entry.says_the_same(declared):
            return False
        if weight(entry.options) != weight(declared.options):
            return weight(entry.options) < weight(declared.options)
        # In a rolling deploy the newest wins, and the old workers do not write theirs back.
        return self._announced.get(name) is not declared

    def _abandoned(self, own: Mapping[str, Declared]) -> set[str]:
        """Return the names whose stored options a deploy has dropped."""
        now, offset = self.now(), self.view.offset
        weights = {
            name: weight(entry.options)
            for name, declared in own.items()
            if (entry := self._entry(name))
            and abs(now + offset - entry.at) >= _UNUSED_SECONDS
            and weight(entry.options) > weight(declared.options)
        }
        if not weights or now - self._looked_at < _LOOK_SECONDS:
            return set()
        names, self._looked_at = set(weights), now
        for report in records.read_reports(self.store.reports(now + offset, sorted(names)), offset):
            is_named = self.service in self.view.declarations[report.name]
            is_ours = report.service == self.service or not is_named
            has_them = weight(report.options) >= weights[report.name]
            if is_ours and has_them and now - report.at < _UNUSED_SECONDS:
                names.discard(report.name)
        return names

    def _is_unseen(self, name: str, declared: Declared) -> bool:
        services, now = self.view.declarations.get(name, {}), self.now() + self.view.offset
        entry = services.get(self.service)
        if len(services) < 2 or entry is None or not entry.says_the_same(declared):
            return False
        return abs(now - entry.seen) >= _SEEN_SECONDS

    def declare(self, own: Mapping[str, Declared]) -> None:
        data: dict[tuple[str, str], str | None] = {}
        now = self.now() + self.view.offset
        for name, declared in own.items():
            listed = self.view.declarations.get(name, {})
            services = {
                # A service that has a breaker to itself does not say when it calls.
                service: each if len(listed) > 1 else each._replace(seen=now)
                for service, each in listed.items()
                if service != UNKNOWN_SERVICE
                and (len(listed) == 1 or now - each.seen < _RETIRED_SECONDS)
            }
            entry = listed.get(self.service)
            latest = max((each.at for each in listed.values()), default=0)
            at = records.next_timestamp(latest, now)
            if entry and entry.says_the_same(declared):
                at = entry.at
            services[self.service] = declared._replace(at=at, seen=now)
            data[BREAKER, name] = write(services)
        if self.view.write(data):
            self._announced.update(own)

    def _entry(self, name: str) -> Declared | None:
        services = self.view.declarations.get(name, {})
        return services.get(self.service) or services.get(UNKNOWN_SERVICE)
