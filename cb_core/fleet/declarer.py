"""Keep this service's entry in each breaker's record up to date."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from cb_core.fleet import declarations, records
from cb_core.fleet.declarations import UNKNOWN_SERVICE, Declared
from cb_core.fleet.records import BREAKER, WorkerReport
from cb_core.fleet.view import MOST_KEYS, View
from cb_core.stores.base import Store

_UNUSED_SECONDS = 600.0  # Options that no worker has had for this long are gone from the code.


class Declarer:
    """Runs on the sync thread."""

    def __init__(self, store: Store, view: View, now: Callable[[], float], service: str) -> None:
        self._store = store
        self._view = view
        self._now = now
        self._service = service
        self._announced: dict[str, Declared] = {}

    def due(self, own: Mapping[str, Declared], active: Collection[str]) -> list[str]:
        """Return the names to declare. `active` ones have just been called."""
        listed = self._view.declarations
        unsure = [
            name
            for name, declared in own.items()
            if self._announced.get(name) is not declared or name in active or not listed.get(name)
        ]
        if self._view.is_partial and len(unsure) > MOST_KEYS:
            return []
        due = {name for name in unsure if self._should_replace(name, own[name])}
        self._announced.update({name: own[name] for name in unsure if name not in due})
        return sorted(due)

    def _should_replace(self, name: str, declared: Declared) -> bool:
        entry = self._entry(name)
        if entry is None:
            return True
        if (entry.fields, entry.origins) == (declared.fields, declared.origins):
            return False
        if bool(entry.options) != bool(declared.options):
            return bool(declared.options)
        # In a rolling deploy the newest wins, and the old workers do not write theirs back.
        return self._announced.get(name) is not declared

    def abandoned(self, own: Mapping[str, Declared]) -> list[str]:
        """Return the names whose stored options a deploy has dropped, leaving none."""
        now = self._now() + self._view.offset
        names = {
            name
            for name, declared in own.items()
            if (entry := self._entry(name))
            and entry.options
            and not declared.options
            and abs(now - entry.at) >= _UNUSED_SECONDS
        }
        for row in self._store.reports(now, sorted(names)) if names else ():
            with suppress(ValueError):
                report = WorkerReport.read(row, self._view.offset)
                is_ours = self._service in self._view.declarations[row.name]
                if report.options != {} and (report.service == self._service or not is_ours):
                    names.discard(row.name)
        return sorted(names)

    def declare(self, own: Mapping[str, Declared]) -> None:
        data: dict[tuple[str, str], str | None] = {}
        for name, declared in own.items():
            services = dict(self._view.declarations.get(name, {}))
            latest = max((each.at for each in services.values()), default=0)
            at = records.next_edition(latest, self._now() + self._view.offset)
            services.pop(UNKNOWN_SERVICE, None)
            services[self._service] = declared._replace(at=at)
            data[BREAKER, name] = declarations.write(services)
        if self._view.write(data):
            self._announced.update(own)

    def _entry(self, name: str) -> Declared | None:
        services = self._view.declarations.get(name, {})
        return services.get(self._service) or services.get(UNKNOWN_SERVICE)
