"""Say what a command changed, from each breaker's status before and after it."""

from collections.abc import Iterator, Mapping, Sequence

from cb_core.circuit import policy
from cb_core.circuit.machine import State
from cb_core.control import wording
from cb_core.fleet.records import Mode
from cb_core.runtime.status import Status

MOST = 10  # Breakers that get a line.


def describe(
    action: str, names: Sequence[str], before: Mapping[str, Status], after: Mapping[str, Status]
) -> Iterator[str]:
    for name in names[:MOST]:
        old, new = before.get(name), after.get(name)
        if new is None:
            yield f"{name}: no longer listed."
        elif not new.stale:
            changes = [*_switch(action, old, new), *_tuning(old, new)]
            yield f"{name}: {'; '.join(changes) or 'its policy is as it was'}."


def _switch(action: str, old: Status | None, new: Status) -> Iterator[str]:
    mode = _mode(new)
    if old and old.mode is not new.mode:
        yield f"was {wording.MODES[old.mode].lower()}, now {mode}"
    elif action not in ("tune", "untune", "reset"):
        yield f"still {mode}" if old else f"now {mode}"
    if action == "reset":
        was, now = (wording.STATES[each.state].lower() for each in (old or new, new))
        yield f"the circuit is still {now}" if was == now else f"the circuit was {was}, now {now}"
    elif action == "release" and new.state is not State.CLOSED:
        yield f"the circuit is {wording.STATES[new.state].lower()}"


def _mode(status: Status) -> str:
    mode = wording.MODES[status.mode].lower()
    if status.mode is Mode.AUTO:
        return mode
    if not status.mode_actor:
        return f"{mode} {wording.mode_author(status)}"
    ends_in = status.mode_ends_in
    return f"{mode} until released" if ends_in is None else f"{mode} for {wording.span(ends_in)}"


def _tuning(old: Status | None, new: Status) -> Iterator[str]:
    was, was_tuned = (old.policy, old.tuned) if old else (new.declared, ())
    for key in sorted(policy.FIELDS):  # Tuning one field can change another's default.
        first, second = (policy.show_field(key, getattr(each, key)) for each in (was, new.policy))
        if first != second:
            yield f"{key} was {first}, now {second}"
        elif (key in was_tuned) != (key in new.tuned):
            yield f"{key} is still {second}"
