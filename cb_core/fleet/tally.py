"""What one worker adds to the fleet's evidence. Pure, like the circuit.

It is kept apart from the worker's own circuit, which forgets its calls when it opens.
"""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

from cb_core.circuit import trip_rules
from cb_core.circuit.machine import Outcome
from cb_core.circuit.policy import Policy
from cb_core.circuit.window import Counts, Window, added
from cb_core.stores import json_fields

RECENT = 20  # Failures of the present run whose times are kept.
_MOMENTS = ("run_started", "last_success", "last_bad", "quiet_until")


class Tally(NamedTuple):
    window: Window = Window()
    burst: Window = Window()
    run: int = 0
    run_started: float = -inf
    recent: tuple[tuple[float, float], ...] = ()  # When each started and ended.
    last_success: float = -inf
    last_bad: float = -inf  # A failure or a slow call.
    quiet_until: float = -inf
    pause: float = 0.0  # About the longest that the worker has lately gone between two calls.

    @property
    def last_call(self) -> float:
        return max(self.last_success, self.last_bad)

    def add(self, outcome: Outcome, policy: Policy) -> "Tally":
        counts, now = outcome.counts, outcome.ended
        # Few buckets, since every report carries them.
        window = self.window.add(counts, now, policy.window, slices=12)
        burst = self.burst.add(counts, now, trip_rules.burst_span(policy), slices=5)
        gap = now - self.last_call
        pause = max(gap, self.pause / 2) if gap <= policy.window else 0.0
        if not counts.failures:
            last_bad = now if counts.slow else self.last_bad
            return Tally(window, burst, last_success=now, last_bad=last_bad, pause=pause)
        continues = self.run and outcome.started - self.recent[-1][1] <= policy.window
        return Tally(
            window,
            burst,
            run=self.run + 1 if continues else 1,
            run_started=self.run_started if continues else outcome.started,
            recent=(*(self.recent[1 - RECENT :] if continues else ()), (outcome.started, now)),
            last_success=self.last_success,
            last_bad=now,
            quiet_until=max(self.quiet_until, now + outcome.retry_after),
            pause=pause,
        )

    def write(self, offset: float) -> dict[str, Any]:
        def moment(local: float) -> float:
            return round(local + offset, 4)

        def buckets(window: Window) -> list[tuple[float, ...]]:
            return [(moment(began), *counts[:3]) for began, counts in window.buckets]

        return {
            "window": buckets(self.window),
            "burst": buckets(self.burst),
            "run": self.run,
            "pause": round(self.pause, 1),
            "recent": [(moment(started), moment(ended)) for started, ended in self.recent],
            **{key: moment(getattr(self, key)) for key in _MOMENTS if getattr(self, key) > -inf},
        }

    @classmethod
    def read(cls, data: Mapping[str, Any], offset: float) -> "Tally":
        def window(key: str) -> Window:
            buckets = tuple(
                (began - offset, Counts(int(calls), int(failures), int(slow)))
                for began, calls, failures, slow in json_fields.rows(data, key, 4)
            )
            return Window(buckets, added(counts for _, counts in buckets))

        recent = tuple((a - offset, b - offset) for a, b in json_fields.rows(data, "recent", 2))
        return cls(
            window("window"),
            window("burst"),
            run=int(json_fields.number(data, "run", 0)) if recent else 0,
            recent=recent,
            pause=json_fields.number(data, "pause", 0),
            **{key: json_fields.number(data, key, -inf) - offset for key in _MOMENTS},
        )


NO_TALLY = Tally()


def pooled(tallies: Sequence[Tally]) -> Tally:
    """Return one tally for several that cover the same few seconds."""

    def window(windows: Sequence[Window]) -> Window:
        began = [began for each in windows for began, _ in each.buckets]
        total = added(each.total for each in windows)
        return Window(((min(began), total),), total) if began else Window()

    success = max(each.last_success for each in tallies)
    run = sorted(
        (times for each in tallies for times in each.recent if times[1] > success),
        key=lambda times: times[1],
    )
    return Tally(
        window([each.window for each in tallies]),
        window([each.burst for each in tallies]),
        run=len(run) + sum(t.run - len(t.recent) for t in tallies if t.run_started > success),
        run_started=min((started for started, _ in run), default=-inf),
        recent=tuple(run[-RECENT:]),
        last_success=success,
        last_bad=max(each.last_bad for each in tallies),
        quiet_until=max(each.quiet_until for each in tallies),
    )
