"""A worker's breakers by name, kept in step with what the store says of them."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from math import inf
from typing import NamedTuple
from weakref import ref

from cb_core.circuit.declaration import NO_DECLARATION, Declaration, entry_for
from cb_core.errors import ConfigError
from cb_core.fleet import policies
from cb_core.fleet.coordinator import ANSWERED
from cb_core.fleet.records import BREAKER, CIRCUIT, SETTINGS
from cb_core.fleet.settings import NO_SETTINGS, Mode, Rehearsal, Settings
from cb_core.fleet.view import View
from cb_core.util.logs import Warnings
from cb_core.util.text import covers, may_be_a_host, without_port
from cb_core.worker import ambient
from cb_core.worker.context import WorkerContext
from cb_core.worker.meter import FAST_PATH_SECONDS, Subject
from cb_core.worker.state import BreakerState


class Override(NamedTuple):
    """A mode or a fault that a test has set, in this process alone."""

    patterns: Sequence[str]
    mode: Mode | None = None
    rehearsal: Rehearsal | None = None


class StateTable:
    def __init__(
        self,
        states: dict[str, BreakerState],
        context: WorkerContext,
        view: View,
        entries: Mapping[str, Declaration],
        service: str,
    ) -> None:
        self.overrides: list[list[Override]] = []  # One list for each registry that it serves.
        # Tells whether new calls still belong here. Django moves them when tests begin.
        self.is_current: Callable[[], bool] = lambda: True
        self._states = states
        self._context = context
        self._view = view
        self._entries = entries
        self._service = service
        self._parents: set[str] = set()  # The names that have keys.
        self._activity = 0  # Of all the breakers, at the last renewal.

    def declare(self, name: str, declaration: Declaration = NO_DECLARATION) -> BreakerState:
        """Return the name's state, which from now on is never dropped."""
        with self._context.locked():
            state = self._states.get(name) or self.add(name)
            state.declare(declaration)
            if state.made_at_run_time:
                state.meter.subject = Subject(name)
            return state

    def add(self, name: str) -> BreakerState:
        state = BreakerState(name, self._context, entry_for(self._entries, name))
        self._states[name] = state
        self._inherit_options(state)
        self._adopt(state)
        return state

    def mark_as_keyed(self, state: BreakerState, parent: str) -> None:
        """Give a key's breaker its parent's settings."""
        if not state.parent and parent in self._entries:
            state.configure(state.declaration, entry_for(self._entries, state.name, parent))
        state.parent = parent
        self._parents.add(parent)
        if self.settings(parent) is not NO_SETTINGS:
            self._adopt(state)

    def resume_earlier_switch(self, state: BreakerState) -> None:
        """Its timed switch has ended, which may uncover a pattern's or its parent's."""
        with self._context.locked():
            if state.parent or self._view.settings.patterns_for(state.name):
                self._adopt(state)

    def settings(self, name: str, parent: str = "") -> Settings:
        """Return what the operator has set. A key has its parent's, where it has none."""
        own = self._with_overrides(name)
        if not parent or (above := self._with_overrides(parent)) is NO_SETTINGS:
            return own
        now = self._context.now()
        switched = next((each for each in (own, above) if each.mode_at(now) is not Mode.AUTO), None)
        return replace(
            switched or NO_SETTINGS,
            tuning={**above.tuning, **own.tuning},
            reset=own.reset,
            rehearsal=own.rehearsal_at(now) or above.rehearsal,
        )

    def _with_overrides(self, name: str) -> Settings:
        settings = self._view.settings_of(name)
        for patterns, mode, rehearsal in chain(*self.overrides):
            if not any(covers(pattern, name) for pattern in patterns):
                continue
            if mode:
                settings = replace(
                    settings, mode=mode, until=inf, actor="tests", reason="in a test"
                )
            if rehearsal:
                settings = replace(settings, rehearsal=rehearsal)
        return settings

    def adopt_settings(self) -> None:
        with self._context.locked():
            for state in self._states.values():
                self._adopt(state)

    def _adopt(self, state: BreakerState) -> None:
        state.adopt(self.settings(state.name, state.parent), self._view.circuit(state.name))

    def on_record(self, kind: str, name: str) -> None:
        """Pass on a record that has changed in the store."""
        state = self._states.get(name)
        if kind == SETTINGS:
            for each in self._covered_by(name):
                self._adopt(each)
        elif kind == BREAKER and state:
            self._inherit_options(state)
        elif kind == CIRCUIT and state:
            state.follow(fleet := self._view.circuit(name))
            if fleet.is_closed and state.activity():
                # Look again just after the verdict that may be coming.
                sync = self._context.sync
                sync.link().wake_at(fleet.polled_at + (ANSWERED + 0.2) * sync.interval)

    def _covered_by(self, key: str) -> list[BreakerState]:
        """Return the breakers that the settings under a name or a pattern may apply to."""
        if "*" in key:
            return list(self._states.values())
        if key in self._parents or may_be_a_host(key):
            return [
                s for name, s in self._states.items() if key in (name, without_port(name), s.parent)
            ]
        return [self._states[key]] if key in self._states else []

    def drain(self) -> None:
        """Count the calls in every fast path's buffers."""
        for state in list(self._states.values()):
            if state.fast_path.durations or state.fast_path.refused:
                state.drain()

    def renew_fast_paths(self) -> bool:
        """Spare a quiet breaker's next call the general path. Tell whether it has had calls."""
        context, states, before = self._context, list(self._states.values()), self._activity
        for state in states:
            if state.fast_path.durations or state.fast_path.refused:
                state.drain_unless_quiet()
        self._activity = sum(each.meter.activity + len(each.fast_path.durations) for each in states)
        # Only the general path notices a gate that begins to apply, or a priority block.
        if not (context.gates or ambient.blocks_are_used) and self.is_current():
            with context.locked():
                now = context.now()
                until = min(context.sync.trusted_until(now), now + FAST_PATH_SECONDS)
                for state in states:
                    state.renew_fast_path(until)
        return self._activity != before or any(state.in_flight for state in states)

    def _inherit_options(self, state: BreakerState) -> None:
        services = self._view.policies.get(state.name, {})
        state.inherit(policies.from_others(services, self._service))


