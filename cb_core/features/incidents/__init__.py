"""Turn a breaker's openings into incidents, and tell people of each one once."""

from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING
from weakref import WeakMethod

from cb_core.circuit.machine import State
from cb_core.events import StateChanged
from cb_core.features.incidents.hurt import RecentlyHurt
from cb_core.features.incidents.record import INCIDENT, OUTBOX, IncidentRecords
from cb_core.fleet.records import CIRCUIT, Documents
from cb_core.fleet.reports import WorkerReport
from cb_core.fleet.sync import Stage
from cb_core.util.clock import SystemClock
from cb_core.util.process import Latch, PerProcess, Thread, uwsgi_will_fork
from cb_core.worker.meter import Called, Entry
from cb_core.worker.wiring import Feature, Worker

if TYPE_CHECKING:  # They are loaded only where there is trouble, or someone to tell.
    from cb_core.features.incidents.notifier import Notifier
    from cb_core.features.incidents.receivers import Receivers
    from cb_core.features.incidents.tracker import Tracker

_SHORTEST_SECONDS = 0.1


class Alarm:
    """Wakes an idle process, so that an incident ends and a message is retried without any call.

    Its thread only sleeps: it holds no connection, and does not keep the worker alive.
    """

    def __init__(self, method: Callable[[], object], now: Callable[[], float]) -> None:
        self._method, self._now = WeakMethod(method), now
        self._rings_at, self._cancelled = inf, Latch()

    def set(self, seconds: float) -> None:
        """Ring in that many seconds at the latest. With `inf`, do not ring."""
        seconds = max(seconds, _SHORTEST_SECONDS)
        rings_at = self._now() + seconds
        if self._rings_at <= rings_at + _SHORTEST_SECONDS < inf:
            return
        self._cancelled.set()
        self._rings_at = inf
        if seconds < inf and not uwsgi_will_fork():
            self._cancelled = cancelled = Latch()
            if Thread("alarm", lambda: self._sleep(seconds, cancelled)).start():
                self._rings_at = rings_at

    def _sleep(self, seconds: float, cancelled: Latch) -> None:
        if not cancelled.wait(seconds) and (method := self._method()):
            self._rings_at = inf
            method()


class Monitor(Feature):
    """Notices the breakers that are in trouble, and has the tracker and the notifier run."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.receivers: Receivers | None = worker.config.receivers
        self._incidents = worker.view.keep(IncidentRecords(worker.view.clock))
        self._outboxes = worker.view.keep(Documents(worker.view.clock, OUTBOX))
        # The breakers that the tracker has yet to hear of. A forked child starts with its parent's.
        self._news = PerProcess(self._incidents.ongoing)
        self._hurt = RecentlyHurt()
        self._tracker = PerProcess(self._new_tracker)
        self._notifier = PerProcess(self._new_notifier)
        self._alarm = PerProcess(lambda: Alarm(worker.sync.hurry, worker.now))

    def _new_tracker(self) -> "Tracker":
        from cb_core.features.incidents.tracker import Tracker

        return Tracker(self.worker, self._incidents, self._hurt)

    def _new_notifier(self) -> "Notifier":
        from cb_core.features.incidents.notifier import Notifier

        assert self.receivers
        return Notifier(self.worker, self.receivers, self._incidents, self._outboxes)

    def delivery_problems(self) -> dict[str, str]:
        """Say what went wrong in the fleet's last attempt at each receiver, by its label."""
        return self._notifier.get().problems() if self.receivers else {}

    def on_record(self, kind: str, name: str) -> None:
        worker = self.worker
        if kind == CIRCUIT and name in worker.states and not worker.view.circuit(name).is_closed:
            self._news.get().add(name)
        elif kind == INCIDENT and (found := self._incidents.latest.get(name)) and not found.ended:
            self._news.get().add(found.name)
        elif self.receivers and worker.view.kinds[kind].by_operators and not worker.store.blocking:
            self._wake_in(0)

    def on_transition(self, change: StateChanged) -> None:
        self._news.get().add(change.name)
        if change.old is State.CLOSED and not self.worker.store.blocking:
            self.worker.listeners.expect_opening(change.name)

    def on_entry(self, entry: Entry) -> None:
        if isinstance(entry, Called):
            self._hurt.note(entry)

    def on_report(self, report: WorkerReport) -> None:
        if report.state is not State.CLOSED or report.admitted < 1:
            self._tracker.get().watch(report.name)

    def on_alert(self, name: str, text: str) -> None:
        if self.receivers:
            self._notifier.get().note_unreplayed(name, text)

    def run(self, stage: Stage) -> None:
        worker, news, due = self.worker, self._news.get(), inf
        if news or self._tracker.peek():
            due = self._tracker.get().run(news, stage)
        if self.receivers and (notifier := self._notifier.get()).has_work:
            due = min(due, notifier.run(sends=stage is Stage.ROUTINE))
        # No round is coming if the sync thread is about to end, or if there is none.
        if stage >= Stage.LEAVING or not worker.store.blocking:
            self._wake_in(due - worker.store_time())

    def _wake_in(self, seconds: float) -> None:
        if self._alarm.peek() or (seconds < inf and self._may_wake()):
            self._alarm.get().set(seconds)

    def _may_wake(self) -> bool:
        """Tell whether an incident's end is worth a thread. An alarm goes by the real clock."""
        worker = self.worker
        is_heard = worker.store.blocking or self.receivers or not worker.listeners.is_empty
        return bool(is_heard) and isinstance(worker.clock, SystemClock)

    def close(self, *, flushes: bool) -> None:
        """Give the messages that are waiting a few seconds to go out."""
        if self.receivers and (flushes or not self.worker.store.blocking):
            notifier, tracker = self._notifier.get(), self._tracker.peek()
            if notifier.has_work or (tracker and tracker.watched):
                notifier.finish()

    def closed(self) -> None:
        self._wake_in(inf)


FEATURE = Monitor
