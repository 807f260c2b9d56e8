"""Keep a worker's records in step with the store, and put back what the store has lost."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from cb_core.fleet import records
from cb_core.fleet.documents import DOCUMENT_KINDS
from cb_core.fleet.record_cache import AWAY_SECONDS, CLOCK_STEP, Content, Key, RecordCache
from cb_core.fleet.records import BREAKER, CIRCUIT, ORDER, RULE, SETTINGS
from cb_core.stores.base import Changes, JournalEntry, Record, Revision
from cb_core.util.logs import log
from cb_core.util.process import chance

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
