"""Keep the breakers that are named at run time, one for each host or key, within a limit.

In a full group, a new name takes the place of one that is healthy, or that nobody has called for a
window, or since the new name's own last call. So a busy dependency always gets a breaker, and names
that take turns do not push one another out.
The operator's settings and the fleet's circuit outlive a breaker that is dropped.
"""

from collections import OrderedDict, defaultdict
from math import inf
from weakref import ref

from cb_core.config.declaration import Declaration
from cb_core.errors import ConfigError
from cb_core.fleet.records import Mode
from cb_core.fleet.view import View
from cb_core.history.recorder import Subject
from cb_core.runtime.state import BreakerState
from cb_core.runtime.state_table import StateTable
from cb_core.util.logs import Warnings

_MOST_TRIES = 50  # To find a breaker to drop. The next call goes on from there.
_UNPROTECTED = "(unprotected)"  # Is listed, with a problem, while a group turns names away.


class RuntimeNames:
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
        self._now = view.clock.monotonic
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
        if state.users or state.slots_in_use():
            return False
        uncalled_since = max(last_called, self._now() - state.policy.window)
        called = max(state.last_used, state.fast_path.ended, state.failed_at)
        return state.is_healthy() or called < uncalled_since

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
            places = frozenset(place for _, place in declaration.fields.values())
            self._warnings.once(places, f"{error} The first stands.")
