"""Change a breaker's mode and tuning.

A change applies to all the breakers named or to none, and returns their names. A pattern's mode and
tuning are also stored under the pattern, for names that come later.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from cb_core.circuit import policy
from cb_core.circuit.declaration import REQUIRES_OPT_IN
from cb_core.circuit.machine import State
from cb_core.errors import ConfigError
from cb_core.events import StateChanged
from cb_core.fleet import records
from cb_core.fleet.codec import REHEARSAL, Fields
from cb_core.fleet.records import BREAKER, CIRCUIT, SETTINGS
from cb_core.fleet.reports import Reports
from cb_core.fleet.settings import (
    MODE_KEYS,
    NO_SETTINGS,
    Mode,
    Settings,
    stamp_change,
    timestamp_of,
)
from cb_core.operator import wording
from cb_core.operator.context import (
    ConflictError,
    Duration,
    Names,
    Operator,
    matching,
    read_patterns,
)
from cb_core.operator.journal import Audit
from cb_core.stores.base import StoreBusyError
from cb_core.util import values
from cb_core.util.logs import log
from cb_core.util.process import new_id
from cb_core.util.text import (
    REQUEST_QUEUE,
    clean_name,
    covers,
    may_be_a_host,
    refuse_url,
    without_port,
)
from cb_core.worker.wiring import Worker

if TYPE_CHECKING:
    from cb_core.circuit.keywords import PolicyFields

_SWITCH_TO = {
    Mode.AUTO: "release",
    Mode.FORCED_OPEN: "force_open",
    Mode.FORCED_CLOSED: "force_close",
    Mode.SHADOW: "shadow",
}
_SETTING = ("force_open", "force_close", "shadow", "tune")  # These need no breaker yet.
_UNDOING = ("release", "untune", "remove")


class Change(NamedTuple):
    audit: Audit
    # Takes a breaker's stored settings and the store's time. None deletes the breaker.
    edit: Callable[[Fields, float], Fields | None]
    details: Fields = {}  # For the history.
    fields: Sequence[str] = ()  # Of the policy, those that are tuned or untuned.


def force_open(
    operator: Operator, name: Names, *, duration: Duration = None, actor: str = "", reason: str = ""
) -> list[str]:
    """Refuse every call, until released or for `duration`."""
    if REQUEST_QUEUE in read_patterns(name):
        raise ConfigError(
            f"Forcing {REQUEST_QUEUE} open would refuse every request to the site. "
            "To refuse some, shed load."
        )
    return _set_mode(operator, name, Mode.FORCED_OPEN, duration, actor, reason)


def force_close(
    operator: Operator, name: Names, *, duration: Duration = None, actor: str = "", reason: str = ""
) -> list[str]:
    """Let every call through, however many fail."""
    return _set_mode(operator, name, Mode.FORCED_CLOSED, duration, actor, reason)


def shadow(
    operator: Operator, name: Names, *, duration: Duration = None, actor: str = "", reason: str = ""
) -> list[str]:
    """Run the circuit and count what it would refuse, but refuse nothing."""
    return _set_mode(operator, name, Mode.SHADOW, duration, actor, reason)


def release(operator: Operator, name: Names, *, actor: str = "", reason: str = "") -> list[str]:
    """Go back to automatic mode."""
    return _set_mode(operator, name, Mode.AUTO, None, actor, reason)


def reset(operator: Operator, name: Names, *, actor: str = "", reason: str = "") -> list[str]:
    """Close every worker's circuit and forget its calls. The mode and the tuning stay."""
    token = new_id()
    audit = Audit.read("reset", actor, reason)
    return apply(operator, name, Change(audit, lambda old, _: {**old, "reset": token}))


def tune(
    operator: Operator,
    /,
    name: Names,
    *,
    actor: str = "",
    reason: str = "",
    **fields: "Unpack[PolicyFields]",
) -> list[str]:
    """Set policy fields over whatever code and settings say."""
    if not fields:
        raise ConfigError("There is nothing to tune: give a field, such as failure_rate=50%.")
    return retune(operator, name, Audit.read("tune", actor, reason), fields, ())


