"""The store's records as a worker knows them. Of two copies of a record, it keeps the newer."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import inf
from typing import Any

from cb_core.fleet import codec, policies, records
from cb_core.fleet.fleet_circuit import EVERYONE, NO_FLEET, FleetCircuit
from cb_core.fleet.order import NO_ORDER, Order
from cb_core.fleet.policies import ByService
from cb_core.fleet.records import (
    BREAKER,
    CIRCUIT,
    DOCUMENT_KINDS,
    NO_DOCUMENT,
    NO_SETTINGS,
    ORDER,
    RULE,
    SETTINGS,
    Document,
    Mode,
    Settings,
)
from cb_core.fleet.settings import Fields, last_end, merge_copies, moved_in_time, without_mode
from cb_core.fleet.shed_rule import StoredRule
from cb_core.stores.base import Changes, JournalEntry, Record, Revision, Store
from cb_core.util.clock import Clock
from cb_core.util.logs import log
from cb_core.util.process import Locked, chance
from cb_core.util.text import clean_name, covers, quoted, scrub, without_port

Key = tuple[str, str]  # A record's kind and name.
Content = str | FleetCircuit | StoredRule | Document | None

OPERATORS_KINDS = (SETTINGS, RULE, ORDER)  # The records that only operators change.
AWAY_SECONDS = 30.0  # After this long without a read, a circuit known as open may have closed.
CLOCK_STEP = 5.0  # A larger change in the store's clock is a step, and not drift.


@dataclass(eq=False, repr=False)
class RecordCache:
    """`View` adds the I/O. Other threads than the sync's use it under the lock."""

    store: Store
    clock: Clock
    locked: Locked  # Gives the registry's lock.
    interval: float
    on_change: Callable[[str, str], None]

    def __post_init__(self) -> None:
        self.settings: dict[str, Settings] = {}
        self.patterns: set[str] = set()  # The keys of `settings` that have a `*`.
        self.declarations: dict[str, ByService] = {}
        self.rules: dict[str, StoredRule] = {}
        self.orders: dict[str, Order] = {}
        self.documents: dict[Key, Document] = {}
        self.damaged: dict[Key, str] = {}
        self.offset = self.clock.time() - self.clock.monotonic()  # Until the store has answered.
        self.pulled_at = -inf
        self.changes = 0  # Grows whenever an operator's record changes.
        self.document_changes = 0
        self._now = self.clock.monotonic
        self._circuits: dict[str, FleetCircuit] = {}
        self._records: dict[Key, Record] = {}
        self._lost: set[Key] = set()  # The store has an older or a damaged record, or none.
        self._misdated: set[Key] = set()  # Written before the store's clock stepped back.
        self._copied: set[Key] = set()  # From the local copy, since the last read.
        self._recalled: set[Key] = set()  # Of those, the ones that the store will overrule.
        # Each tells whether it took the record, or knows a newer one.
        self._appliers: dict[str, Callable[[str, str | None], bool]] = {
            BREAKER: self._apply_declarations,
            SETTINGS: self._apply_settings,
            CIRCUIT: self._apply_circuit,
            RULE: self._apply_rule,
            ORDER: self._apply_order,
            **{kind: partial(self._apply_document, kind) for kind in DOCUMENT_KINDS},
        }

    def settings_of(self, name: str) -> Settings:
        """Return what operators have set on it or on a pattern that it fits.

        The later change wins, until it expires.
        """
        with self.locked():
            own = self.settings.get(name, NO_SETTINGS)
            wider = [self.settings[each] for each in self.patterns_for(name)]
        if not wider:
            return own
        now, every = self._now(), (own, *wider)
        settings = self._merged(each.stored for each in every)
        if now >= settings.until:
            drop_mode = without_mode
            earlier = self._merged(
                e.stored if now < e.until else drop_mode(e.stored) for e in every
            )
            settings = settings if earlier.mode is Mode.AUTO else earlier
        timestamp = max(each.timestamp for each in every)
        return replace(settings, reset=own.reset, injection=own.injection, timestamp=timestamp)

    def _merged(self, records: Iterable[Fields]) -> Settings:
        return Settings.read(json.dumps(reduce(merge_copies, records)), self.offset)

    def patterns_for(self, name: str) -> list[str]:
        with self.locked():
            host = {without_port(name)} & self.settings.keys()
            return sorted(each for each in (*self.patterns, *host) if covers(each, name))

    def circuit(self, name: str) -> FleetCircuit:
        """Return the fleet's circuit. One from before the operator's last reset is closed."""
        fleet = self._circuits.get(name, NO_FLEET)
        reset = self.settings.get(name, NO_SETTINGS).reset
        if fleet.reset == reset:
            return fleet
        return FleetCircuit(reset=reset, last_closing=fleet.last_closing, timestamp=fleet.timestamp)

    def tripped_names(self) -> list[str]:
        return [name for name in self._circuits if not self.circuit(name).is_closed]

    def damaged_names(self) -> list[str]:
        """Return the breakers with a damaged record, unless the name itself is the damage."""
        kinds = (BREAKER, SETTINGS, CIRCUIT)
        return [name for kind, name in self.damaged if kind in kinds and _is_clean(name)]

    def _follow_clock_step(self, step: float) -> None:
        """Let a timed switch end when new workers think it does, and never later than was meant."""
        store_time = self._now() + self.offset
        with self.locked():
            timed = [((SETTINGS, name), each.stored) for name, each in self.settings.items()]
            timed += [((RULE, id), each.stored) for id, each in self.rules.items()]
            for key, fields in timed:
                if not (end := last_end(fields)):
                    continue
                if step < 0 and end > store_time and key not in self._copied:
                    fields = moved_in_time(fields, step)
                    self._misdated.add(key)
                with suppress(ValueError):
                    self._appliers[key[0]](key[1], json.dumps(fields))
                    self._changed(*key)
            if step < 0:
                self._misdated.update((CIRCUIT, name) for name in self._circuits)

    # The host's local copy.

    def operators_records(self) -> list[Record]:
        with self.locked():
            keys = [(kind, name) for kind in OPERATORS_KINDS for name in self._of_kind(kind)]
            return [self._replacement(Record(*key, None), self._known(*key)) for key in keys]

    def recall(self, copied: Iterable[Record], offset: float) -> None:
        """Apply the local copy's records, where they are newer than this view's."""
        with self.locked():
            is_new = self.pulled_at == -inf
            if is_new and not self._records:
                self.offset = offset
            for kind, name, data, *_ in copied:
                if kind not in OPERATORS_KINDS or (is_new and (kind, name) in self._records):
                    continue
                before = self._timestamp(kind, name)
                with suppress(ValueError):
                    self._appliers[kind](name, data)
                if self._timestamp(kind, name) != before:
                    self._copied.add((kind, name))
                    (self._recalled if is_new else self._lost).add((kind, name))
                    self._changed(kind, name)

    def forget_recalled(self) -> None:
        """Go by the store alone, where nothing but the local copy has a record."""
        with self.locked():
            for key in list(self._recalled):
                with suppress(ValueError):
                    self._apply(self._records.get(key, Record(*key, None)))

    # What is known of one record.

    def _known(self, kind: str, name: str) -> Content:
        if kind == SETTINGS:
            return json.dumps(self.settings[name].stored)
        if kind in DOCUMENT_KINDS:
            return self.documents[kind, name]
        if kind == ORDER:
            return self.orders[name].write()
        return self.rules[name] if kind == RULE else self._circuits[name]

    def _replacement(self, record: Record, new: Content) -> Record:
        if isinstance(new, FleetCircuit):
            return record._replace(data=new.write(self.offset), expires=new.expires + self.offset)
        if isinstance(new, StoredRule):
            return record._replace(data=json.dumps(new.stored), expires=new.expires)
        if isinstance(new, Document):
            return record._replace(data=new.write(), expires=new.expires)
        return record._replace(data=new)

    def _of_kind(self, kind: str) -> dict[str, Any]:
        return self.settings if kind == SETTINGS else self.rules if kind == RULE else self.orders

    def _timestamp(self, kind: str, name: str) -> float | None:
        """Return the timestamp of an operator's record, or None if it is not known."""
        known = self._of_kind(kind).get(name)
        return None if known is None else known.timestamp

    # Applying records from the store.

    def _take_all(self, found: Sequence[Record], expected: Iterable[Key]) -> None:
        present = {(record.kind, record.name) for record in found}
        absent = [
            Record(*key, None) for key in expected if key in self._records and key not in present
        ]
        # Settings first: a circuit is read in the light of the last reset.
        for record in sorted([*found, *absent], key=lambda record: record.kind != SETTINGS):
            self._take(record)

    def _take(self, record: Record) -> None:
        key = (record.kind, record.name)
        if self._records.get(key) == record:
            return
        try:
            with self.locked():
                self._apply(record)
                self.damaged.pop(key, None)
                fields = self.settings.get(record.name, NO_SETTINGS).unreadable
            if fields and record.kind == SETTINGS:
                self._report(key, f"cannot read {', '.join(fields)}. Tune or untune to repair it.")
        except ValueError as error:
            why = scrub(str(error)).rstrip(".")
            self._report(key, f"{why}. It is skipped; any switch writes it afresh.")
            with self.locked():
                if record.kind in OPERATORS_KINDS and self._timestamp(*key) is not None:
                    self._lost.add(key)
        # Last, so that a child forked before this point takes the record again.
        self._records[key] = record
        if record.data is None and not record.version:
            del self._records[key]

    def _report(self, key: Key, why: str) -> None:
        problem = f"The stored {key[0]} record is damaged: {why}"
        with self.locked():
            self.damaged[key] = problem
        log.error("Breaker %s: %s", quoted(key[1]), problem)

    def _apply(self, record: Record) -> None:
        kind, name, data = record[:3]
        if kind not in self._appliers:
            return
        if data is not None and not _is_clean(name, pattern=kind == SETTINGS):
            raise ValueError("its name is not a valid one in lower case")
        self._misdated.discard((kind, name))
        if (kind, name) in self._recalled:  # The store overrules the local copy.
            self._recalled.remove((kind, name))
            self._of_kind(kind).pop(name, None)
        try:
            is_taken = self._appliers[kind](name, data)
        finally:
            self._changed(kind, name)
        (self._lost.discard if is_taken else self._lost.add)((kind, name))

    def _changed(self, kind: str, name: str) -> None:
        self.changes += kind in OPERATORS_KINDS
        if kind == SETTINGS and "*" in name:
            (self.patterns.add if name in self.settings else self.patterns.discard)(name)
        if kind in DOCUMENT_KINDS:
            self.document_changes += 1
        else:
            self.on_change(kind, name)

    def _apply_declarations(self, name: str, data: str | None) -> bool:
        if data is None:
            self.declarations.pop(name, None)
        else:
            self.declarations[name] = policies.read(data)
        return True

    def _apply_settings(self, name: str, data: str | None) -> bool:
        found = NO_SETTINGS if data is None else Settings.read(data, self.offset)
        if known := self.settings.get(name):
            if found.timestamp == known.timestamp and len(found.unreadable) > len(known.unreadable):
                return False
            merged = merge_copies(known.stored, found.stored)
            if merged is not found.stored:
                if merged is not known.stored:
                    self.settings[name] = Settings.read(json.dumps(merged), self.offset)
                return False
        self.settings[name] = found
        if data is None:
            del self.settings[name]
        return True

    def _apply_order(self, name: str, data: str | None) -> bool:
        order = NO_ORDER if data is None else Order.read(data)
        if order.timestamp < self.orders.get(name, NO_ORDER).timestamp:
            return False
        self.orders[name] = order
        if data is None:
            del self.orders[name]
        return True

    def _apply_rule(self, id: str, data: str | None) -> bool:
        rule = None if data is None else StoredRule.read(id, data, self.offset)
        known = self.rules.get(id)
        if known and known.timestamp > (rule.timestamp if rule else 0):
            is_pruned = (known.expires or inf) < self._now() + self.offset + 60
            if not is_pruned:
                return False
        self.rules.pop(id, None)
        if rule:
            self.rules[id] = rule
        return True

    def _apply_document(self, kind: str, name: str, data: str | None) -> bool:
        found, known = NO_DOCUMENT, self.documents.pop((kind, name), NO_DOCUMENT)
        with suppress(ValueError):  # A damaged one counts as lost.
            found = found if data is None else Document.read(data)
        # While this worker was away, a newer one may have come and been pruned.
        now = self._now()
        is_current = now - self.pulled_at <= AWAY_SECONDS and now + self.offset + 60 < known.expires
        newest = known if is_current and found.timestamp < known.timestamp else found
        if newest is not NO_DOCUMENT:
            self.documents[kind, name] = newest
        return newest is found

    def _apply_circuit(self, name: str, data: str | None) -> bool:
        now, known = self._now(), self._circuits.get(name, NO_FLEET)
        fleet = NO_FLEET if data is None else FleetCircuit.read(data, self.offset, now)
        # A record near its end may have been pruned rather than lost. And while this worker was
        # away, the circuit may have closed, and the record of that been pruned.
        is_current = known.is_closed or now - self.pulled_at <= AWAY_SECONDS
        is_lost = is_current and now < known.expires - 2 * self.interval
        if fleet.timestamp < known.timestamp and is_lost:
            # Another worker may know of a lease that this one does not, so nobody probes until
            # all have had time to put back what they know.
            until = now + 2 * self.interval
            self._circuits[name] = known._replace(excluded=EVERYONE, excluded_until=until)
            return False
        self._circuits[name] = fleet
        if data is None:
            del self._circuits[name]
        elif (codec.load(data).get("written") or 0) > now + self.offset + CLOCK_STEP:
            self._misdated.add((CIRCUIT, name))  # Or each new worker would restart its cool-down.
        return True


