"""Text for people to read, shared by the dashboard and the command line."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

from cb_core.circuit import policy
from cb_core.circuit.machine import State
from cb_core.features.adaptive import LIMITED, UNLIMITED
from cb_core.features.components.lifecycle import STOPPED
from cb_core.features.components.operations import ComponentStatus, ComponentWorker
from cb_core.features.history.availability import Availability
from cb_core.features.parking.records import Backlog, ParkedCall, Replayed
from cb_core.features.shedding.rules import TERMS, Rule, read_terms
from cb_core.fleet.records import HistoryEntry
from cb_core.fleet.settings import Fault, Mode
from cb_core.operator.statuses import EXPIRE
from cb_core.util import values
from cb_core.util.text import one_line
from cb_core.worker.status import Status

NOTHING = "\N{EN DASH}"
STATES = {State.OPEN: "Open", State.HALF_OPEN: "Half-open", State.CLOSED: "Closed"}
MODES = {
    Mode.AUTO: "Automatic",
    Mode.FORCED_OPEN: "Forced open",
    Mode.FORCED_CLOSED: "Forced closed",
    Mode.SHADOW: "Shadow",
}


class Switch(NamedTuple):
    action: str  # The method of `Control`.
    label: str
    effect: str

    @property
    def timed(self) -> bool:
        """Tell whether it takes a duration."""
        return self.action not in ("release", "reset", "enforce")


SWITCHES = {
    switch.action: switch
    for switch in [
        Switch("force_open", "Force open", "Refuse every call."),
        Switch("force_close", "Force closed", "Keep the circuit closed, however many calls fail."),
        Switch("shadow", "Shadow", "Count what would be refused, but refuse nothing."),
        Switch("release", "Release", "Go back to automatic mode."),
        Switch("reset", "Reset", "Close the circuit now and forget its failures. The mode stays."),
    ]
}
# For a breaker whose policy has `shadow` on, which Release would leave as it is.
ENFORCE = Switch("enforce", "Enforce", "End shadow mode, so that it refuses calls when it must.")
ACTIONS = {
    "enforce": "Enforced",
    EXPIRE: "Time ran out",
    "force_open": "Forced open",
    "force_close": "Forced closed",
    "shadow": "Put in shadow mode",
    "release": "Released",
    "reset": "Reset",
    "tune": "Tuned",
    "untune": "Untuned",
    "add": "Added",
    "remove": "Removed",
    "shed": "Began shedding",
    "reshed": "Changed a rule",
    "unshed": "Ended a rule",
    "replay": "Replayed",
    "requeue": "Requeued",
    "discard": "Discarded",
    "restart": "Restarted",
    "stop": "Stopped",
    "inject": "Began a rehearsal",
    "uninject": "Ended a rehearsal",
    "restore": "Settings put back",
    LIMITED: "Began limiting",
    UNLIMITED: "Stopped limiting",
    State.OPEN: "Opened",
    State.HALF_OPEN: "Began probing",
    State.CLOSED: "Closed",
}


def span(seconds: float) -> str:
    """Round a length of time for reading."""
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{round(seconds / size)} {unit}"
    return f"{math.ceil(seconds)} s"


def took(seconds: float | None) -> str:
    """Write a latency to the two digits that its buckets are good for."""
    if seconds is None:
        return NOTHING
    if seconds < 0.0001:
        return "<0.1 ms"
    amount, unit = (seconds, "s") if seconds >= 0.995 else (seconds * 1000, "ms")
    return f"{float(f'{amount:.2g}'):g} {unit}"


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 10 else f"{per_second:.2g}"


def percent(share: float | None, places: int = 1) -> str:
    """Round a share, but never to all or to none."""
    if share is None:
        return NOTHING
    least = 10**-places
    amount = min(max(share * 100, least), 100 - least) if 0 < share < 1 else share * 100
    return f"{amount:,.{places}f}".rstrip("0").rstrip(".") + "%" if places else f"{amount:,.0f}%"


def length(seconds: float | None) -> str:
    """Write a length of time closely enough for a report."""
    if seconds is None:
        return NOTHING
    for unit, size in (("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{round(seconds / size, 1):g} {unit}"
    return f"{round(seconds, 1 if seconds < 10 else None):g} s"


def budget(left: float | None) -> str:
    if left is None or left >= 0:
        return percent(left, 0)
    return f"none; {float(f'{1 - left:.3g}'):,g} times spent"


def asides(report: Availability) -> list[str]:
    """Say what the report's figures leave out: shadow mode's evidence, and rehearsals."""
    counts = {
        "would have been refused in shadow mode": report.shadow_rejections,
        "failed in rehearsals, and spent no budget": report.injected,
    }
    return [f"{count:,} {words}" for words, count in counts.items() if count]


def rule(rule: Rule) -> str:
    """Say what a rule refuses."""
    return _terms(asdict(rule))


def _terms(terms: Mapping[str, Any]) -> str:
    share, breakers, services, priorities, slower_than = (terms[key] for key in TERMS)
    to = "every breaker" if "*" in breakers else ", ".join(breakers)
    slow = f" slower than {values.show_duration(slower_than)}" if slower_than else ""
    source = "" if "*" in services else f", from {', '.join(services)}"
    return f"{values.show_share(share)} of {' and '.join(priorities)} calls to {to}{slow}{source}"


def rule_author(rule: Rule) -> str:
    return signed(rule.actor, rule.ends_in, "until ended", rule.reason)


def signed(actor: str | None, ends_in: float | None, if_endless: str, reason: str | None) -> str:
    until = if_endless if ends_in is None else f"for another {span(ends_in)}"
    return f"by {actor}, {until}" + (f": {reason}" if reason else "")


def rule_changed(action: str, changed: Rule) -> str:
    done = {"shed": "Shedding", "reshed": "Now shedding", "unshed": "No longer shedding"}[action]
    lasts = "until it is ended" if changed.ends_in is None else f"for {span(changed.ends_in)}"
    ending = "" if action == "unshed" else f", {lasts}"
    return f"{done} {rule(changed)} (rule {changed.id}){ending}."


def is_limited(status: Status) -> bool:
    """Tell whether its circuit is closed, and a rule or adaptive control refuses some calls."""
    return status.state is State.CLOSED and status.admitted < 1


def limit(status: Status) -> str:
    """Say how much of a limited breaker's traffic gets through, and why."""
    verb = "Would let" if status.mode is Mode.SHADOW else "Letting"
    why = f": {status.limit_reason.rstrip('.')}" if status.limit_reason else ""
    return f"{verb} {percent(status.admitted, 0)} through{why}."