_MOST_TRIES = 50  # To find a breaker to drop. The next call goes on from there.
_UNPROTECTED = "(unprotected)"  # Is listed, with a problem, while a group turns names away.


class RuntimeNames:
    """Keeps the breakers that are named at run time, one for each host or key, within a limit.

    In a full group, a new name takes the place of one that is healthy, or that nobody has called
    for a window, or since the new name's own last call. So a busy dependency always gets a breaker,
    and names that take turns do not push one another out. The operator's settings and the fleet's
    circuit outlive a breaker that is dropped.
    """

    def __init__(
        self,
        states: dict[str, BreakerState],
        table: StateTable,
        view: View,
        limit: int,
    ) -> None:
        self._states = states
        self._table = table
        self._view = view
        self._limit = limit
        # Each group's states, the least recently used first.
        self._groups: defaultdict[str, OrderedDict[str, BreakerState]] = defaultdict(OrderedDict)
        self._turned_away: OrderedDict[str, float] = OrderedDict()  # And when, the oldest first.
        self._now = view.clock.now
        self._warnings = Warnings()

    def use(
        self, name: str, group: str, declaration: Declaration, user: object, *, is_key: bool = False
    ) -> BreakerState | None:
        """Return the name's state, or None if there is no room. It is kept while `user` lives."""
        with self._view.locked():
            state = self._states.get(name) or self._add(name, group)
            if state:
                self._hold(state, user)
                if is_key and not state.parent:
                    self._table.mark_as_keyed(state, group)
        if state is None:
            self._turn_away(name, group)
        elif not declaration.is_in(state.declaration):
            self._declare(state, declaration)
        return state

    def _hold(self, state: BreakerState, user: object) -> None:
        if (group := state.meter.subject.group) is not None:
            state.users.add(ref(user, state.users.discard))
            state.last_used = self._now()
            self._groups[group].move_to_end(state.name)

    def _add(self, name: str, group: str) -> BreakerState | None:
        members = self._groups[group]
        has_room = self._make_room(members, self._turned_away.pop(name, -inf))
        # A forced opening must hold even when there is no room.
        mode = self._table.settings(name, group).mode_at(self._now())
        if not has_room and mode is not Mode.FORCED_OPEN:
            return None
        state = members[name] = self._table.add(name)
        state.meter.subject = Subject(name, group)
        return state

    def _make_room(self, members: OrderedDict[str, BreakerState], last_called: float) -> bool:
        """`last_called` is when the new name was turned away, if it was."""
        tries = min(2 * len(members), _MOST_TRIES)
        for number in range(tries):
            if len(members) < self._limit:
                break
            name, state = members.popitem(last=False)
            if not state.made_at_run_time:
                continue  # Code has since declared it, so it is outside the limit.
            # Its fast path takes calls without moving it up, so it may be less idle than it seems.
            gets_another_chance = state.fast_path.durations and number < tries // 2
            state.drain()
            if gets_another_chance or not self._may_drop(state, last_called):
                members[name] = state
            else:
                state.fast_path.shut()
                state.drain()
                del self._states[name]
        return len(members) < self._limit

    def _may_drop(self, state: BreakerState, last_called: float) -> bool:
        if state.users or state.is_busy():
            return False
        uncalled_since = max(last_called, self._now() - state.policy.window)
        called = max(state.last_used, state.fast_path.ended, state.failed_at)
        is_healthy = state.local.is_closed and not state.has_failed_lately()
        return is_healthy or called < uncalled_since

    def _turn_away(self, name: str, group: str) -> None:
        problem = (
            f"All {self._limit} breakers{f' of group {group!r}' if group else ''} are in use, "
            "so calls for new names pass unprotected. Raise max_breakers."
        )
        self._warnings.once(group, f"{problem} The first such name is {name!r}.")
        with self._view.locked():
            self._turned_away[name] = self._now()
            if len(self._turned_away) > self._limit:
                self._turned_away.popitem(last=False)
            listed = f"{group}/{_UNPROTECTED}" if group else _UNPROTECTED
            if listed not in self._states:
                self._table.add(listed).meter.subject = Subject(listed, group)
            self._states[listed].note_blind_spot(problem)

    def _declare(self, state: BreakerState, declaration: Declaration) -> None:
        try:
            state.declare(declaration)
        except ConfigError as error:
            # The clash shows only now that a call has met it, and must not fail that call.
            places = frozenset(declaration.places.values())
            self._warnings.once(places, f"{error} The first stands.")
