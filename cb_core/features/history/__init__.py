"""What happened to each breaker over time.

Each worker sends *deltas*: what it has counted since it last sent. One worker at a time *folds*
them, which adds them to the stored totals and deletes them.
"""

from collections import defaultdict
from math import inf
from typing import Any

from cb_core.circuit.counts import Counts, Histogram
from cb_core.features.history import folding, layout
from cb_core.features.history.layout import DAY, DELTAS, KEEP, MINUTES, RECEIPTS, Delta, Totals
from cb_core.fleet import codec
from cb_core.fleet.bugs import is_store_fault
from cb_core.fleet.sync import Stage
from cb_core.stores.base import Page, StoreBusyError, describe_store_error, new_mark
from cb_core.util.logs import log
from cb_core.util.process import PerProcess, chance
from cb_core.util.text import one_line
from cb_core.worker.meter import Counted, Entry, Failures, Subject
from cb_core.worker.wiring import Feature, Worker

FOLD_SECONDS = 15.0  # Between turns at folding, in the whole fleet.
FAULT_SECONDS = 30.0  # Between tries, after a fault.
# One round sends or folds this many minutes of breakers, so that switches are not kept waiting.
BUDGET = 400
_CALLERS_BUDGET = 40  # The memory store's rounds are on a caller's thread.
_PER_PAGE = 100
_FIRST_BATCHES = 10


def pooled(group: str) -> str:
    """Name the sum of a group's breakers. No breaker can have this name."""
    return f"{group}/*" if group else "*"


class _ProcessState:
    def __init__(self) -> None:
        self.id = new_mark() + new_mark()
        self.deltas: dict[str, Delta] = {}
        self.batch: list[Page] = []  # Its first page is the receipt. It may have landed.
        self.number = 0
        self.left = 0  # Deltas still to be sent before the next pause.
        self.receipt: str | None = None  # As the store had it last.
        self.pace = folding.PACE
        self.sent_at = self.fold_at = self.rest_until = -inf
        self.has_unfolded = self.is_behind = self.is_failing = False
        self.folded_last = False  # Sending and folding take turns.
        self.day = 0
        self.named_today: defaultdict[str, set[str]] = defaultdict(set)


