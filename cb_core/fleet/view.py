"""A worker's copy of the store's records."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from cb_core.clock import Clock
from cb_core.fleet import records
from cb_core.fleet.records import BREAKER, NO_SETTINGS, SETTINGS, Settings
from cb_core.process import locked
from cb_core.stores.base import JournalEntry, Record, Revision, Store
from cb_core.text import clean_name, quoted, scrub

log = logging.getLogger("breakerboard")


class View:
    """Only the sync pulls and writes. Other threads read the dicts under the lock."""

    def __init__(
        self, store: Store, clock: Clock, on_settings: Callable[[str, Settings], None]
    ) -> None:
        self.settings: dict[str, Settings] = {}
        self.declared: dict[str, dict[str, Any] | None] = {}
        self.damaged: dict[tuple[str, str], str] = {}
        self.offset = clock.time() - clock.monotonic()  # A guess until the store has answered.
        self._store = store
        self._now = clock.monotonic
        self._on_settings = on_settings
        self._revision = Revision()
        self._records: dict[tuple[str, str], Record] = {}

    def pull(self) -> None:
        changes = self._store.changes(self._revision)
        self.offset = changes.now - self._now()
        if not changes.revision.follows(self._revision):
            present = {(record.kind, record.name) for record in changes.records}
            for kind, name in self._records.keys() - present:
                self._take(Record(kind, name, None))
        for record in changes.records:
            self._take(record)
        self._revision = changes.revision

    def write(
        self, data: dict[tuple[str, str], str | None], entries: Sequence[JournalEntry] = ()
    ) -> bool:
        """Replace records, by kind and name, unless one has changed since the last pull."""
        replacements = [
            self._records.get(key, Record(*key, None))._replace(data=text)
            for key, text in data.items()
        ]
        version = self._store.write(replacements, entries)
        if version is None:
            return False
        for record in replacements:
            self._take(record._replace(version=version))
        return True

    def damaged_names(self) -> list[str]:
        """Return the breakers with a damaged record, unless the name itself is the damage."""
        return [name for _, name in self.damaged if _is_clean(name)]

    def _take(self, record: Record) -> None:
        key = (record.kind, record.name)
        if self._records.get(key) == record:
            return
        try:
            with locked():
                self._apply(record)
                self.damaged.pop(key, None)
                fields = self.settings.get(record.name, NO_SETTINGS).unreadable
            if fields and record.kind == SETTINGS:
                self._report(key, f"cannot read {', '.join(fields)}. Tune or untune to repair it.")
        except ValueError as error:
            why = scrub(str(error)).rstrip(".")
            self._report(key, f"{why}. It is skipped; any switch writes it afresh.")
        # Last, so that a child forked before this point takes the record again.
        self._records[key] = record

    def _report(self, key: tuple[str, str], why: str) -> None:
        problem = f"The stored {key[0]} record is damaged: {why}"
        with locked():
            self.damaged[key] = problem
        log.error("Breaker %s: %s", quoted(key[1]), problem)

    def _apply(self, record: Record) -> None:
        kind, name, data, _ = record
        if kind not in (BREAKER, SETTINGS):
            return
        if data is not None and not _is_clean(name):
            raise ValueError("its name is not a valid one in lower case")
        if kind == BREAKER and data is None:
            self.declared.pop(name, None)
        elif kind == BREAKER and data is not None:
            self.declared[name] = records.read_declared(data)
        elif data is None:
            self.settings.pop(name, None)
            self._on_settings(name, NO_SETTINGS)
        else:
            self.settings[name] = Settings.read(data, self.offset)
            self._on_settings(name, self.settings[name])


def _is_clean(name: str) -> bool:
    try:
        return clean_name(name) == name
    except ValueError:
        return False
