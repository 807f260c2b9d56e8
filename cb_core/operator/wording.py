"""Text for people to read, shared by the dashboard and the command line."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from math import ceil
from typing import TYPE_CHECKING, NamedTuple

from cb_core.circuit import policy
from cb_core.circuit.machine import State
from cb_core.circuit.rates import AUTO
from cb_core.fleet.codec import Fields
from cb_core.fleet.records import HistoryEntry
from cb_core.fleet.settings import Mode
from cb_core.util import values
from cb_core.util.text import one_line

if TYPE_CHECKING:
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

EXPIRE = "expire"  # The history's action when a timed change runs out.
# Each action in the history. A feature adds its own, beside the operations that write them.
ACTIONS: dict[str, str] = {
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
    "restore": "Settings put back",
    "limited": "Began limiting",
    "unlimited": "Stopped limiting",
    State.OPEN: "Opened",
    State.HALF_OPEN: "Began probing",
    State.CLOSED: "Closed",
}
# Each is a feature's, and describes what it finds of its own in an entry's details.
DETAILS: list[Callable[[Fields], list[str]]] = []


def span(seconds: float | None, *, whole: bool = False) -> str:
    """Round a length of time for reading, as in 0.4 ms, 1.5 s, 90 s, 21.6 min or 3 days.

    A countdown or an age is `whole`: it has no decimals, so it changes less often.
    """
    if seconds is None:
        return NOTHING
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{round(seconds / size, None if whole else 1):g} {unit}"
    if whole:
        return f"{ceil(seconds)} s"
    if 0 < seconds < 0.995:
        return "<0.1 ms" if seconds < 0.0001 else f"{float(f'{seconds * 1000:.2g}'):g} ms"
    return f"{round(seconds, 1 if seconds < 10 else None):g} s"


def timestamp(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S} UTC"


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 10 else f"{per_second:.2g}"


def percent(share: float | None, places: int = 1) -> str:
    """Round a share, but never to all or to none."""
    if share is None:
        return NOTHING
    least = 10**-places
    amount = min(max(share * 100, least), 100 - least) if 0 < share < 1 else share * 100
    return f"{amount:,.{places}f}".rstrip("0").rstrip(".") + "%" if places else f"{amount:,.0f}%"


def some(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def counted(counts: Mapping[str, int]) -> list[str]:
    """Put each count before its words, and leave out those of none."""
    return [f"{count:,} {words}" for words, count in counts.items() if count]


def signed(actor: str | None, ends_in: float | None, if_endless: str, reason: str | None) -> str:
    until = if_endless if ends_in is None else f"for another {span(ends_in, whole=True)}"
    return f"by {actor}, {until}" + (f": {reason}" if reason else "")


def is_limited(status: Status) -> bool:
    """Tell whether its circuit is closed, and a rule or a limit refuses some calls."""
    return status.state is State.CLOSED and status.admitted < 1


def limit(status: Status) -> str:
    """Say how much of a limited breaker's traffic gets through, and why."""
    verb = "Would let" if status.mode is Mode.SHADOW else "Letting"
    why = f": {status.limit_reason.rstrip('.')}" if status.limit_reason else ""
    return f"{verb} {percent(status.admitted, 0)} through{why}."


def stuck(status: Status) -> str:
    """Say how many of its calls have run far longer than usual, if any have."""
    if not status.overdue:
        return ""
    calls = "1 call is" if status.overdue == 1 else f"{status.overdue} calls are"
    return f"{calls} stuck, the oldest for {span(status.longest_in_flight, whole=True)}."


def in_flight(status: Status) -> str:
    oldest = span(status.longest_in_flight, whole=bool(status.overdue))
    return f"{status.in_flight}, the oldest for {oldest}" if status.in_flight else "none"


def summary(status: Status) -> str:
    """Say what happens to calls now, and why."""
    return " ".join(filter(None, [stuck(status), _admission(status), throttling(status)]))


