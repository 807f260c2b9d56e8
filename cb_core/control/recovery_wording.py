"""Parked calls and components in plain words."""

from collections import Counter

from cb_core.control.components import ComponentStatus, ComponentWorker
from cb_core.control.wording import ACTIONS, changed, parked_calls, span
from cb_core.parking.parked import Backlog
from cb_core.replay.replayer import Replayed


def backlog(each: Backlog) -> str:
    counts = {"waiting": each.waiting, "flagged": each.flagged, "dead": each.dead}
    age = "" if each.age is None else f"; the oldest was parked {span(each.age)} ago"
    return ", ".join(f"{count:,} {state}" for state, count in counts.items() if count) + age


def replayed(result: Replayed) -> str:
    counts = {"failed": result.failed, "now dead": result.dead, "flagged": result.flagged}
    parts = [f"{count:,} {word}" for word, count in counts.items() if count]
    refusals = [
        f" Breaker {name!r} lets none through: {why}." for name, why in result.refused.items()
    ]
    told = ", ".join([f"Delivered {parked_calls(result.delivered)}", *parts])
    return f"{told}; {result.left:,} left.{''.join(refusals)}"


def moved(action: str, count: int) -> str:
    return f"{ACTIONS[action]} {parked_calls(count)}."


def ordered(action: str, names: list[str]) -> str:
    return f"{changed(action, names)} Each worker obeys at its next use."


def component(status: ComponentStatus) -> str:
    """Say what its workers report, or who stopped it."""
    if status.stopped_by:
        return f"by {status.stopped_by}" + (f": {status.reason}" if status.reason else "")
    states = Counter("not used since the order" if w.is_behind else w.state for w in status.workers)
    return (
        ", ".join(f"{count} {state}" for state, count in states.items())
        or "no worker has used it lately"
    )


def in_worker(worker: ComponentWorker) -> str:
    if worker.is_behind:
        return f"{worker.state}; obeys the last order at its next use"
    if worker.retry_after is not None:
        when = f"in {span(worker.retry_after)}" if worker.retry_after else "at its next use"
        return f"{worker.state} {when}"
    return f"{worker.state}: {worker.reason}" if worker.reason else worker.state


def last_error(status: ComponentStatus) -> str:
    failed = [worker for worker in status.workers if worker.last_error]
    return max(failed, key=lambda worker: worker.since).last_error or "" if failed else ""
