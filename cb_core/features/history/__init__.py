"""What happened to each breaker over time.

Each worker sends *deltas*: what it has counted since it last sent. One worker at a time *folds*
them, which adds them to the stored totals and deletes them.
"""

from collections import defaultdict
from math import inf
from typing import Any

from cb_core.circuit.counts import Counts, Histogram
from cb_core.features.history import folding, layout
from cb_core.features.history.callers import Caller, Calling, add_callers
from cb_core.features.history.layout import DAY, DELTAS, KEEP, MINUTES, RECEIPTS, Delta, Totals
from cb_core.fleet import codec
from cb_core.fleet.bugs import is_store_fault
from cb_core.fleet.sync import Stage
from cb_core.stores.base import Page, StoreBusyError, describe_store_error, new_mark
from cb_core.util.logs import log
from cb_core.util.process import PerProcess, chance
from cb_core.util.text import one_line
from cb_core.worker.meter import Called, Counted, Entry, Failures, Subject
from cb_core.worker.wiring import Feature, Worker

FOLD_SECONDS = 15.0  # Between turns at folding, in the whole fleet.
FAULT_SECONDS = 30.0  # Between tries, after a fault.
# One round sends or folds this many minutes of breakers, so that switches are not kept waiting.
BUDGET = 400
_CALLERS_BUDGET = 40  # The memory store's rounds are on a caller's thread.
_PER_PAGE = 100
_FIRST_BATCHES = 10
MOST_HOSTS = 100  # Names made at run time that get a label of their own in metrics.


def pooled(group: str) -> str:
    """Name the sum of a group's breakers. No breaker can have this name."""
    return f"{group}/*" if group else "*"


class OwnTotals:
    """What this process has counted. It outlives dropped breakers, so that no counter falls."""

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