def throttling(status: Status) -> str:
    """Say how a quota, the dependency's or its own, has lately turned calls away."""
    parts = []
    if status.throttled:
        share = percent(status.throttled_share, 0)
        cure = "" if status.policy.rate_limit else " Set rate_limit to keep within its quota."
        parts.append(f"The dependency answered {share} of calls with 429, too many requests.{cure}")
    if status.rate_limit_rejections:
        parts.append(f"Its rate_limit refused {status.rate_limit_rejections:,} calls.")
    return " ".join(parts)


def quota(status: Status) -> str:
    """Say how much of its rate_limit is in use, if it has one."""
    limit, used = status.policy.rate_limit, percent(status.quota_used, 0)
    if limit != AUTO:
        return (limit or "") if status.quota_used is None else f"{used} of {limit} in use"
    if status.quota_paused_for:
        return f"auto; paused for {span(status.quota_paused_for, whole=True)}"
    if status.quota_per_second is None:
        return "auto; no limit now"
    return f"auto; {used} of {rate(status.quota_per_second)}/s in use"


def _admission(status: Status) -> str:
    if status.mode is Mode.FORCED_OPEN:
        return "Every call is refused."
    if is_limited(status):
        return limit(status) + (f" It is also {dissent(status)}." if dissent(status) else "")
    if status.state is State.CLOSED and status.quota_paused_for and status.mode is not Mode.SHADOW:
        seconds = span(status.quota_paused_for, whole=True)
        return f"Calls are refused for another {seconds}, since the dependency asked for a pause."
    if status.state is State.CLOSED:
        but = f", but it is {dissent(status)}" if dissent(status) else ""
        forced = ", however many fail" if status.mode is Mode.FORCED_CLOSED else ""
        lately = " Some were refused lately." * (status.rejections > status.rate_limit_rejections)
        within = " up to its rate_limit" if status.rate_limit_rejections else ""
        return f"Calls go through{within}{forced}{but}.{lately}"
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
    return f"{state} in {count}, on {some(sorted(set(hosts)), 3)}"


def staleness(statuses: Sequence[Status]) -> str:
    """Warn that the store is not answering."""
    if not statuses or not statuses[0].stale:
        return ""
    age = span(statuses[0].view_age or 0, whole=True)
    return (
        "This view is stale: the store is not answering. It shows the settings and fleet circuits "
        f"of {age} ago, and the calls of this process only. Calls are still protected."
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
    return f"in {span(status.retry_after, whole=True)}" if status.retry_after else "next call"


def traffic(status: Status) -> str:
    """Sum up the calls in the window."""
    by_guards = status.bulkhead_rejections + status.shed + status.rate_limit_rejections
    counts = {
        "failed": status.failures,
        "got a 429": status.throttled,
        "timed out": status.timeouts,
        "slow": status.slow_calls,
        "retried": status.retries,
        "refused": status.rejections - by_guards,
        "over its rate_limit": status.rate_limit_rejections,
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
    parts = [part for describe in DETAILS for part in describe(entry.details)]
    for key, value in entry.details.items():
        if key == "duration" and isinstance(value, int | float) and 0 < value <= values.YEAR:
            parts.append(f"for {values.show_duration(value)}")
        elif key == "duration" and value is None:
            parts.append("until ended")
        elif key == "untuned" and isinstance(value, list):
            parts += [f"{field} back to its declared value" for field in value]
        elif key == "last_error" and value and entry.action == State.OPEN:
            parts.append(f"last error: {value}")
        elif key == "shadow" and not entry.actor:  # Of a transition, not the policy's field.
            parts += ["in shadow mode"] if value else []
        elif key == "injected":
            parts.append("in a rehearsal")
        elif key in policy.FIELDS:
            parts.append(f"{key}={policy.show_stored(key, value, str(value))}")
    return one_line(", ".join(parts))


def changed(action: str, names: Sequence[str]) -> str:
    """Confirm a change."""
    if action == "uninject" and not names:
        return "No such rehearsal is running."
    caveat = " A breaker that is forced open stays so until released." if action == "reset" else ""
    return f"{ACTIONS[action]}: {some(names, 10)}.{caveat}"