class Recorder(Feature):
    """Keeps this worker's part of the history, and sends it to the store exactly once.

    A fault here is no fault of the store's other work: switches and the fleet go on without it.
    """

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.store, self.view, self.now = worker.store, worker.view, worker.now
        # Names made at run time that get a history of their own, in a group and a day.
        self.most = worker.config.max_breakers
        self._process = PerProcess(_ProcessState)
        self._totals = PerProcess(OwnTotals)

    def totals(self) -> "OwnTotals":
        """Return what this process has counted since it began. Call it under the lock."""
        self.worker.ledger.hand_over()
        return self._totals.get()

    def on_entry(self, entry: Entry) -> None:
        subject, offset = entry.subject, self.view.offset
        if isinstance(entry, Counted):
            self._totals.get().add(subject, entry.counts, entry.latency)
            minutes = self._delta(subject, at := entry.at + offset).minutes
            minutes[int(at // 60)].add(entry.counts, entry.latency)
            if len(minutes) > 2 * MINUTES.steps_kept:
                _coarsen(minutes)
        elif isinstance(entry, Failures):
            first, last = entry.times[0] + offset, entry.times[-1] + offset
            seen = layout.Occurrences(len(entry.times), first, last, entry.description)
            group = one_line(entry.kind)[:100], one_line(entry.place)[:200]
            layout.add_failures(self._delta(subject, last).failures, group, seen)
        elif entry.end > entry.start > -inf:
            delta = self._delta(subject, entry.end + offset)
            delta.add_intervals(entry.kind, [(entry.start + offset, entry.end + offset)])

    def _delta(self, subject: Subject, at: float) -> Delta:
        process, (name, group) = self._process.get(), subject
        if delta := process.deltas.get(name):
            delta.label = pooled(group) if group else delta.label
            return delta
        if group is not None:
            # Customers may bring any number of hosts, and the store must not keep them all.
            if process.day != at // DAY:
                process.day, process.named_today = int(at // DAY), defaultdict(set)
            named = process.named_today[group]
            has_room = len(named) < self.most and len(process.deltas) < 10 * self.most
            if name in named or has_room:
                named.add(name)
            else:
                name = pooled(group)
        return process.deltas.setdefault(name, Delta(pooled(group) if group else name))

    # On the sync thread.

    def run(self, stage: Stage) -> None:
        """Send or fold what is due. A store's fault that concerns only history is logged here."""
        if stage is Stage.FLUSH:
            return
        process, now, leaving = self._process.get(), self.now(), stage >= Stage.OUTCOMES
        sends = leaving or bool(process.left) or now - process.sent_at >= process.pace
        folds = process.is_behind or (process.has_unfolded and now >= process.fold_at)
        if not (sends or folds) or (now < process.rest_until and not leaving):
            return
        sends = sends and (leaving or process.folded_last or not folds)
        try:
            fault = self._attempt(sends, leaving, 0 if process.is_behind else FOLD_SECONDS)
            if fault and not process.is_failing:
                # If the whole store is down or read-only, these raise, and the round logs that.
                self.view.pull()
                self.store.publish([], [])
                if fault := self._attempt(sends, leaving, 0):  # An outage may have just ended.
                    log.warning("Cannot record history in %s: %s.", self.store, fault)
        except StoreBusyError:
            if leaving:
                raise
            return
        if fault:
            process.rest_until = now + FAULT_SECONDS
        elif process.is_failing:
            log.info("Can record history in %s again.", self.store)
        process.is_failing = bool(fault)

    def _attempt(self, sends: bool, leaving: bool, unless_within: float) -> str | None:
        """Send one batch or fold one, or do both if leaving. Return what went wrong."""
        process, now = self._process.get(), self.now()
        budget = BUDGET if self.store.blocking else _CALLERS_BUDGET
        try:
            if leaving:
                while self.send():
                    pass
            elif sends:  # Each report has drained its own breaker, a few seconds ago at most.
                self.send(budget, drains=False)
            is_due = leaving and process.has_unfolded and now >= process.fold_at
            process.folded_last = is_due or not sends
            if process.folded_last:
                process.fold_at = now + FOLD_SECONDS * chance.uniform(1, 1.2)
                self._fold(budget, unless_within=unless_within, retries=False, takes_over=leaving)
        except StoreBusyError:
            raise
        except Exception as error:
            if not is_store_fault(error):
                raise
            return describe_store_error(error)
        return None

    def send(self, budget: int = BUDGET, *, drains: bool = True) -> bool:
        """Send one batch, and tell whether there is more."""
        process = self._process.get()
        if process.batch:  # It may have landed, or not.
            process.left = 0
        self._deliver(process)
        if drains:
            self.worker.table.drain()
        taken: dict[str, Delta] = {}
        with self.view.locked():
            self.worker.ledger.hand_over()
            # Busy breakers keep making deltas, so a cycle ends with those that it began with.
            due = process.left or len(process.deltas)
            for name in list(process.deltas):
                if budget <= 0:
                    break
                taken[name] = process.deltas.pop(name)
                budget -= len(taken[name].minutes) or 1
        if not process.left:
            process.sent_at = self.now()
        if taken:
            process.number += 1
            process.batch, process.has_unfolded = self._pages(process, taken), True
            self._deliver(process)
        process.left = max(0, due - len(taken))
        return process.left > 0

    def _deliver(self, process: _ProcessState) -> None:
        """Write the batch over the last receipt, so that no copy of the write can land twice."""
        if not process.batch:
            return
        receipt = process.batch[0]
        if not self.store.write_pages(process.batch, receipt._replace(data=process.receipt)):
            found = [page.data for page in self.store.pages([RECEIPTS], [process.id])]
            process.receipt = found[0] if found else None  # The store may have lost it.
            expected = receipt._replace(data=process.receipt)
            if expected != receipt and not self.store.write_pages(process.batch, expected):
                raise StoreBusyError("the receipt changed")
        process.batch, process.receipt = [], receipt.data

    def fold(self) -> bool:
        """Take a turn for a reader, and tell whether there is more."""
        return self._fold(BUDGET, retries=True)

    def _fold(self, budget: int, **options: Any) -> bool:
        process = self._process.get()
        turn = folding.take_turn(self.store, self.now() + self.view.offset, budget, **options)
        process.pace, process.is_behind, process.has_unfolded = *turn, False
        return turn.has_more

    def _pages(self, process: _ProcessState, deltas: dict[str, Delta]) -> list[Page]:
        now, names = self.now() + self.view.offset, sorted(deltas)
        # There may be a process for each job, and most have ended after their first few batches.
        keep = DAY if process.number > _FIRST_BATCHES else 3600
        pages = [Page(RECEIPTS, process.id, str(process.number), now + keep)]
        for start in range(0, len(names), _PER_PAGE):
            entry = {name: deltas[name].write() for name in names[start : start + _PER_PAGE]}
            # Named so that the pages of like breakers sort together, and are folded together.
            first = names[start].encode("ascii", "replace").decode()  # Any store can hold that.
            name = f"{first}:{process.id}:{process.number}"
            pages.append(Page(DELTAS, name, codec.dump(entry), now + KEEP))
        return pages


def _coarsen(minutes: defaultdict[int, Totals]) -> None:
    """While the store is down, pool the old minutes by the hour, and the oldest by the day."""
    newest = max(minutes)
    for minute in sorted(minutes):
        age = newest - minute
        step = 1 if age <= MINUTES.steps_kept else 60 if age <= 24 * 60 else 24 * 60
        if age > KEEP / 60:
            del minutes[minute]
        elif minute % step:
            totals = minutes.pop(minute)
            minutes[minute - minute % step].add(totals.counts, totals.latency)


MOST_HOSTS = 100  # Names made at run time that get a label of their own.


class OwnTotals:
    """It outlives the breakers that make room for others, so that no counter falls."""

    def __init__(self) -> None:
        self.by_label: dict[str, Totals] = {}
        self._hosts: set[str] = set()

    def label(self, subject: Subject) -> str:
        name, group = subject
        if group == "" and len(self._hosts) < MOST_HOSTS:
            self._hosts.add(name)
        return name if group is None or name in self._hosts else pooled(group)

    def add(self, subject: Subject, counts: Counts, took: Histogram) -> None:
        label = self.label(subject)
        if label not in self.by_label:
            self.by_label[label] = Totals()
        self.by_label[label].add(counts, took)


FEATURE = Recorder
