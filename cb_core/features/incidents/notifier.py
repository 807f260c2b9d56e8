"""Queue notices in the store, and send them on threads of their own.

Each receiver has an outbox, so one that is down holds up no other. A worker takes its lease, sends
what waits, and deletes each notice once it is sent. If it dies, another takes over the lease.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from math import inf

from cb_core.errors import StoreError
from cb_core.features.history.layout import DAY
from cb_core.features.incidents import messages
from cb_core.features.incidents.messages import ENDED, STARTED, SWITCHED, UNREPLAYED, Notice, Outbox
from cb_core.features.incidents.receivers import Receiver, Receivers
from cb_core.features.incidents.record import NO_CALLS, OUTBOX, RECOVERED, IncidentRecords
from cb_core.features.incidents.tracker import last_success
from cb_core.fleet import codec
from cb_core.fleet.records import NO_DOCUMENT, Document, Documents, HistoryEntry
from cb_core.stores.base import new_mark
from cb_core.util import grouped
from cb_core.util.clock import backoff
from cb_core.util.logs import log
from cb_core.util.process import Thread, uwsgi_will_fork
from cb_core.worker.wiring import Worker

GATHER_SECONDS = 3.0  # A message waits until no notice has joined it for this long,
_LONGEST_GATHER = 15.0  # or for this long in all.
LEASE_SECONDS = 10.0  # It is renewed while the message is being sent,
_HUNG_SECONDS = 120.0  # for this long at most.
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 300.0  # Between tries.
_GIVE_UP_SECONDS = 6 * 3600.0
_NEWS_SECONDS = 600.0  # What happened longer ago than this is not queued.
_FINISH_SECONDS = 5.0  # How long `close` waits for receivers.
# A process that is younger than this may be a job, which would end in the middle of sending.
_YOUNG_SECONDS = 1.0
_MOST_WAITING = 2000  # A start and an end for each of a full group's breakers.
_JOURNAL_ENTRIES = 1000
_KEEP = 30 * DAY


class Attempt:
    """One try at sending all that waits for one receiver.

    Its thread sends, while the sync's rounds copy its progress to the outbox.
    """

    def __init__(self, receiver: Receiver, outbox: Outbox, dashboard_url: str, now: float) -> None:
        self.receiver, self.lease, self.began = receiver, outbox.lease, now
        self.thread: Thread | None = None
        self.is_done = self.is_cancelled = False
        self.problem = ""  # Why something is left to send again.
        self.refusals: list[str] = []  # Why each dropped message was dropped.
        self._outbox, self._dashboard_url = outbox, dashboard_url
        self._finished: set[str] = set()  # The ids of notices that need no further try.
        self._reached: dict[str, frozenset[str]] = {}  # The targets that have the other notices.

    def run(self, has_time: Callable[[], bool] = lambda: True) -> None:
        """Send in order. A target that fails is passed over from then on, and keeps its order."""
        receiver, failing = self.receiver, frozenset[str]()
        compose = messages.for_a_pager if receiver.is_pager else messages.combined
        for notices in self._outbox.messages(one_each=receiver.is_pager):
            if self.is_cancelled or not has_time():
                break
            reached = frozenset(notices[0].reached)
            result = receiver.send(compose(notices, self._dashboard_url), reached | failing)
            reached |= result.reached
            self._reached.update({notice.id: reached for notice in notices})
            if result.failure and not result.failure.is_final:
                self.problem = result.failure.problem
                if not (reached and result.missed):
                    break  # The whole receiver is failing.
                failing |= result.missed
            elif failing <= reached:
                self._finished.update(notice.id for notice in notices)
                if result.failure:
                    self.refusals.append(result.failure.problem)
        self.is_done = True

    def left_of(self, waiting: tuple[Notice, ...]) -> tuple[Notice, ...]:
        """Return the notices that still wait, each with the targets that have it by now."""
        left = []
        for notice in waiting:
            if notice.id not in self._finished:
                reached = {*notice.reached, *self._reached.get(notice.id, ())}
                left.append(notice._replace(reached=tuple(sorted(reached))))
        return tuple(left)


class Notifier:
    """Runs in the rounds of one process's sync, and never waits for a receiver there."""

    def __init__(
        self, worker: Worker, receivers: Receivers, incidents: IncidentRecords, outboxes: Documents
    ) -> None:
        self._worker, self._view, self._receivers = worker, worker.view, receivers
        self._incidents, self._outboxes = incidents, outboxes
        self._attempts: dict[Receiver, Attempt] = {}
        self._read: dict[Receiver, tuple[Document, Outbox]] = {}  # A long one is slow to read.
        self._switches: list[Notice] = []
        self._switches_as_of = self._changes_seen = 0
        self._unreplayed: dict[str, Notice] = {}
        self._began = worker.now()
        self._is_closing = False
        self._is_busy = False  # A notice is not delivered, or a pager's alert is not resolved.

    @property
    def has_work(self) -> bool:
        return self._is_busy or self._changes() != self._changes_seen

    def _changes(self) -> int:
        return self._incidents.changes + self._outboxes.changes + self._view.changes

    def problems(self) -> dict[str, str]:
        problems = {each.label: self._outbox(each).problem for each in self._receivers.all}
        return {label: problem for label, problem in problems.items() if problem}

    def run(self, *, sends: bool) -> float:
        """Return when to run again, on the store's clock."""
        self._is_busy, self._changes_seen = True, self._changes()
        self._read_switches()
        sends, receivers = sends and not uwsgi_will_fork(), self._receivers.all
        due = min(self._serve(receiver, sends) for receiver in receivers)
        self._is_busy = due < inf or any(self._outbox(each).unresolved for each in receivers)
        return due

    def finish(self) -> None:
        """Send what is waiting now, since a command that made a switch is about to end."""
        sync, deadline = self._worker.sync, time.monotonic() + _FINISH_SECONDS

        def has_time() -> bool:
            return time.monotonic() < deadline

        def step() -> list[Attempt]:
            self.run(sends=has_time())
            return list(self._attempts.values())

        self._is_closing = True
        with suppress(StoreError):
            while not sync.is_cut_off:
                had_time = has_time()
                attempts = sync.run(step, briefly=True)
                if not (attempts and had_time):
                    break
                for attempt in attempts:
                    if attempt.thread:
                        attempt.thread.join(max(0, deadline - time.monotonic()))
                    elif not attempt.is_done:  # Python 3.12 starts no thread once it is exiting.
                        attempt.run(has_time)
        self._is_closing = False

    # What there is to tell.

    def note_unreplayed(self, name: str, text: str) -> None:
        """Workers that notice it in the same hour give it the same id, so it is sent once."""
        now = self._worker.store_time()
        id = f"{UNREPLAYED}:{name}:{now // 3600:.0f}"
        self._unreplayed[name] = Notice(id, UNREPLAYED, name, text, queued=now)
        self._is_busy = True

    def _read_switches(self) -> None:
        """Go by the journal, since the process that made a switch may have no receivers."""
        view, since = self._view, self._worker.store_time() - _NEWS_SECONDS
        with view.locked():
            changes = view.changes
            if changes == self._switches_as_of:
                return
        entries = []
        if view.newest_switch() > since:
            for stored in self._worker.store.journal(None, _JOURNAL_ENTRIES, True):
                with suppress(ValueError):
                    entry = HistoryEntry.read(stored)
                    if entry.action in messages.SWITCHES and stored.at > since:
                        entries.append(entry)
        actions = grouped(reversed(entries), lambda entry: f"{entry.at} {entry.action}")
        self._switches = [
            messages.switched(same)._replace(queued=same[0].at.timestamp())
            for same in actions.values()
        ]
        self._switches_as_of = changes

    def _with_news(self, outbox: Outbox, now: float) -> Outbox:
        since = now - _NEWS_SECONDS
        news, current = [], set()
        for incident in self._incidents.latest.values():
            start, end = f"{incident.id}:{STARTED}", f"{incident.id}:{ENDED}"
            is_old = incident.ended and incident.confirmed < since and start not in outbox.known
            if incident.is_silent or is_old:
                continue
            current |= {start, end}
            if start not in outbox.known:
                news.append(messages.started(incident))
            if incident.ended and end not in outbox.known:
                news.append(messages.ended(incident))
        others = [*self._switches, *self._unreplayed.values()]
        news += [notice for notice in others if notice.queued > since]
        news = [notice._replace(queued=now) for notice in news if notice.id not in outbox.known]
        if not news:
            return outbox
        known = {
            id: at for id, at in outbox.known.items() if id in current or at > since - _NEWS_SECONDS
        }
        # A target that works must not wait out the pause that another has caused.
        free_at = outbox.free_at if outbox.lease else min(outbox.free_at, now + GATHER_SECONDS)
        return outbox._replace(
            waiting=(*outbox.waiting, *news),
            known=known | {notice.id: now for notice in news},
            free_at=free_at,
        )

    def _with_latest_words(self, outbox: Outbox) -> Outbox:
        """While the notice of a start waits, its incident may hurt more pages."""
        latest = {each.id: each for each in self._incidents.latest.values() if each.hurt}
        waiting = (
            notice._replace(text=messages.started(latest[notice.incident]).text)
            if notice.kind == STARTED and notice.incident in latest
            else notice
            for notice in outbox.waiting
        )
        return outbox._replace(waiting=tuple(waiting))

    def _for_a_pager(self, outbox: Outbox, now: float) -> Outbox:
        """A switch wakes nobody, and an alert is not resolved merely because calls stopped."""
        waiting, unresolved = [], []
        for notice in (*outbox.waiting, *outbox.unresolved):
            if notice.kind == SWITCHED:
                continue
            if notice.outcome != NO_CALLS:
                waiting.append(notice)
            elif last_success(self._worker, notice.name) > notice.queued:
                text = f"{notice.name}: {messages.OUTCOMES[RECOVERED]}"
                waiting.append(notice._replace(outcome=RECOVERED, text=text, queued=now))
            elif now - notice.queued < _KEEP:
                unresolved.append(notice)
        return outbox._replace(
            waiting=tuple(waiting), unresolved=tuple(unresolved[-_MOST_WAITING:])
        )

    # One receiver's outbox.

    def _serve(self, receiver: Receiver, sends: bool) -> float:
        """Bring its outbox up to date, and begin an attempt if one is due."""
        key, now, before = self._key(receiver), self._worker.store_time(), self._outbox(receiver)
        outbox, attempt, lost = self._with_news(before, now), self._attempts.get(receiver), ""
        outbox = self._with_latest_words(outbox)
        if receiver.is_pager:
            outbox = self._for_a_pager(outbox, now)
        is_over = attempt and (attempt.is_done or now - attempt.began > _HUNG_SECONDS)
        if attempt:
            attempt.is_cancelled = is_over or outbox.lease != attempt.lease
            outbox = outbox._replace(waiting=attempt.left_of(outbox.waiting))
        outbox, overflow = _within_limit(outbox)
        if begins := not attempt and sends and now >= self._send_at(outbox, now):
            outbox = outbox._replace(lease=new_mark(), free_at=now + LEASE_SECONDS)
        elif attempt and is_over:
            outbox, lost = _after(attempt, outbox, now)
        elif attempt and not attempt.is_cancelled and outbox.free_at - now < 0.7 * LEASE_SECONDS:
            outbox = outbox._replace(free_at=now + LEASE_SECONDS)

        if outbox != before:
            document = self._outboxes.get(key, NO_DOCUMENT)
            written = document.followed_by(codec.write(outbox), now, _KEEP)
            if not self._view.write({(OUTBOX, key): written}):
                return now
            self._read[receiver] = self._outboxes.get(key, NO_DOCUMENT), outbox
        for loss in filter(None, (overflow, lost)):
            log.error("Notifications to %s: %s.", receiver.label, loss)
        if begins:  # If the reply to that write was lost, the lease runs out unused.
            self._start(Attempt(receiver, outbox, self._receivers.dashboard_url, now))
        elif is_over:
            del self._attempts[receiver]
            if outbox.failures and not before.failures:
                log.warning("Notifications to %s: %s.", receiver.label, outbox.problem)
            elif before.failures and not outbox.problem:
                log.info("Can send notifications to %s again.", receiver.label)
            if self._is_closing:
                return self._serve(receiver, sends)
        is_sending = receiver in self._attempts
        return now + 0.3 * LEASE_SECONDS if is_sending else self._send_at(outbox, now)

    def _outbox(self, receiver: Receiver) -> Outbox:
        document = self._outboxes.get(self._key(receiver), NO_DOCUMENT)
        known, outbox = self._read.get(receiver, (NO_DOCUMENT, Outbox()))
        if document is not known:
            try:
                outbox = codec.read(Outbox, document.content)
            except ValueError:
                outbox = Outbox()  # It is damaged, and the next notice replaces it.
            self._read[receiver] = document, outbox
        return outbox

    def _key(self, receiver: Receiver) -> str:
        if self._worker.store.shared:
            return receiver.key
        # Making a key takes a moment, and the rounds of a memory store are on callers' threads.
        return str(self._receivers.all.index(receiver))

    def _send_at(self, outbox: Outbox, now: float) -> float:
        if not outbox.waiting:
            return inf
        # A time far ahead was written before the store's clock stepped back.
        free_at = outbox.free_at if outbox.free_at <= now + _LONGEST_PAUSE + 5 else now
        if self._is_closing:
            return free_at
        queued = [notice.queued for notice in outbox.waiting if notice.queued < now + 5]
        gathered = min(max(queued) + GATHER_SECONDS, min(queued) + _LONGEST_GATHER) if queued else 0
        return max(free_at, gathered, self._began + _YOUNG_SECONDS + self._view.offset)

    def _start(self, attempt: Attempt) -> None:
        self._attempts[attempt.receiver] = attempt
        if (thread := Thread("notifier", lambda: self._send(attempt))).start():
            attempt.thread = thread
        elif not self._is_closing:
            attempt.problem, attempt.is_done = "no thread could be started", True

    def _send(self, attempt: Attempt) -> None:
        attempt.run()
        if not self._is_closing:
            self._worker.sync.hurry()  # Until the store knows, a crash would have it sent again.


