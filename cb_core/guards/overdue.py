"""When a breaker's calls are *overdue*: when they have run far longer than they usually do."""

from ctypes import Structure, c_double, c_int64

from cb_core.guards import KNOWN_AFTER, LEAST_OVERDUE, OVERDUE_FACTOR, UNKNOWN_OVERDUE

_QUICK_RUN = 3  # After so many calls in time, a slow one is no sign of a slowdown.
_MOSTLY = 0.4  # With a larger share of late calls, a quick one is no sign of a recovery.
_RARE = 200  # Slow calls that are this many successes apart are only outliers.
_RESUME_LEARNING = 60.0  # Seconds after a refusal.


class History(Structure):
    """How a breaker's calls have gone on this host. Of two racing writes, either may stand."""

    # For the type checker. `_fields_` makes them.
    usual: float
    answered_since: float
    outlier: float
    outlier_at: float
    successes: float
    on_time_run: int
    late_share: float

    _fields_ = (
        ("key", c_int64),
        ("successes", c_double),
        ("usual", c_double),  # Seconds within which nearly all calls return.
        ("calm_at", c_double),  # When a call last found under half of the breaker's share in use.
        ("on_time_at", c_double),  # When a call last returned in time,
        ("late_at", c_double),  # and when an overdue one did.
        ("refused_at", c_double),
        ("answered_since", c_double),  # When the newest call that returned in time began.
        ("on_time_run", c_int64),  # Calls in a row that have.
        ("late_share", c_double),  # Of about the last ten calls.
        ("outlier", c_double),  # The seconds of the last success that quick ones overtook,
        ("outlier_at", c_double),  # and the number of successes by then.
    )

    def is_plausible(self, now: float) -> bool:
        """The file may be foreign, or from before a reboot."""
        times = (self.usual, self.calm_at, self.on_time_at, self.late_at, self.refused_at)
        more = (self.answered_since, self.outlier, self.late_share)
        return self.successes >= 0 and all(0 <= each <= now for each in (*times, *more))

    @property
    def overdue_after(self) -> float:
        least = LEAST_OVERDUE if self.successes >= KNOWN_AFTER else UNKNOWN_OVERDUE
        return max(least, OVERDUE_FACTOR * float(self.usual))

    @property
    def has_slowed(self) -> bool:
        return self.late_share > _MOSTLY

    def note_end(self, began: float, took: float, now: float, *, succeeded: bool) -> None:
        is_late = took > self.overdue_after
        if succeeded:
            self._learn(began, took, now)
        self.late_share += (is_late - self.late_share) / 10
        if is_late:
            self.late_at, self.on_time_run = now, 0
        else:
            self.on_time_at, self.on_time_run = now, self.on_time_run + 1
            self.answered_since = max(self.answered_since, began)

    def _learn(self, began: float, took: float, now: float) -> None:
        """Follow the 99th percentile: it is steady when one call in a hundred takes longer.

        It begins at the slowest of the first calls, which are often slow only because they are
        first. So it falls faster until there have been many. Slow calls among quick ones are a mix
        of work, and the second is learned at once. A slowdown of all calls is not learned while
        calls are being refused.
        """
        self.successes += 1
        limit = self.overdue_after
        is_among_quick = self.on_time_run >= _QUICK_RUN and not self.has_slowed
        if self.successes <= KNOWN_AFTER:
            self.usual = max(self.usual, took)
        elif took <= self.usual:
            self.usual = max(took, self.usual * (1 - max(0.002, 2 / self.successes)))
        elif is_among_quick or not self.refused_at or now - self.refused_at > _RESUME_LEARNING:
            self.usual = max(self.usual, LEAST_OVERDUE / 100) * 1.2
        if took > limit and is_among_quick and self.successes - self.outlier_at < _RARE:
            self.usual = max(self.usual, min(self.outlier, took))
        if is_among_quick and self.answered_since > began + limit:
            self.outlier, self.outlier_at = took, self.successes
