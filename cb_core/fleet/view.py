"""A worker's copy of the store's records, and the putting back of what a store has lost."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Any

from cb_core.clock import Clock
from cb_core.fleet import records
from cb_core.fleet.fleet_circuit import EVERYONE, NO_FLEET, FleetCircuit
from cb_core.fleet.order import NO_ORDER, Order
from cb_core.fleet.records import (
    BREAKER,
    CIRCUIT,
    NO_SETTINGS,
    ORDER,
    RULE,
    SETTINGS,
    Origins,
    Settings,
)
from cb_core.fleet.shed_rule import StoredRule
from cb_core.process import locked
from cb_core.stores.base import JournalEntry, Record, Revision, Store
from cb_core.text import clean_name, quoted, scrub

log = logging.getLogger("breakerboard")

Key = tuple[str, str]  # A record's kind and name.
Content = str | FleetCircuit | StoredRule | None

_RELOAD_SECONDS = 3600.0  # Pruning tells no reader, so a full read finds what is gone.


class View:
    """Only the sync pulls and writes. Other threads read the dicts under the lock."""

    def __init__(
        self, store: Store, clock: Clock, interval: float, on_change: Callable[[str, str], None]
    ) -> None:
        self.settings: dict[str, Settings] = {}
        self.declared: dict[str, dict[str, Any] | None] = {}
        self.origins: dict[str, Origins] = {}
        self.rules: dict[str, StoredRule] = {}
        self.orders: dict[str, Order] = {}
        self.damaged: dict[Key, str] = {}
        self.offset = clock.time() - clock.monotonic()  # A guess until the store has answered.
        self.pulled_at = -inf
        self.resets = 0  # Times that the store may have lost data.
        self._store = store
        self._now = clock.monotonic
        self._interval = interval
        self._on_change = on_change
        self._circuits: dict[str, FleetCircuit] = {}
        self._records: dict[Key, Record] = {}
        self._lost: set[Key] = set()  # The store has an older record than this view, or none.
        self._revision = self._written = Revision()
        self._reloaded_at = -inf
        # Each tells whether it took the record, or knows a newer one.
        self._appliers = {
            SETTINGS: self._apply_settings,
            CIRCUIT: self._apply_circuit,
            RULE: self._apply_rule,
            ORDER: self._apply_order,
        }

    def circuit(self, name: str) -> FleetCircuit:
        """Return the fleet's circuit. One from before the operator's last reset is closed."""
        fleet = self._circuits.get(name, NO_FLEET)
        reset = self.settings.get(name, NO_SETTINGS).reset
        if fleet.reset == reset:
            return fleet
        return FleetCircuit(reset=reset, era=fleet.era, edition=fleet.edition)

    def tripped_names(self) -> list[str]:
        return [name for name in self._circuits if not self.circuit(name).is_closed]

    def damaged_names(self) -> list[str]:
        """Return the breakers with a damaged record, unless the name itself is the damage."""
        return [
            name for kind, name in self.damaged if kind not in (RULE, ORDER) and _is_clean(name)
        ]

    def pull(self, *, everything: bool = False) -> None:
        asked = self._now()
        everything = everything or asked - self._reloaded_at >= _RELOAD_SECONDS
        changes = self._store.changes(Revision() if everything else self._revision)
        # The store read its clock between the question and the answer.
        self.offset = min(max(self.offset, changes.now - self._now()), changes.now - asked)
        is_whole = everything or not changes.revision.follows(self._revision)
        is_reset = not all(map(changes.revision.follows, (self._revision, self._written)))
        if is_reset and not is_whole:
            return self.pull(everything=True)

        found = list(changes.records)
        if is_whole:
            absent = self._records.keys() - {(record.kind, record.name) for record in found}
            found += [Record(*key, None) for key in absent]
            self._reloaded_at = asked
        # Settings first: a circuit is read in the light of the last reset.
        for record in sorted(found, key=lambda record: record.kind != SETTINGS):
            self._take(record)
        self._revision = self._written = changes.revision
        self.resets += is_reset
        self.pulled_at = asked
        return None

    def write(self, data: Mapping[Key, Content], entries: Sequence[JournalEntry] = ()) -> bool:
        """Replace records, unless one has changed since the last pull. Then pull again."""
        before = [self._records.get(key, Record(*key, None)) for key in data]
        replacements = list(map(self._replacement, before, data.values()))
        revision = self._store.write(replacements, entries)
        if revision is None:
            self.pull()
            if before == [self._records.get(key, Record(*key, None)) for key in data]:
                self.pull(everything=True)  # One was pruned, or the store was restored.
            return False
        self._written = revision
        for record in replacements:
            self._take(record._replace(version=revision.counter))
        return True

    def _replacement(self, record: Record, new: Content) -> Record:
        if isinstance(new, FleetCircuit):
            return record._replace(data=new.write(self.offset), expires=new.expires + self.offset)
        if isinstance(new, StoredRule):
            return record._replace(data=json.dumps(new.stored), expires=new.expires)
        return record._replace(data=new)

    def put_back(self, worker: str) -> None:
        """Write what this worker knows and the store has lost. The newest of all workers' wins."""
        data = {key: self._known(*key) for key in self._lost}
        audit = {"actor": "breakerboard", "reason": "the store had lost these settings"}
        now = self._now() + self.offset
        entries = [
            records.journal_entry(name, now, action="restore", worker=worker, **audit)
            for kind, name in data
            if kind == SETTINGS
        ]
        if data and self.write(data, entries) and entries:
            message = "Put back the settings of %d breaker(s), which %s had lost."
            log.warning(message, len(entries), self._store)

    def _known(self, kind: str, name: str) -> Content:
        if kind == SETTINGS:
            return json.dumps(self.settings[name].stored)
        if kind == ORDER:
            return self.orders[name].write()
        return self.rules[name] if kind == RULE else self._circuits[name]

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
        if record.data is None and not record.version:
            del self._records[key]

    def _report(self, key: Key, why: str) -> None:
        problem = f"The stored {key[0]} record is damaged: {why}"
        with locked():
            self.damaged[key] = problem
        log.error("Breaker %s: %s", quoted(key[1]), problem)

    def _apply(self, record: Record) -> None:
        kind, name, data = record[:3]
        if kind not in (BREAKER, *self._appliers):
            return
        if data is not None and not _is_clean(name):
            raise ValueError("its name is not a valid one in lower case")
        if kind == BREAKER and data is None:
            self.declared.pop(name, None)
            self.origins.pop(name, None)
        elif kind == BREAKER and data is not None:
            self.declared[name], self.origins[name] = records.read_declared(data)
        elif self._appliers[kind](name, data):
            self._lost.discard((kind, name))
            self._on_change(kind, name)
        else:
            self._lost.add((kind, name))

    def _apply_settings(self, name: str, data: str | None) -> bool:
        settings = NO_SETTINGS if data is None else Settings.read(data, self.offset)
        if settings.edition < self.settings.get(name, NO_SETTINGS).edition:
            return False
        self.settings[name] = settings
        if data is None:
            del self.settings[name]
        return True

    def _apply_order(self, name: str, data: str | None) -> bool:
        order = NO_ORDER if data is None else Order.read(data)
        if order.edition < self.orders.get(name, NO_ORDER).edition:
            return False
        self.orders[name] = order
        return True

    def _apply_rule(self, id: str, data: str | None) -> bool:
        rule = None if data is None else StoredRule.read(id, data, self.offset)
        known = self.rules.get(id)
        if known and known.edition > (rule.edition if rule else 0):
            is_pruned = (known.expires or inf) < self._now() + self.offset + 60
            if not is_pruned:
                return False
        self.rules.pop(id, None)
        if rule:
            self.rules[id] = rule
        return True

    def _apply_circuit(self, name: str, data: str | None) -> bool:
        now, known = self._now(), self._circuits.get(name, NO_FLEET)
        fleet = NO_FLEET if data is None else FleetCircuit.read(data, self.offset, now)
        # A record near its end may have been pruned rather than lost.
        if fleet.edition < known.edition and now < known.expires - 2 * self._interval:
            # Another worker may know of a lease that this one does not, so nobody probes until
            # all have had time to put back what they know.
            until = now + 2 * self._interval
            self._circuits[name] = known._replace(yielder=EVERYONE, yield_until=until)
            return False
        self._circuits[name] = fleet
        if data is None:
            del self._circuits[name]
        return True


def _is_clean(name: str) -> bool:
    try:
        return clean_name(name) == name
    except ValueError:
        return False
