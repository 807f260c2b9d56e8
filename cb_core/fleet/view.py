"""A worker's copy of the store's records. It puts back what the store loses.

Only the sync thread pulls and writes. Other threads read under the lock.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from math import inf
from typing import Any, TypeVar

from cb_core.fleet import records
from cb_core.fleet.circuits import NO_FLEET, CircuitRecords, FleetCircuit
from cb_core.fleet.policies import PolicyRecords
from cb_core.fleet.records import (
    BREAKER,
    CIRCUIT,
    SETTINGS,
    Records,
    Storable,
    StoreClock,
)
from cb_core.fleet.settings import NO_SETTINGS, Settings, SettingsRecords
from cb_core.stores.base import Changes, JournalEntry, Record, Revision, Store
from cb_core.util.clock import Clock
from cb_core.util.logs import log
from cb_core.util.process import Locked, chance
from cb_core.util.text import clean_name, quoted, scrub

Key = tuple[str, str]  # A record's kind and name.
Content = str | Storable | None
K = TypeVar("K", bound=Records[Any])

MOST_KEYS = 200  # That are asked for by name at once.
_RELOAD_SECONDS = 3600.0  # Pruning tells no reader, so a full read finds what is gone.
_RECHECK_SECONDS = 5.0  # Nor does an edit by hand, so the switches in force are read again.


class View:
    def __init__(
        self, store: Store, clock: Clock, locked: Locked, interval: float, names: Collection[str]
    ) -> None:
        self.store = store
        self.locked = locked  # Gives the registry's lock.
        self.clock = StoreClock(clock, interval)
        self.kinds: dict[str, Records[Any]] = {}
        self.listeners: list[Callable[[str, str], None]] = []  # Told a changed record's key.
        self.damaged: dict[Key, str] = {}
        self.confirmed_at = -inf  # When it last pulled or wrote.
        self.is_partial = True  # Other workers' policies are still to be read.
        self.resets = 0  # Times that the store may have lost data.
        self._own_names = names  # This worker's breakers.
        self._stored: dict[Key, Record] = {}  # As the store last gave them.
        # Where the store's copy is to be replaced, and whether that is because it has been lost.
        self._to_put_back: dict[Key, bool] = {}
        self._copied: set[Key] = set()  # From the host's copy, since the last read.
        self._recalled: set[Key] = set()  # Of those, the ones that the store will overrule.
        self._revision = self._written = Revision()
        self._reload_at = self._recheck_at = -inf
        self._has_put_off_reload = False
        self.settings = self.keep(SettingsRecords(self.clock))
        self.policies = self.keep(PolicyRecords(self.clock))
        self._circuits = self.keep(CircuitRecords(self.clock))

    def keep(self, kind: K) -> K:
        """Have one more kind of record kept up to date. Call it before the first pull."""
        self.kinds[kind.kind] = kind
        return kind

    @property
    def offset(self) -> float:
        """The store's clock minus this process's."""
        return self.clock.offset

    @property
    def pulled_at(self) -> float:
        return self.clock.pulled_at

    @property
    def operators_kinds(self) -> list[Records[Any]]:
        return [kind for kind in self.kinds.values() if kind.by_operators]

    @property
    def changes(self) -> int:
        """A number that grows whenever an operator's record changes."""
        return sum(kind.changes for kind in self.operators_kinds)

    def newest_switch(self) -> float:
        """Return the timestamp of the operators' last change."""
        with self.locked():
            known = [each for kind in self.operators_kinds for each in kind.values()]
        return float(max((each.timestamp for each in known), default=0))

    def settings_of(self, name: str) -> Settings:
        with self.locked():
            return self.settings.of(name)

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

    # Reading.

    def pull(self, *, whole: bool = False, everything: bool = False) -> None:
        """Read what has changed, or `everything` anew. With `whole`, put none of it off."""
        asked = self.clock.now()
        is_due = asked >= self._reload_at
        may_have_missed_a_closing = self.clock.was_away and self.tripped_names()
        # A caller may be waiting.
        is_urgent = self.store.blocking and asked - self.pulled_at > 2 * self.clock.interval
        puts_off = may_have_missed_a_closing or (
            is_due and is_urgent and not self._has_put_off_reload
        )
        if puts_off and not (whole or everything):
            return self._pull_what_is_urgent(asked)

        everything = everything or is_due or bool(puts_off) or (whole and self.is_partial)
        changes = self.store.changes(Revision() if everything else self._revision)
        is_whole = everything or not changes.revision.follows(self._revision)
        if not (is_whole or changes.revision.follows(self._written)):
            return self.pull(everything=True)
        self._take_changes(changes, asked, expected=self._stored if is_whole else ())
        if is_whole:
            self._reload_at = asked + _RELOAD_SECONDS
            self.is_partial = self._has_put_off_reload = False
        return None

    def _pull_what_is_urgent(self, asked: float) -> None:
        with self.locked():
            is_few = len(self._own_names) <= MOST_KEYS
            keys = [(BREAKER, name) for name in self._own_names] if is_few else []
        kinds = [name for name, kind in self.kinds.items() if kind.is_urgent]
        expected = [key for key in self._stored if key[0] in kinds] + keys
        self._take_changes(self.store.select(kinds, keys), asked, expected)
        self._reload_at = self.clock.now() + self.clock.interval
        self.is_partial = self._has_put_off_reload = True

    def recheck(self) -> None:
        """Read the switches in force again, in case one was damaged or deleted by hand."""
        now = self.clock.now()
        if now < self._recheck_at or not self.store.shared:
            return
        with self.locked():
            keys = [(each.kind, name) for each in self.operators_kinds for name in each.in_force()]
        if keys and self._recheck_at > -inf:
            keys = chance.sample(keys, min(len(keys), MOST_KEYS))
            self._take_all(self.store.select((), keys).records, keys)
        self._recheck_at = now + _RECHECK_SECONDS

    def _take_changes(self, changes: Changes, asked: float, expected: Iterable[Key]) -> None:
        if step := self.clock.set(changes.now, asked):
            self._follow_clock_step(step)
        self._take_all(changes.records, expected)
        self.resets += not all(map(changes.revision.follows, (self._revision, self._written)))
        self._revision = self._written = changes.revision
        with self.locked():
            self.forget_recalled()
            self._copied.clear()
            self.clock.pulled_at = self.confirmed_at = asked

    def _follow_clock_step(self, step: float) -> None:
        """Let a timed switch end when new workers think it does, and never later than was meant."""
        with self.locked():
            for kind in self.kinds.values():
                for name, known in list(kind.items()):
                    key = kind.kind, name
                    moves = step < 0 and key not in self._copied
                    if moved := kind.moved_in_time(name, step) if moves else None:
                        self._to_put_back.setdefault(key, False)
                    if kind.by_operators:
                        self._apply(kind, name, moved or known.as_stored(self.offset)[0])

    def _take_all(self, found: Sequence[Record], expected: Iterable[Key]) -> None:
        present = {(record.kind, record.name) for record in found}
        absent = [Record(*k, None) for k in expected if k in self._stored and k not in present]
        # Settings first: a circuit is read in the light of the last reset.
        for record in sorted([*found, *absent], key=lambda record: record.kind != SETTINGS):
            self._take(record)

    def _take(self, record: Record) -> None:
        key = (record.kind, record.name)
        if self._stored.get(key) == record:
            return
        with self.locked():
            if problem := self._obey(record):
                self.damaged[key] = problem = f"The stored {key[0]} record is damaged: {problem}"
            else:
                self.damaged.pop(key, None)
        if problem:
            log.error("Breaker %s: %s", quoted(record.name), problem)
        # Last, so that a child forked before this point takes the record again.
        self._stored[key] = record
        if record.data is None and not record.version:
            del self._stored[key]

    def _obey(self, record: Record) -> str | None:
        """Go by the store's record, unless the known one is newer. Say if it is damaged."""
        key, name, kind = (record.kind, record.name), record.name, self.kinds.get(record.kind)
        if kind is None:
            return None
        self._to_put_back.pop(key, None)
        if key in self._recalled:  # The store overrules the host's copy.
            self._recalled.remove(key)
            kind.forget(name)
        try:
            if record.data is not None and not _is_clean(name, pattern=kind is self.settings):
                raise ValueError("its name is not a valid one in lower case")
            if not self._apply(kind, name, record.data):
                self._to_put_back[key] = True
        except ValueError as error:
            if kind.by_operators and name in kind:
                self._to_put_back[key] = True
            return f"{scrub(str(error)).rstrip('.')}. It is skipped; any switch writes it afresh."
        fields = kind.get(name, NO_SETTINGS).unreadable if kind is self.settings else ()
        return f"cannot read {', '.join(fields)}. Tune or untune to repair it." if fields else None

    def _apply(self, kind: Records[Any], name: str, data: str | None) -> bool:
        try:
            return kind.take(name, data)
        finally:
            kind.changes += 1
            for listener in self.listeners:
                listener(kind.kind, name)

    # The host's copy.

    def operators_records(self) -> list[Record]:
        with self.locked():
            known = [(k.kind, *each) for k in self.operators_kinds for each in k.items()]
        return [self._with(Record(kind, name, None), content) for kind, name, content in known]

    def recall(self, copied: Iterable[Record], offset: float) -> None:
        """Apply the records of the host's copy, where they are newer than this view's."""
        with self.locked():
            is_new = self.pulled_at == -inf
            if is_new and not self._stored:
                self.clock.offset = offset
            for record in copied:
                key, kind = (record.kind, record.name), self.kinds.get(record.kind)
                if kind is None or not kind.by_operators or (is_new and key in self._stored):
                    continue
                before = _timestamp(kind, record.name)
                with suppress(ValueError):
                    self._apply(kind, record.name, record.data)
                if _timestamp(kind, record.name) != before:
                    self._copied.add(key)
                    if is_new:
                        self._recalled.add(key)
                    else:
                        self._to_put_back[key] = True

    def forget_recalled(self) -> None:
        """Go by the store alone, where nothing but the host's copy has a record."""
        with self.locked():
            for key in list(self._recalled):
                self._obey(self._stored.get(key, Record(*key, None)))

    # Writing.

    def write(self, data: Mapping[Key, Content], entries: Sequence[JournalEntry] = ()) -> bool:
        """Replace records, unless one has changed since the last pull. Then pull again."""
        asked = self.clock.now()
        before = [self._stored.get(key, Record(*key, None)) for key in data]
        replacements = list(map(self._with, before, data.values()))
        revision = self.store.write(replacements, entries)
        if revision is None:
            self.pull()
            if before == [self._stored.get(key, Record(*key, None)) for key in data]:
                self.pull(everything=True)  # One was pruned, or the store was restored.
            return False
        self._written, self.confirmed_at = revision, asked
        for record in replacements:
            self._take(record._replace(version=revision.counter))
        return True

    def put_back(self, worker: str) -> None:
        """Write what the store has lost or misdated. The newest of all workers' copies wins."""
        with self.locked():
            data = {(kind, name): self.kinds[kind][name] for kind, name in self._to_put_back}
            lost = [key[1] for key in data if key[0] == SETTINGS and self._to_put_back[key]]
        audit = {"actor": "breakerboard", "reason": "the store had lost these settings"}
        entries = [
            records.journal_entry(name, self.clock.time(), action="restore", worker=worker, **audit)
            for name in lost
        ]
        if data and self.write(data, entries) and entries:
            message = "Put back the settings of %d breaker(s), which %s had lost."
            log.warning(message, len(entries), self.store)

    def _with(self, record: Record, content: Content) -> Record:
        if content is None or isinstance(content, str):
            return record._replace(data=content)
        data, expires = content.as_stored(self.offset)
        return record._replace(data=data, expires=expires)


def _timestamp(kind: Records[Any], name: str) -> float | None:
    return kind[name].timestamp if name in kind else None


def _is_clean(name: str, *, pattern: bool = False) -> bool:
    try:
        return clean_name(name, pattern=pattern) == name
    except ValueError:
        return False
