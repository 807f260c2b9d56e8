"""A worker's tally as evidence for the fleet: its form in a report, and pooling several."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

from cb_core.circuit.tally import RECENT, Tally
from cb_core.circuit.window import Counts, Window, added
from cb_core.stores import json_fields

BUCKETS = (12, 5)  # Of the window and the burst. They are few, since every report carries them.
_MOMENTS = ("run_started", "last_success", "last_bad", "quiet_until")


def write_tally(tally: Tally, offset: float) -> dict[str, Any]:
    def moment(local: float) -> float:
        return round(local + offset, 4)

    def buckets(window: Window) -> list[tuple[float, ...]]:
        return [(moment(began), *counts[:3]) for began, counts in window.buckets]

    return {
        "window": buckets(tally.window),
        "burst": buckets(tally.burst),
        "run": tally.run,
        "pause": round(tally.pause, 1),
        "recent": [(moment(started), moment(ended)) for started, ended in tally.recent],
        **{key: moment(getattr(tally, key)) for key in _MOMENTS if getattr(tally, key) > -inf},
    }


def read_tally(report: Mapping[str, Any], offset: float) -> Tally:
    data = json_fields.get(report, "tally", dict, {})

    def window(key: str) -> Window:
        buckets = tuple(
            (began - offset, Counts(int(calls), int(failures), int(slow)))
            for began, calls, failures, slow in json_fields.rows(data, key, 4)
        )
        return Window(buckets, added(counts for _, counts in buckets))

    recent = tuple((a - offset, b - offset) for a, b in json_fields.rows(data, "recent", 2))
    return Tally(
        window("window"),
        window("burst"),
        run=int(json_fields.number(data, "run", 0)) if recent else 0,
        recent=recent,
        pause=json_fields.number(data, "pause", 0),
        **{key: json_fields.number(data, key, -inf) - offset for key in _MOMENTS},
    )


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
