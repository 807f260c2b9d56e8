"""A worker's copy of the store's records, and the putting back of what a store has lost."""

import json
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from math import inf

from cb_core.clock import Clock
from cb_core.fleet import declarations, records, settings_merge, stored
from cb_core.fleet.declarations import ByService
from cb_core.fleet.fleet_circuit import EVERYONE, NO_FLEET, FleetCircuit
from cb_core.fleet.order import NO_ORDER, Order
from cb_core.fleet.records import (
    BREAKER,
    CIRCUIT,
    NO_SETTINGS,
    OPERATORS_KINDS,
    ORDER,
    RULE,
    SETTINGS,
    Mode,
    Settings,
)
from cb_core.fleet.shed_rule import StoredRule
from cb_core.process import chance, locked
from cb_core.stores.base import Changes, JournalEntry, Record, Revision, Store
from cb_core.text import clean_name, quoted, scrub

log = logging.getLogger("breakerboard")

Key = tuple[str, str]  # A record's kind and name.
Content = str | FleetCircuit | StoredRule | None

MOST_KEYS = 200  # That are asked for by name at once.
_URGENT_KINDS = (*OPERATORS_KINDS, CIRCUIT)
_RELOAD_SECONDS = 3600.0  # Pruning tells no reader, so a full read finds what is gone.
_RECHECK_SECONDS = 5.0  # Nor does an edit by hand, so the switches in force are read again.
_AWAY_SECONDS = 30.0  # After this long without a read, a circuit known as open may have closed.
_CLOCK_STEP = 5.0  # A larger change in the store's clock is no drift.


