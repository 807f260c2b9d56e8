"""Tell a long query from a database that hangs, and keep only the hang to `worker_share`.

One breaker covers a database's quickest statements and its longest reports, so a call's duration
shows nothing. What does is whether the server answers others. If no other call has shown that, a
*health check* asks it, on a connection of its own.

A query is *long* once the server has answered a call that began well after it. A new call meets
the first of these rules that fits:

1. The same statement holds all the other workers. It waits, and is refused if they stay held.
2. The share has room, without counting long queries. It goes ahead.
3. The server has answered since it arrived. It goes ahead.
4. A health check has had no answer in time. It is refused.
5. Otherwise it waits, and soon starts a health check.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from math import inf

from cb_core.circuit.machine import Refusal
from cb_core.guards import LEAST_OVERDUE, UNKNOWN_OVERDUE, Wait
from cb_core.guards.worker_share import Claim, workers_allowed
from cb_core.util.process import Latch, Thread
from cb_core.util.unwatched import unwatched

# In seconds:
_GRACE = 0.05  # A call waits this long for another's answer, before it starts a health check.
_PATIENCE = 1.0  # A health check that takes longer has had no answer in time,
_REMEMBERED = 3.0  # which stands for this long after it ends.
_CHECK_EVERY = 5.0  # While a query runs on.
_POLL = 0.001


class HealthCheck:
    """One server's, in one process. At most one runs at a time."""

    def __init__(self) -> None:
        self.answered_since = -inf  # When the last that was answered in time began.
        self._began = self._late_at = -inf
        self._ping: Callable[[], object] = bool
        self._thread = Thread("health-check", self._run)

    def start(self, ping: Callable[[], object], unless_since: float) -> None:
        if not self._thread.is_running and self._began < unless_since:
            self._began, self._ping = time.monotonic(), ping
            self._thread.start()

    def is_unanswered(self) -> bool:
        now = time.monotonic()
        is_late = self._thread.is_running and now - self._began > _PATIENCE
        return is_late or now - self._late_at < _REMEMBERED

    def _run(self) -> None:
        # A quick error, such as "too many clients", also shows that new calls will not hang.
        with unwatched(), suppress(Exception):
            self._ping()
        now, self._ping = time.monotonic(), bool
        if now - self._began > _PATIENCE:
            self._late_at = now
        else:
            self.answered_since, self._late_at = self._began, -inf


class Query:
    """One call to a database. `ping` connects anew and runs a trivial statement."""

    __slots__ = ("_check", "_ping", "statement")

    def __init__(self, check: HealthCheck, ping: Callable[[], object], statement: int) -> None:
        self._check, self._ping = check, ping
        self.statement = statement  # A checksum of its text, or 0 if it has none.

    def is_stuck(self, seconds_running: float) -> bool:
        """It starts the health checks that tell."""
        if seconds_running < _PATIENCE:
            return False
        self._check.start(self._ping, unless_since=time.monotonic() - _CHECK_EVERY)
        return self._check.is_unanswered()

    def decide(self, claim: Claim, share: float) -> Refusal | Wait | None:
        """Apply the rules. None means that the call may start."""
        now, history, arrived = time.monotonic(), claim.history, claim.waiting_since
        history.answered_since = max(history.answered_since, self._check.answered_since)
        others, workers = claim.others(now, LEAST_OVERDUE), claim.workers
        wait = Wait(Latch(), _POLL if now - arrived < _GRACE else 10 * _POLL)

        same = claim.starts_of(self.statement) if self.statement else []
        if len(same) >= max(workers - 1, workers_allowed(workers, share)):
            return claim.refusal(others, now) if now - max(same) > UNKNOWN_OVERDUE else wait
        allowed = workers_allowed(workers, share, others.stuck + others.overdue_elsewhere)
        if len(others.running) + others.waiting < allowed:
            return None
        if max(history.on_time_at, history.answered_since) > arrived:
            return None
        if now - arrived > _GRACE or self._check.is_unanswered():
            self._check.start(self._ping, unless_since=arrived)
        return claim.refusal(others, now) if self._check.is_unanswered() else wait