def untune(
    operator: Operator, name: Names, *fields: str, actor: str = "", reason: str = ""
) -> list[str]:
    """Give the fields, or all of them, back to code and settings."""
    return retune(operator, name, Audit.read("untune", actor, reason), {}, fields or None)


def add(
    operator: Operator,
    /,
    name: str,
    *,
    actor: str = "",
    reason: str = "",
    **fields: "Unpack[PolicyFields]",
) -> list[str]:
    """List a breaker ahead of its first call, tuned if fields are given."""
    return retune(operator, clean_name(name), Audit.read("add", actor, reason), fields, ())


def remove(operator: Operator, name: Names, *, actor: str = "", reason: str = "") -> list[str]:
    """Drop a breaker's mode and tuning, and unlist it unless code still uses it."""
    return apply(operator, name, Change(Audit.read("remove", actor, reason), lambda old, _: None))


def restore(operator: Operator, name: str, old: Settings, *, actor: str, reason: str) -> None:
    """Put back an earlier mode, with its author and end, and the earlier tuning."""
    now = operator.worker.view.settings.get(name, NO_SETTINGS)
    if now.stored.get("switched") != old.stored.get("switched"):
        mode = {key: old.stored[key] for key in MODE_KEYS if key in old.stored}

        def edit(current: Fields, _: float) -> Fields:
            return {k: v for k, v in current.items() if k not in MODE_KEYS} | mode

        apply(operator, name, Change(Audit.read(_SWITCH_TO[old.mode], actor, reason), edit))
    if now.tuning != old.tuning:
        audit = Audit.read("tune" if old.tuning else "untune", actor, reason)
        retune(operator, name, audit, old.tuning, None)


def _set_mode(
    operator: Operator, name: Names, mode: Mode, duration: Duration, actor: str, reason: str
) -> list[str]:
    seconds = values.read("duration", duration, values.duration_or_off)
    audit = Audit.read(_SWITCH_TO[mode], actor, reason)

    def edit(old: Fields, now: float) -> Fields:
        until = None if seconds is None else now + seconds
        timestamp = records.next_timestamp(timestamp_of(old), now)
        new = (mode, now, until, audit.actor, audit.reason, timestamp)
        return {**old, **dict(zip(MODE_KEYS, new, strict=True))}

    details = {} if seconds is None else {"duration": seconds}
    return apply(operator, name, Change(audit, edit, details))


def retune(
    operator: Operator,
    name: Names,
    audit: Audit,
    tune: Fields,
    untune: Sequence[str] | None,
    seen: Mapping[str, str] | None = None,
) -> list[str]:
    """Set some fields and drop others, or with `untune=None` all others, in one write.

    `seen` has the tuning of those fields as the operator saw it, and "" where there was none.
    """
    given = policy.fields_as_json(policy.read_fields(tune))
    dropped = list(values.known_keys(dict.fromkeys(untune or (), ...), policy.FIELDS, "option"))

    def edit(old: Fields, _: float) -> Fields:
        conflicts = [
            tuning_conflict(key, found)
            for key, text in (seen or {}).items()
            if (found := _shown(key, old.get("tuning", {}))) not in (text, _shown(key, given))
        ]
        if conflicts:
            raise ConflictError(" ".join(conflicts))
        before = {} if untune is None else old.get("tuning", {})
        kept = {key: value for key, value in before.items() if key not in dropped}
        return {**old, "tuning": {**kept, **given}}

    details = {**given, "untuned": dropped} if dropped else given
    fields = [*policy.FIELDS] if untune is None else [*given, *dropped]
    return apply(operator, name, Change(audit, edit, details, fields))


def apply(operator: Operator, name: Names, change: Change) -> list[str]:
    """Edit the stored settings of each breaker that is named."""
    worker, patterns = operator.worker, read_patterns(name)
    names = worker.sync.run(lambda: _write(operator, patterns, change))
    for key in names:
        log.info("Breaker %r: %s", key, str(change.audit))
        change.audit.emit(worker, key, {**change.details})
        if state := worker.states.get(key):
            state.announce()
    return [key for key in names if "*" not in key]