class View:
    """Only the sync pulls and writes. Other threads read the dicts under the lock."""

    def __init__(
        self,
        store: Store,
        clock: Clock,
        interval: float,
        on_change: Callable[[str, str], None],
        own_names: Collection[str],
    ) -> None:
        self.settings: dict[str, Settings] = {}
        self.declarations: dict[str, ByService] = {}
        self.rules: dict[str, StoredRule] = {}
        self.orders: dict[str, Order] = {}
        self.damaged: dict[Key, str] = {}
        self.offset = clock.time() - clock.monotonic()  # A guess until the store has answered.
        self.pulled_at = -inf
        self.confirmed_at = -inf  # The same, or when it last wrote, if that is later.
        self.is_partial = True  # Other workers' declarations are still to be read.
        self.changes = 0  # Grows whenever an operator's record changes.
        self.resets = 0  # Times that the store may have lost data.
        self._store = store
        self._clock = clock
        self._now = clock.monotonic
        self._own_offset = self.offset  # The host's wall clock minus its monotonic one.
        self._interval = interval
        self._on_change = on_change
        self._own_names = own_names
        self._circuits: dict[str, FleetCircuit] = {}
        self._records: dict[Key, Record] = {}
        self._lost: set[Key] = set()  # The store has an older or a damaged record, or none.
        self._misdated: set[Key] = set()  # Written before the store's clock stepped back.
        self._recalled: set[Key] = set()  # From the local copy, until the store first answers.
        self._revision = self._written = Revision()
        self._reload_at = self._recheck_at = -inf
        self._has_put_off_reload = False
        # Each tells whether it took the record, or knows a newer one.
        self._appliers = {
            BREAKER: self._apply_declarations,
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

    # Reading.

    def pull(self, *, everything: bool = False) -> None:
        asked = self._now()
        is_due = asked >= self._reload_at
        missed_a_closing = asked - self.pulled_at > _AWAY_SECONDS and self.tripped_names()
        # A caller may be waiting, and there is no limit to the number of declarations.
        is_urgent = self._store.blocking and asked - self.pulled_at > 2 * self._interval
        if not everything and (
            missed_a_closing or (is_due and is_urgent and not self._has_put_off_reload)
        ):
            return self._pull_what_calls_need(asked)

        everything = everything or is_due
        changes = self._store.changes(Revision() if everything else self._revision)
        is_whole = everything or not changes.revision.follows(self._revision)
        if not (is_whole or changes.revision.follows(self._written)):
            return self.pull(everything=True)
        self._take_changes(changes, asked, expected=self._records if is_whole else ())
        if is_whole:
            self._reload_at = asked + _RELOAD_SECONDS
            self.is_partial = self._has_put_off_reload = False
        return None

    def _pull_what_calls_need(self, asked: float) -> None:
        with locked():
            is_few = len(self._own_names) <= MOST_KEYS
            keys = [(BREAKER, name) for name in self._own_names] if is_few else []
        changes = self._store.select(_URGENT_KINDS, keys)
        expected = [key for key in self._records if key[0] in _URGENT_KINDS] + keys
        self._take_changes(changes, asked, expected)
        self._reload_at = self._now() + self._interval
        self.is_partial = self._has_put_off_reload = True

    def _take_changes(self, changes: Changes, asked: float, expected: Iterable[Key]) -> None:
        # The store read its clock between the question and the answer.
        offset = min(max(self.offset, changes.now - self._now()), changes.now - asked)
        step, self.offset = offset - self.offset, offset
        own_offset = self._clock.time() - self._now()
        own_step, self._own_offset = own_offset - self._own_offset, own_offset
        # A host that wakes from sleep sees every clock but the monotonic one step forward.
        may_have_slept = step > 0 and abs(step - own_step) < _CLOCK_STEP
        if abs(step) > _CLOCK_STEP and self.pulled_at > -inf and not may_have_slept:
            self._follow_clock_step(step)
        self._take_all(changes.records, expected)
        self.resets += not all(map(changes.revision.follows, (self._revision, self._written)))
        self._revision = self._written = changes.revision
        with locked():
            self.forget_recalled()
            self.pulled_at = self.confirmed_at = asked

    def _take_all(self, found: Sequence[Record], expected: Iterable[Key]) -> None:
        present = {(record.kind, record.name) for record in found}
        absent = [
            Record(*key, None) for key in expected if key in self._records and key not in present
        ]
        # Settings first: a circuit is read in the light of the last reset.
        for record in sorted([*found, *absent], key=lambda record: record.kind != SETTINGS):
            self._take(record)

    def recheck(self) -> None:
        """Read the switches in force again, in case one was damaged or deleted by hand."""
        now = self._now()
        if now < self._recheck_at or not self._store.shared:
            return
        with locked():
            keys = [
                *(
                    (SETTINGS, n)
                    for n, s in self.settings.items()
                    if s.tuning or s.mode_at(now) is not Mode.AUTO
                ),
                *((RULE, id) for id, rule in self.rules.items() if now < rule.until),
                *((ORDER, name) for name, order in self.orders.items() if order.stopped),
            ]
        if keys and self._recheck_at > -inf:
            keys = chance.sample(keys, min(len(keys), MOST_KEYS))
            self._take_all(self._store.select((), keys).records, keys)
        self._recheck_at = now + _RECHECK_SECONDS

    def _follow_clock_step(self, step: float) -> None:
        """Let a timed switch end when new workers think it does, and never later than was meant."""
        store_time = self._now() + self.offset
        with locked():
            timed = {
                **{(SETTINGS, name): each.stored for name, each in self.settings.items()},
                **{(RULE, id): each.stored for id, each in self.rules.items()},
            }
            for key, fields in timed.items():
                if not fields.get("until"):
                    continue
                if step < 0 and fields["until"] > store_time:
                    fields = settings_merge.moved_in_time(fields, step)
                    self._misdated.add(key)
                with suppress(ValueError):
                    self._appliers[key[0]](key[1], json.dumps(fields))
                    self._changed(*key)
            if step < 0:
                self._misdated.update((CIRCUIT, name) for name in self._circuits)

    # The host's local copy.

    def operators_records(self) -> list[Record]:
        with locked():
            keys = [
                *((SETTINGS, name) for name in self.settings),
                *((RULE, id) for id in self.rules),
                *((ORDER, name) for name in self.orders),
            ]
            return [self._replacement(Record(*key, None), self._known(*key)) for key in keys]

    def recall(self, copied: Iterable[Record], offset: float) -> None:
        """Take in the records that are newer than this view's."""
        with locked():
            is_new = self.pulled_at == -inf
            if is_new and not self._records:
                self.offset = offset
            for kind, name, data, *_ in copied:
                if kind not in OPERATORS_KINDS or (is_new and (kind, name) in self._records):
                    continue
                before = self._edition(kind, name)
                with suppress(ValueError):
                    self._appliers[kind](name, data)
                if self._edition(kind, name) != before:
                    (self._recalled if is_new else self._lost).add((kind, name))
                    self._changed(kind, name)

    def forget_recalled(self) -> None:
        """Go by the store alone, where nothing but the local copy vouches for a record."""
        with locked():
            for key in list(self._recalled):
                with suppress(ValueError):
                    self._apply(self._records.get(key, Record(*key, None)))

    # Writing.

    def write(self, data: Mapping[Key, Content], entries: Sequence[JournalEntry] = ()) -> bool:
        """Replace records, unless one has changed since the last pull. Then pull again."""
        asked = self._now()
        before = [self._records.get(key, Record(*key, None)) for key in data]
        replacements = list(map(self._replacement, before, data.values()))
        revision = self._store.write(replacements, entries)
        if revision is None:
            self.pull()
            if before == [self._records.get(key, Record(*key, None)) for key in data]:
                self.pull(everything=True)  # One was pruned, or the store was restored.
            return False
        self._written, self.confirmed_at = revision, asked
        for record in replacements:
            self._take(record._replace(version=revision.counter))
        return True

    def _replacement(self, record: Record, new: Content) -> Record:
        if isinstance(new, FleetCircuit):
            return record._replace(data=new.write(self.offset), expires=new.expires + self.offset)
        if isinstance(new, StoredRule):
            return record._replace(data=json.dumps(new.stored), expires=new.expires)
        return record._replace(data=new)

    def correct_dates(self) -> None:
        """Rewrite the records that a step of the store's clock has left in the future."""
        with locked():
            data = {key: self._known(*key) for key in self._misdated}
        if data and self.write(data):
            self._misdated -= data.keys()

    def put_back(self, worker: str) -> None:
        """Write what this worker knows and the store has lost. The newest of all workers' wins."""
        with locked():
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

    def _edition(self, kind: str, name: str) -> float | None:
        """Return that of an operator's record, or None if this view has none."""
        known = self.settings if kind == SETTINGS else self.rules if kind == RULE else self.orders
        return known[name].edition if name in known else None

    # Taking in one record.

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
            with locked():
                if record.kind in OPERATORS_KINDS and self._edition(*key) is not None:
                    self._recalled.discard(key)
                    self._lost.add(key)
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
        if kind not in self._appliers:
            return
        if data is not None and not _is_clean(name):
            raise ValueError("its name is not a valid one in lower case")
        self._misdated.discard((kind, name))
        if self._appliers[kind](name, data, overrules=(kind, name) in self._recalled):
            self._lost.discard((kind, name))
        else:
            self._lost.add((kind, name))
        self._recalled.discard((kind, name))
        self._changed(kind, name)

    def _changed(self, kind: str, name: str) -> None:
        self.changes += kind in OPERATORS_KINDS
        self._on_change(kind, name)

    def _apply_declarations(self, name: str, data: str | None, overrules: bool = False) -> bool:
        if data is None:
            self.declarations.pop(name, None)
        else:
            self.declarations[name] = declarations.read(data)
        return True

    def _apply_settings(self, name: str, data: str | None, overrules: bool = False) -> bool:
        found = NO_SETTINGS if data is None else Settings.read(data, self.offset)
        if not overrules and (known := self.settings.get(name)):
            if found.edition == known.edition and len(found.unreadable) > len(known.unreadable):
                return False
            merged = settings_merge.merged(known.stored, found.stored)
            if merged is not found.stored:
                if merged is not known.stored:
                    self.settings[name] = Settings.read(json.dumps(merged), self.offset)
                return False
        self.settings[name] = found
        if data is None:
            del self.settings[name]
        return True

    def _apply_order(self, name: str, data: str | None, overrules: bool = False) -> bool:
        order = NO_ORDER if data is None else Order.read(data)
        if not overrules and order.edition < self.orders.get(name, NO_ORDER).edition:
            return False
        self.orders[name] = order
        if data is None:
            del self.orders[name]
        return True

    def _apply_rule(self, id: str, data: str | None, overrules: bool = False) -> bool:
        rule = None if data is None else StoredRule.read(id, data, self.offset)
        known = None if overrules else self.rules.get(id)
        if known and known.edition > (rule.edition if rule else 0):
            is_pruned = (known.expires or inf) < self._now() + self.offset + 60
            if not is_pruned:
                return False
        self.rules.pop(id, None)
        if rule:
            self.rules[id] = rule
        return True

    def _apply_circuit(self, name: str, data: str | None, overrules: bool = False) -> bool:
        now, known = self._now(), self._circuits.get(name, NO_FLEET)
        fleet = NO_FLEET if data is None else FleetCircuit.read(data, self.offset, now)
        # A record near its end may have been pruned rather than lost. And while this worker was
        # away, the circuit may have closed, and the record of that been pruned.
        is_current = known.is_closed or now - self.pulled_at <= _AWAY_SECONDS
        if (
            fleet.edition < known.edition
            and is_current
            and now < known.expires - 2 * self._interval
        ):
            # Another worker may know of a lease that this one does not, so nobody probes until
            # all have had time to put back what they know.
            until = now + 2 * self._interval
            self._circuits[name] = known._replace(yielder=EVERYONE, yield_until=until)
            return False
        self._circuits[name] = fleet
        if data is None:
            del self._circuits[name]
        elif stored.number(stored.load(data), "written", 0) > now + self.offset + _CLOCK_STEP:
            self._misdated.add((CIRCUIT, name))  # Or each new worker would restart its cool-down.
        return True


def _is_clean(name: str) -> bool:
    try:
        return clean_name(name) == name
    except ValueError:
        return False