def summary(status: Status) -> str:
    """Say what happens to calls now, and why."""
    if status.mode is Mode.FORCED_OPEN:
        return "Every call is refused."
    if is_limited(status):
        return limit(status) + (f" It is also {dissent(status)}." if dissent(status) else "")
    if status.state is State.CLOSED:
        but = f", but it is {dissent(status)}" if dissent(status) else ""
        forced = ", however many fail" if status.mode is Mode.FORCED_CLOSED else ""
        lately = " Some were refused lately." if status.rejections else ""
        return f"Calls go through{forced}{but}.{lately}"
    why = f"{workers(status)}: {status.reason}".lstrip(": ")
    if status.mode is Mode.SHADOW:
        return f"Calls go through, but would be refused ({why})."
    if status.state is State.OPEN:
        return f"Calls are refused ({why})."
    return f"A probe decides whether calls go through again ({why})."


def workers(status: Status) -> str:
    """Say in how many workers a circuit that is not closed has tripped, if there are several."""
    running = [worker for worker in status.workers if not worker.gone]
    tripped = sum(worker.state is not State.CLOSED for worker in running)
    forced = status.mode in (Mode.FORCED_OPEN, Mode.FORCED_CLOSED)
    if forced or not tripped or len(running) == 1 or status.state is State.CLOSED:
        return ""
    return f"in {tripped} of {len(running)} workers"


def dissent(status: Status) -> str:
    """Say which hosts have workers that disagree with the fleet."""
    hosts = [worker.host for worker in status.workers if worker.disagrees]
    if not hosts:
        return ""
    state = "open" if status.state is State.CLOSED else "closed"
    count = f"{len(hosts)} of {len(status.workers)} workers"
    return f"{state} in {count}, on {_some(sorted(set(hosts)), 3)}"


def staleness(statuses: Sequence[Status]) -> str:
    """Warn that the store is not answering."""
    if not statuses or not statuses[0].stale:
        return ""
    return (
        "This view is stale: the store is not answering. It shows the settings and fleet circuits "
        f"of {span(statuses[0].view_age or 0)} ago, and the calls of this process only. "
        "Calls are still protected."
    )


def author(entry: HistoryEntry) -> str:
    if entry.action == EXPIRE:
        return "the clock"
    return entry.actor or ("the fleet" if entry.fleet else f"worker {entry.worker}")


def mode_author(status: Status) -> str:
    """Say who set the mode, until when and why."""
    if status.mode is Mode.AUTO:
        return ""
    if not status.mode_actor:
        return "by its policy, until shadow is tuned off"
    return signed(status.mode_actor, status.mode_ends_in, "until released", status.mode_reason)


def still_overridden(statuses: Sequence[Status]) -> str:
    """Name the breakers that should now be automatic, but that another setting overrides."""
    kept = [
        f"The breaker {each.name} is still in the mode {MODES[each.mode]}, {mode_author(each)}."
        for each in statuses
        if each.mode is not Mode.AUTO and not each.stale
    ]
    return " ".join(kept[:3]) + (f" So it is with {len(kept) - 3} more." if kept[3:] else "")