def _affected(operator: Operator, given: Sequence[str], action: str) -> list[str]:
    """Return the names and patterns whose settings a change writes."""
    view, named = operator.worker.view, {each for each in given if "*" not in each}
    patterns = [each for each in given if "*" in each]
    is_wide = patterns or any(may_be_a_host(each) or "://" in each for each in named)
    reports = operator.read_reports() if is_wide or action == "reset" else {}
    known = operator.known_names(reports) if is_wide else set()
    for each in given:
        if not any(covers(each, name) for name in known):
            refuse_url(each)
    named |= {name for name in known if without_port(name) in named}
    for pattern in patterns:
        found = [name for name in known if covers(pattern, name)]
        if action in _SETTING or action in _UNDOING:
            found += matching([pattern], view.settings.patterns)
            if found or action in _SETTING or view.settings.patterns_for(pattern):
                found.append(pattern)
        if not found:
            raise ConfigError(f"No breaker matches {pattern!r}.")
        named.update(found)
    if action == "reset":  # Keys inherit a mode and tuning, but each has its own circuit.
        named |= {
            key for key, own in reports.items() if any(r.is_keyed and r.group in named for r in own)
        }
    return sorted(named)


def _write(operator: Operator, patterns: Sequence[str], change: Change) -> list[str]:
    """Make a change, on the sync thread, from a view that has just been refreshed."""
    worker, view = operator.worker, operator.worker.view
    audit, edit, details, fields = change
    names = _affected(operator, patterns, audit.action)
    breakers = [name for name in names if "*" not in name]
    conflicts = (_conflict(worker, name, operator.seen_at, audit.action) for name in names)
    if unseen := "; ".join(filter(None, conflicts)):
        raise ConflictError(f"Since you looked, {unseen}.")
    if guards := [guard for guard in REQUIRES_OPT_IN if details.get(guard)]:
        _require_opt_in(operator, breakers, guards)

    now = worker.store_time()
    data: dict[tuple[str, str], str | None] = {}
    for name in names:
        old = view.settings.get(name, NO_SETTINGS)
        if name not in patterns and _outlasts(old, worker.now(), audit.action, details):
            continue  # The pattern's record covers it for the time being.
        worker.overwritten.setdefault(name, old)
        settings = edit({k: v for k, v in old.stored.items() if k != "removed"}, now)
        kept = {"removed": True, "reset": old.reset} if settings is None else settings
        kept = {**kept, "past": _past(old, kept, worker.now(), view.offset)}
        timestamp = records.next_timestamp(view.settings_of(name).timestamp, now)
        stamped = stamp_change(old.stored, kept, timestamp, fields)
        data[SETTINGS, name] = json.dumps(stamped)
        if "*" in name:
            continue
        if (CIRCUIT, name) in view.damaged:
            data[CIRCUIT, name] = None
        if settings is None:
            data[BREAKER, name] = None
        elif name not in view.policies or (BREAKER, name) in view.damaged:
            data[BREAKER, name] = "{}"
    before = {name: view.circuit(name) for name in breakers}
    modes = {n: mode_interval(view.settings_of(n), worker.now()) for n in breakers}
    if not view.write(data, [audit.entry(worker, name, now, details=details) for name in names]):
        raise StoreBusyError("others kept changing the same breakers")
    for name, fleet in before.items():
        if interval := modes[name]:
            worker.note_interval(name, *interval)
        if not fleet.is_closed and view.circuit(name).is_closed:
            if not worker.writer.policy(name).shadow:
                worker.note_interval(name, records.OPEN, fleet.circuit.since, worker.now())
            shadow = worker.writer.is_shadow(name)
            transition = (fleet.circuit.state, State.CLOSED, "an operator reset it")
            worker.announcer.put(StateChanged(name, *transition, None, None, shadow, fleet=True))
    return names