def _is_clean(name: str, *, pattern: bool = False) -> bool:
    try:
        return clean_name(name, pattern=pattern) == name
    except ValueError:
        return False


# Keep a worker's records in step with the store, and put back what the store has lost.

MOST_KEYS = 200  # That are asked for by name at once.
# A call may depend on the first four. A short-lived process may have to write the rest.
_URGENT_KINDS = (SETTINGS, RULE, ORDER, CIRCUIT, *DOCUMENT_KINDS)
_RELOAD_SECONDS = 3600.0  # Pruning tells no reader, so a full read finds what is gone.
_RECHECK_SECONDS = 5.0  # Nor does an edit by hand, so the switches in force are read again.


@dataclass(eq=False, repr=False)
class View(RecordCache):
    """A worker's copy of the store's records. Only the sync thread pulls and writes."""

    own_names: Collection[str]  # This worker's breakers.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.confirmed_at = -inf  # When it last pulled or wrote.
        self.is_partial = True  # Other workers' declarations are still to be read.
        self.resets = 0  # Times that the store may have lost data.
        self._own_offset = self.offset  # The host's wall clock minus its monotonic one.
        self._revision = self._written = Revision()
        self._reload_at = self._recheck_at = -inf
        self._has_put_off_reload = False

    # Reading.

    def pull(self, *, whole: bool = False, everything: bool = False) -> None:
        """Read what has changed, or `everything` anew. With `whole`, put none of it off."""
        asked = self._now()
        is_due = asked >= self._reload_at
        may_have_missed_a_closing = asked - self.pulled_at > AWAY_SECONDS and self.tripped_names()
        # A caller may be waiting, and there is no limit to the number of declarations.
        is_urgent = self.store.blocking and asked - self.pulled_at > 2 * self.interval
        puts_off = may_have_missed_a_closing or (
            is_due and is_urgent and not self._has_put_off_reload
        )
        if puts_off and not (whole or everything):
            return self._pull_what_calls_need(asked)

        everything = everything or is_due or bool(puts_off) or (whole and self.is_partial)
        changes = self.store.changes(Revision() if everything else self._revision)
        is_whole = everything or not changes.revision.follows(self._revision)
        if not (is_whole or changes.revision.follows(self._written)):
            return self.pull(everything=True)
        self._take_changes(changes, asked, expected=self._records if is_whole else ())
        if is_whole:
            self._reload_at = asked + _RELOAD_SECONDS
            self.is_partial = self._has_put_off_reload = False
        return None

    def _pull_what_calls_need(self, asked: float) -> None:
        with self.locked():
            is_few = len(self.own_names) <= MOST_KEYS
            keys = [(BREAKER, name) for name in self.own_names] if is_few else []
        changes = self.store.select(_URGENT_KINDS, keys)
        expected = [key for key in self._records if key[0] in _URGENT_KINDS] + keys
        self._take_changes(changes, asked, expected)
        self._reload_at = self._now() + self.interval
        self.is_partial = self._has_put_off_reload = True

    def _take_changes(self, changes: Changes, asked: float, expected: Iterable[Key]) -> None:
        # The store read its clock between the question and the answer.
        offset = min(max(self.offset, changes.now - self._now()), changes.now - asked)
        step, self.offset = offset - self.offset, offset
        own_offset = self.clock.time() - self._now()
        own_step, self._own_offset = own_offset - self._own_offset, own_offset
        # A host that wakes from sleep sees every clock but the monotonic one step forward.
        may_have_slept = step > 0 and abs(step - own_step) < CLOCK_STEP
        if abs(step) > CLOCK_STEP and self.pulled_at > -inf and not may_have_slept:
            self._follow_clock_step(step)
        self._take_all(changes.records, expected)
        self.resets += not all(map(changes.revision.follows, (self._revision, self._written)))
        self._revision = self._written = changes.revision
        with self.locked():
            self.forget_recalled()
            self._copied.clear()
            self.pulled_at = self.confirmed_at = asked

    def recheck(self) -> None:
        """Read the switches in force again, in case one was damaged or deleted by hand."""
        now = self._now()
        if now < self._recheck_at or not self.store.shared:
            return
        with self.locked():
            keys = [(SETTINGS, name) for name, each in self.settings.items() if each.applies(now)]
            keys += [(RULE, id) for id, rule in self.rules.items() if now < rule.until]
            keys += [(ORDER, name) for name, order in self.orders.items() if order.stopped]
        if keys and self._recheck_at > -inf:
            keys = chance.sample(keys, min(len(keys), MOST_KEYS))
            self._take_all(self.store.select((), keys).records, keys)
        self._recheck_at = now + _RECHECK_SECONDS

    # Writing.

    def write(self, data: Mapping[Key, Content], entries: Sequence[JournalEntry] = ()) -> bool:
        """Replace records, unless one has changed since the last pull. Then pull again."""
        asked = self._now()
        before = [self._records.get(key, Record(*key, None)) for key in data]
        replacements = list(map(self._replacement, before, data.values()))
        revision = self.store.write(replacements, entries)
        if revision is None:
            self.pull()
            if before == [self._records.get(key, Record(*key, None)) for key in data]:
                self.pull(everything=True)  # One was pruned, or the store was restored.
            return False
        self._written, self.confirmed_at = revision, asked
        for record in replacements:
            self._take(record._replace(version=revision.counter))
        return True

    def correct_dates(self) -> None:
        """Rewrite the records that a step of the store's clock has left in the future."""
        with self.locked():
            data = {key: self._known(*key) for key in self._misdated}
        if data and self.write(data):
            self._misdated -= data.keys()

    def put_back(self, worker: str) -> None:
        """Write what this worker knows and the store has lost. The newest of all workers' wins."""
        with self.locked():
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
            log.warning(message, len(entries), self.store)