def untuned_value(status: Status, name: str) -> tuple[str, str]:
    """Return the value that a policy field has unless it is tuned, and where that comes from."""
    value, source = getattr(status.declared, name), status.sources.get(name, "")
    if name == "failure_rate" and not source:  # Its default depends on `adaptive`, as now tuned.
        value = policy.running_policy({"adaptive": status.policy.adaptive}).failure_rate
        source = "adaptive=on" if status.policy.adaptive else ""
    if name not in status.tuned:
        value = getattr(status.policy, name)
    return policy.show_field(name, value), source


def next_probe(status: Status) -> str:
    if status.mode is Mode.FORCED_OPEN or status.retry_after is None:
        return ""
    return f"in {span(status.retry_after)}" if status.retry_after else "next call"


def traffic(status: Status) -> str:
    """Sum up the calls in the window."""
    counts = {
        "failed": status.failures,
        "timed out": status.timeouts,
        "slow": status.slow_calls,
        "retried": status.retries,
        "refused": status.rejections - status.bulkhead_rejections - status.shed,
        "shed": status.shed,
        "found no slot": status.bulkhead_rejections,
        "answered by a fallback": status.fallbacks,
        "would have been refused": status.shadow_rejections,
    }
    parts = [f"{count} {word}" for word, count in counts.items() if count]
    return ", ".join([f"{status.calls} made", *parts]) if status.calls or parts else "none"


def slots(status: Status) -> str:
    """Say how full the bulkhead is, if there is one."""
    limit = status.policy.max_concurrent
    return f"{status.slots_in_use} in use; {limit} per {status.policy.bulkhead}" if limit else ""


def details(entry: HistoryEntry) -> str:
    """Sum up what a history entry holds besides its action and reason."""
    parts = []
    with suppress(KeyError, ValueError):
        terms = read_terms({key: entry.details[key] for key in TERMS})
        parts.append(f"rule {entry.details['rule']}: {_terms(terms)}")
    with suppress(ValueError):
        parts.append(str(Fault.read(*map(entry.details.get, Fault._fields))))
    for key, value in entry.details.items():
        if key == "duration" and isinstance(value, int | float) and 0 < value <= values.YEAR:
            parts.append(f"for {values.show_duration(value)}")
        elif key == "duration" and value is None:
            parts.append("until ended")
        elif key == "untuned" and isinstance(value, list):
            parts += [f"{field} back to its declared value" for field in value]
        elif key == "last_error" and value and entry.action == State.OPEN:
            parts.append(f"last error: {value}")
        elif key == "calls" and isinstance(value, int):
            parts.append(parked_calls(value))
        elif key == "ids" and isinstance(value, list):
            parts += map(str, value)
        elif key == "shadow" and not entry.actor:  # Of a transition, not the policy's field.
            parts += ["in shadow mode"] if value else []
        elif key == "injected":
            parts.append("in a rehearsal")
        elif key in policy.FIELDS:
            parts.append(f"{key}={policy.show_stored(key, value, str(value))}")
    return one_line(", ".join(parts))


def parked_calls(count: int) -> str:
    return f"{count:,} parked call{'' if count == 1 else 's'}"


def changed(action: str, names: list[str]) -> str:
    """Confirm a change."""
    if action == "uninject" and not names:
        return "No such rehearsal is running."
    caveat = " A breaker that is forced open stays so until released." if action == "reset" else ""
    return f"{ACTIONS[action]}: {_some(names, 10)}.{caveat}"


def _some(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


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
    summary_text = ", ".join([f"Delivered {parked_calls(result.delivered)}", *parts])
    return f"{summary_text}; {result.left:,} left.{''.join(refusals)}"


def still_flagged(call: ParkedCall) -> str:
    """Say why a replay passed over a call."""
    return f"The call {call.id[:8]} is flagged. {call.problem}"


def moved(action: str, count: int) -> str:
    return f"{ACTIONS[action]} {parked_calls(count)}."


def ordered(action: str, names: list[str]) -> str:
    return f"{changed(action, names)} Each worker obeys at its next use."


def still_stopped(statuses: Sequence[ComponentStatus]) -> str:
    """After a restart, name the components that a stopped parent keeps from running."""
    return " ".join(
        f"The component {status.name} cannot run yet: {status.reason}."
        for status in statuses
        if status.state == STOPPED and not status.stopped_by
    )


def component(status: ComponentStatus) -> str:
    """Say what its workers report, or who stopped it."""
    if status.stopped_by:
        return f"by {status.stopped_by}" + (f": {status.reason}" if status.reason else "")
    if status.state == STOPPED and all(w.is_behind or w.state != STOPPED for w in status.workers):
        return status.reason  # Its parent is why.
    states = Counter("not used since the order" if w.is_behind else w.state for w in status.workers)
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    return counts or "no worker has used it lately"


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