def _outlasts(old: Settings, now: float, action: str, details: Fields) -> bool:
    """Tell whether a breaker's own switch should be back in force when this timed one ends."""
    is_timed_switch = action in _SWITCH_TO.values() and "duration" in details
    return is_timed_switch and "mode" in old.stored and old.until > now + details["duration"]


def _conflict(worker: Worker, name: str, seen_at: float, action: str) -> str:
    """Describe a change after `seen_at` that this action would undo, if there is one."""
    old = worker.view.settings_of(name)
    if old.timestamp <= seen_at or action == "add":
        return ""
    if old.removed:
        return f"someone has removed {name}"
    switched = old.stored.get("switched")
    is_switched = isinstance(switched, int | float) and switched > seen_at
    if is_switched and action in ("remove", *_SWITCH_TO.values()):
        return f"{old.actor} has switched {name} to {old.mode.replace('_', ' ')}"
    running = old.rehearsal_at(worker.now())
    if running and action in ("inject", "uninject") and old.stored[REHEARSAL]["since"] > seen_at:
        return f"{running.actor or 'someone'} has started a rehearsal on {name}: {running.fault}"
    return f"someone has changed the settings of {name}" if action == "remove" else ""


def tuning_conflict(key: str, tuned: str) -> str:
    done = f"tuned {key} to {tuned}" if tuned else f"untuned {key}"
    return f"Someone has {done} since you looked."


def _shown(key: str, tuning: Fields) -> str:
    return policy.show_stored(key, tuning[key], "") if key in tuning else ""


def mode_interval(settings: Settings, now: float) -> tuple[str, float, float] | None:
    """Return the time so far of a mode that overrides the circuit."""
    if settings.mode is Mode.AUTO:
        return None
    kind = records.FORCED if settings.mode is Mode.FORCED_OPEN else records.PASSING
    return kind, settings.since, min(settings.until, now)


def _past(old: Settings, new: Fields, now: float, offset: float) -> dict[str, Any]:
    """Keep the last overrides in the record, since this process may die before it sends history."""
    past, interval = old.past, mode_interval(old, now)
    if interval and interval[1] > -inf and new.get("since") != old.stored.get("since"):
        past.setdefault(interval[0], []).append((interval[1] + offset, interval[2] + offset))
    return {kind: ended[-5:] for kind, ended in past.items() if ended}


def _require_opt_in(operator: Operator, names: Sequence[str], guards: Sequence[str]) -> None:
    """Refuse to tune a guard that would do nothing."""
    reports = operator.read_reports(names)
    for name in names:
        for guard in guards:
            if not may_tune(operator.worker, name, reports[name], guard):
                raise ConfigError(
                    f"Cannot tune {guard} on breaker {name!r}: none of its call sites allows it. "
                    f"{REQUIRES_OPT_IN[guard]}, so the code must name {guard}= first. "
                    f"Routes do not support {guard}: put it on the call inside the view."
                )


def may_tune(worker: Worker, name: str, reports: Reports, guard: str) -> bool:
    """Tell whether some call site allows a guard. A name that no code uses yet may have any."""
    allowed = [report.allows for report in reports]
    with worker.locked():
        allowed += [each.allows for each in worker.view.policies.get(name, {}).values()]
        if state := worker.states.get(name):
            allowed.append(state.declaration.allows)
    return not allowed or any(guard in each for each in allowed)


def switched_patterns(worker: Worker) -> dict[str, tuple[Mode, str]]:
    """Return each pattern that is switched: its mode, and who set that, until when and why."""
    view, now, found = worker.view, worker.now(), {}
    with view.locked():
        patterns = {name: view.settings[name] for name in sorted(view.settings.patterns)}
    for name, each in patterns.items():
        if each.mode_at(now) is not Mode.AUTO:
            ends_in = each.until - now if each.until < inf else None
            author = wording.signed(each.actor, ends_in, "until released", each.reason)
            found[name] = each.mode, author
    return found
