"""Turn a breaker's openings into incidents, and tell people of each one once."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING
from weakref import WeakMethod

from cb_core.circuit.machine import State
from cb_core.events import Event, IncidentStarted, StateChanged
from cb_core.features.history import Recorder
from cb_core.features.incidents.context import (
    INCIDENT,
    OUTBOX,
    Breaker,
    IncidentContext,
    OwnCircuit,
)
from cb_core.fleet.records import CIRCUIT, Documents
from cb_core.fleet.reports import WorkerReport
from cb_core.fleet.sync import Stage
from cb_core.util.clock import SystemClock
from cb_core.util.process import PerProcess, uwsgi_will_fork
from cb_core.worker.wiring import Feature, Worker

if TYPE_CHECKING:
    from cb_core.features.incidents.notifier import Notifier
    from cb_core.features.incidents.receivers import Receivers
    from cb_core.features.incidents.tracker import Tracker


class _ProcessState:
    def __init__(self) -> None:
        self.troubled: set[str] = set()  # Breakers that may have begun an incident.
        self.moved: set[str] = set()  # Those whose own circuit has, since their last report.
        self.own: dict[str, OwnCircuit] = {}
        self.seen = (0, 0)  # The view's counts of changes, as of the last look.
        self.is_busy = False  # An incident has not ended, or a message is not delivered.
        self.tracker: Tracker | None = None
        self.notifier: Notifier | None = None
        self.alarm: Alarm | None = None


class Monitor(Feature):
    """A worker's part in incidents. It loads the rest only when there is trouble or news."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.receivers: Receivers | None = worker.config.receivers
        view = worker.view
        self._context = IncidentContext(
            worker.store,
            view,
            worker.sync,
            Recorder.of(worker),
            worker.states,
            worker.table.settings,
            worker.now,
            self._announce,
            view.keep(Documents(view.clock, INCIDENT)),
            view.keep(Documents(view.clock, OUTBOX)),
        )
        self._process = PerProcess(_ProcessState)

    def _announce(self, event: Event) -> None:
        """With a memory store, a start follows its opening on the caller's thread."""
        listeners = self.worker.listeners
        is_held = isinstance(event, IncidentStarted) and listeners.hold(event)
        if not (is_held or listeners.is_empty):
            self.worker.announcer.put(event)

    def on_record(self, kind: str, name: str) -> None:
        worker = self.worker
        if kind == CIRCUIT and name in worker.states and not worker.view.circuit(name).is_closed:
            self._process.get().troubled.add(name)
        elif self.receivers and worker.view.kinds[kind].by_operators and not worker.store.blocking:
            self._set_alarm(self._process.get(), 0)

    def on_transition(self, change: StateChanged) -> None:
        self._process.get().moved.add(change.name)
        if change.old is State.CLOSED and not self.worker.store.blocking:
            self.worker.listeners.expect_opening(change.name)

    def on_report(self, report: WorkerReport) -> None:
        process, name = self._process.get(), report.name
        is_refusing = report.state is not State.CLOSED or report.admitted < 1
        if not (is_refusing or name in process.own):
            return
        with self._context.view.locked():
            activity = state.activity() if (state := self.worker.states.get(name)) else 0
            own = process.own.get(name, OwnCircuit(report, 0, -inf, ""))
            # A limit refuses nobody while there are no calls, or while the circuit is open.
            if report.admitted < 1 and report.state is State.CLOSED and activity != own.activity:
                own = own._replace(limited=report.at, reason=report.limit_reason)
            process.own[name] = own._replace(report=report, activity=activity)
            process.troubled.add(name)

    def delivery_problems(self) -> dict[str, str]:
        """Say what went wrong in the fleet's last attempt at each receiver, by its label."""
        notifier = self._notifier(self._process.get())
        if not (notifier and self.receivers):
            return {}
        problems = {each.label: notifier.outbox(each).problem for each in self.receivers.all}
        return {label: problem for label, problem in problems.items() if problem}

    # In the sync's rounds.

    def on_alert(self, name: str, text: str) -> None:
        process = self._process.get()
        if notifier := self._notifier(process):
            notifier.note_unreplayed(name, text)
            process.is_busy = True

    def run(self, stage: Stage) -> None:
        process, view = self._process.get(), self._context.view
        seen = (
            self._context.incidents.changes + self._context.outboxes.changes,
            view.changes if self.receivers else 0,
        )
        if not (process.is_busy or process.troubled or process.moved or seen != process.seen):
            return
        process.is_busy, process.seen = True, seen
        due = self._track(process)
        if notifier := self._notifier(process):
            assert process.tracker
            due = min(due, notifier.run(process.tracker.incidents, sends=stage is Stage.ROUTINE))
        ongoing = process.tracker and not all(i.ended for i in process.tracker.incidents.values())
        process.is_busy = due < inf or bool(ongoing or (notifier and notifier.awaits_recovery))
        # No round is coming if the sync thread is about to end, or if there is none.
        if stage >= Stage.LEAVING or not self._context.store.blocking:
            self._set_alarm(process, due - self._context.store_time())

    def _track(self, process: _ProcessState) -> float:
        """Return when to look again, on the store's clock."""
        context = self._context
        if process.tracker is None:
            from cb_core.features.incidents.tracker import Tracker

            process.tracker = Tracker(context)
        with context.view.locked():
            moved: list[Breaker | None] = [context.breakers.get(name) for name in process.moved]
            process.moved = set()
            for breaker in filter(None, moved):
                self.on_report(breaker.report())
            troubled, process.troubled, own = process.troubled, set(), dict(process.own)
        due = None
        try:
            due = process.tracker.run(troubled, own)
        finally:
            with context.view.locked():
                if due is None:
                    process.troubled |= troubled
                else:
                    self._forget(process, own)
        return context.store_time() if due is None else due

    def _forget(self, process: _ProcessState, taken: dict[str, OwnCircuit]) -> None:
        """Drop the reports that the tracker has taken in, and that show nothing wrong."""
        for name, own in taken.items():
            is_well = own.report.state is State.CLOSED and own.report.admitted == 1
            if process.own.get(name) is own and (is_well or name not in self._context.breakers):
                del process.own[name]

    def _notifier(self, process: _ProcessState) -> "Notifier | None":
        if self.receivers and process.notifier is None:
            from cb_core.features.incidents.notifier import Notifier

            process.notifier = Notifier(self._context, self.receivers)
        return process.notifier

    def _set_alarm(self, process: _ProcessState, seconds: float) -> None:
        if process.alarm is None and seconds < inf and self._may_wake():
            process.alarm = Alarm(self.worker.sync.hurry)
        if process.alarm:
            process.alarm.set(seconds)

    def _may_wake(self) -> bool:
        """Tell whether an incident's end is worth a thread. An alarm goes by the real clock."""
        worker = self.worker
        is_heard = worker.store.blocking or self.receivers or not worker.listeners.is_empty
        return bool(is_heard) and isinstance(worker.clock, SystemClock)

    # When the worker closes.

    def close(self, *, flushes: bool) -> None:
        """Give the messages that are waiting a few seconds to go out."""
        process, view = self._process.get(), self._context.view
        has_news = process.is_busy or view.changes != process.seen[1]
        if self.receivers and has_news and (flushes or not self.worker.store.blocking):
            notifier = self._notifier(process)
            assert notifier
            notifier.finish()

    def closed(self) -> None:
        if alarm := self._process.get().alarm:
            alarm.set(inf)


FEATURE = Monitor

_SHORTEST_SECONDS = 0.1


class Alarm:
    """Wakes an idle process, so that an incident ends and a message is retried without any call.

    Its thread only sleeps: it holds no connection, and does not keep its owner alive.
    """

    def __init__(self, method: Callable[[], object]) -> None:
        self._method = WeakMethod(method)
        self._timer: threading.Timer | None = None
        self._rings_at = inf

    def set(self, seconds: float) -> None:
        """Ring in that many seconds at the latest. With `inf`, do not ring."""
        seconds = max(seconds, _SHORTEST_SECONDS)
        rings_at = time.monotonic() + seconds
        if self._rings_at <= rings_at + _SHORTEST_SECONDS < inf:
            return
        if self._timer:
            self._timer.cancel()
        self._timer, self._rings_at = None, inf
        if seconds < inf and not uwsgi_will_fork():
            timer = threading.Timer(seconds, self._ring)
            timer.name, timer.daemon = "breakerboard-alarm", True
            with suppress(RuntimeError):  # Out of threads, or the interpreter is shutting down.
                timer.start()
                self._timer, self._rings_at = timer, rings_at

    def _ring(self) -> None:
        self._rings_at = inf
        if method := self._method():
            method()