def _within_limit(outbox: Outbox) -> tuple[Outbox, str]:
    """Drop the oldest notices, those of minor breakers first. Also say what was lost."""
    excess = len(outbox.waiting) - _MOST_WAITING
    if excess <= 0:
        return outbox, ""
    dropped = set(sorted(outbox.waiting, key=lambda notice: not notice.is_minor)[:excess])
    waiting = tuple(notice for notice in outbox.waiting if notice not in dropped)
    lost = f"{excess} dropped, since over {_MOST_WAITING} were waiting"
    return outbox._replace(waiting=waiting, problem=lost), lost


def _after(attempt: Attempt, outbox: Outbox, now: float) -> tuple[Outbox, str]:
    """Return the outbox once an attempt is over. Also say what was lost."""
    problem = attempt.problem if attempt.is_done else "it does not answer"
    waiting, failures, free_at, lost = outbox.waiting, 0, 0.0, ""
    if attempt.refusals:
        lost = f"{len(attempt.refusals)} dropped for good, since {attempt.refusals[-1]}"
    if problem:
        waiting = tuple(each for each in waiting if now - each.queued < _GIVE_UP_SECONDS)
        failures = outbox.failures + 1
        free_at = now + backoff(_FIRST_PAUSE, outbox.failures, _LONGEST_PAUSE)
        if expired := len(outbox.waiting) - len(waiting):
            lost = f"{expired} dropped after 6 hours, since {problem}"
    delayed = problem and f"they are delayed and will be retried, since {problem}"
    outbox = outbox._replace(waiting=waiting, problem=lost or delayed)
    if outbox.lease == attempt.lease:  # Otherwise another worker has taken over.
        outbox = outbox._replace(lease="", failures=failures, free_at=free_at)
    return outbox, lost