class Sender:
    """Gathers one process's deltas, and gets each into the store exactly once."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._id = worker, new_mark() + new_mark()
        self.deltas: dict[str, Delta] = {}
        self.has_unfolded = False  # It has sent some since this worker's last turn at folding.
        self.left = 0  # Deltas still to be sent before the next pause,
        self.began = -inf  # and when the last pause ended.
        self._batches = 0  # That it has made.
        self._batch: list[Page] = []  # Its first page is the receipt. It may have landed.
        self._receipt: str | None = None  # As the store had it last.
        self._day = 0
        self._named_today: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, entry: Entry) -> None:
        subject, offset = entry.subject, self._worker.view.offset
        if isinstance(entry, Counted):
            delta = self._delta(subject, at := entry.at + offset)
            delta.add_calls(MINUTES.number(at), entry.counts, entry.latency)
            if len(delta.minutes) > 2 * MINUTES.steps_kept:
                _coarsen(delta)
        elif isinstance(entry, Failures):
            first, last = entry.times[0] + offset, entry.times[-1] + offset
            seen = layout.Occurrences(len(entry.times), first, last, entry.description)
            origin = layout.Origin(one_line(entry.kind)[:100], one_line(entry.place)[:200])
            layout.add_failures(self._delta(subject, last).failures, origin, seen)
        elif isinstance(entry, Called):
            if not entry.usage.is_only_a_route:
                self._add_caller(entry, offset)
        elif entry.end > entry.start > -inf:
            delta = self._delta(subject, entry.end + offset)
            delta.add_intervals(entry.kind, [(entry.start + offset, entry.end + offset)])

    def _add_caller(self, entry: Called, offset: float) -> None:
        usage, at = entry.usage, entry.at + offset
        sums = usage.runs, usage.calls, usage.seconds, usage.run_seconds
        calling = Calling(*sums, usage.slowest, at, dict.fromkeys(usage.answers, at))
        caller = Caller(self._worker.config.service, entry.kind, entry.caller)
        add_callers(self._delta(entry.subject, at).callers, [(caller, calling)])

    def _delta(self, subject: Subject, at: float) -> Delta:
        name, group = subject
        if delta := self.deltas.get(name):
            delta.label = pooled(group) if group else delta.label
            return delta
        if group is not None:
            # Customers may bring any number of hosts, and the store must not keep them all.
            if self._day != at // DAY:
                self._day, self._named_today = int(at // DAY), defaultdict(set)
            named, most = self._named_today[group], self._worker.config.max_breakers
            if name in named or (len(named) < most and len(self.deltas) < 10 * most):
                named.add(name)
            else:
                name = pooled(group)
        return self.deltas.setdefault(name, Delta(pooled(group) if group else name))

    def send(self, budget: int) -> bool:
        """Send one batch, and tell whether there is more."""
        if self._batch:
            self.left = 0
            self._deliver()
        taken: dict[str, Delta] = {}
        with self._worker.locked():
            self._worker.ledger.hand_over()
            # Busy breakers keep making deltas, so a cycle ends with those that it began with.
            due = self.left or len(self.deltas)
            while self.deltas and budget > 0:
                name = next(iter(self.deltas))
                taken[name] = self.deltas.pop(name)
                budget -= len(taken[name].minutes) or 1
        if not self.left:
            self.began = self._worker.now()
        if taken:
            self._batches += 1
            self._batch, self.has_unfolded = self._pages(taken), True
            self._deliver()
        self.left = max(0, due - len(taken))
        return self.left > 0

    def _pages(self, deltas: dict[str, Delta]) -> list[Page]:
        now, names = self._worker.store_time(), sorted(deltas)
        # There may be a process for each job, and most have ended after their first few batches.
        keep = DAY if self._batches > _FIRST_BATCHES else 3600
        pages = [Page(RECEIPTS, self._id, str(self._batches), now + keep)]
        for start in range(0, len(names), _PER_PAGE):
            entry = {name: deltas[name].write() for name in names[start : start + _PER_PAGE]}
            # Named so that the pages of like breakers sort together, and are folded together.
            first = names[start].encode("ascii", "replace").decode()  # Any store can hold that.
            name = f"{first}:{self._id}:{self._batches}"
            pages.append(Page(DELTAS, name, codec.dump(entry), now + KEEP))
        return pages

    def _deliver(self) -> None:
        """Write the batch over the last receipt, so that no copy of the write can land twice."""
        store, receipt = self._worker.store, self._batch[0]
        if not store.write_pages(self._batch, receipt._replace(data=self._receipt)):
            found = [page.data for page in store.pages([RECEIPTS], [self._id])]
            self._receipt = found[0] if found else None  # The store may have lost it.
            expected = receipt._replace(data=self._receipt)
            if expected != receipt and not store.write_pages(self._batch, expected):
                raise StoreBusyError("the receipt changed")
        self._batch, self._receipt = [], receipt.data


def _coarsen(delta: Delta) -> None:
    """While the store is down, pool the old minutes by the hour, and the oldest by the day."""
    minutes, delta.minutes = delta.minutes, {}
    newest = max(minutes)
    for minute, totals in minutes.items():
        age = newest - minute
        step = 1 if age <= MINUTES.steps_kept else 60 if age <= 24 * 60 else 24 * 60
        if age <= KEEP / 60:
            delta.add_calls(minute - minute % step, totals.counts, totals.latency)


class Recorder(Feature):
    """Decides when this worker sends its part of the history, and when it folds.

    A fault here is no fault of the store's other work: switches and the fleet go on without it.
    """

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self._sender = PerProcess(lambda: Sender(worker))
        self._totals = PerProcess(OwnTotals)
        self._turn = folding.Turn(folding.PACE, has_more=False)  # Its last at folding.
        self._fold_at = self._rest_until = -inf
        self._folded_last = False  # Sending and folding take turns.
        self._is_failing = False

    def totals(self) -> OwnTotals:
        """Return what this process has counted since it began. Call it under the lock."""
        self.worker.ledger.hand_over()
        return self._totals.get()

    def on_entry(self, entry: Entry) -> None:
        if isinstance(entry, Counted):
            self._totals.get().add(entry.subject, entry.counts, entry.latency)
        self._sender.get().add(entry)

    def send(self) -> bool:
        """Send one batch with every call so far, and tell whether there is more."""
        self.worker.table.drain()
        return self._sender.get().send(BUDGET)

    def fold(self) -> bool:
        """Take a turn for a reader, and tell whether there is more."""
        return self._fold(BUDGET, retries=True)

    def run(self, stage: Stage) -> None:
        """Send or fold what is due. A store's fault that concerns only history is logged here."""
        if stage is Stage.FLUSH:
            return
        store, now, sender = self.worker.store, self.worker.now(), self._sender.get()
        leaving, is_behind = stage >= Stage.OUTCOMES, self._turn.has_more
        sends = leaving or bool(sender.left) or now - sender.began >= self._turn.pace
        folds = is_behind or self._is_fold_due()
        if not (sends or folds) or (now < self._rest_until and not leaving):
            return
        sends = sends and (leaving or self._folded_last or not folds)
        try:
            fault = self._attempt(sends, leaving, 0 if is_behind else FOLD_SECONDS)
            if fault and not self._is_failing:
                # If the whole store is down or read-only, these raise, and the round logs that.
                self.worker.view.pull()
                store.publish([], [])
                if fault := self._attempt(sends, leaving, 0):  # An outage may have just ended.
                    log.warning("Cannot record history in %s: %s.", store, fault)
        except StoreBusyError:
            if leaving:
                raise
            return
        if fault:
            self._rest_until = now + FAULT_SECONDS
        elif self._is_failing:
            log.info("Can record history in %s again.", store)
        self._is_failing = bool(fault)

    def _is_fold_due(self) -> bool:
        return self._sender.get().has_unfolded and self.worker.now() >= self._fold_at

    def _attempt(self, sends: bool, leaving: bool, unless_within: float) -> str | None:
        """Send one batch or fold one, or do both if leaving. Return what went wrong."""
        budget = BUDGET if self.worker.store.blocking else _CALLERS_BUDGET
        try:
            if leaving:
                while self.send():
                    pass
            elif sends:  # Each report has drained its own breaker, a few seconds ago at most.
                self._sender.get().send(budget)
            self._folded_last = not sends or (leaving and self._is_fold_due())
            if self._folded_last:
                self._fold_at = self.worker.now() + FOLD_SECONDS * chance.uniform(1, 1.2)
                self._fold(budget, unless_within=unless_within, takes_over=leaving)
        except Exception as error:
            if isinstance(error, StoreBusyError) or not is_store_fault(error):
                raise
            return describe_store_error(error)
        return None

    def _fold(self, budget: int, **options: Any) -> bool:
        worker = self.worker
        self._turn = folding.take_turn(worker.store, worker.store_time(), budget, **options)
        self._sender.get().has_unfolded = False
        return self._turn.has_more


FEATURE = Recorder
