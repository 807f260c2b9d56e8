"""Keep the breakers that are named at run time, one for each host or key, within a limit."""

from collections import OrderedDict, defaultdict
from weakref import ref

from cb_core.config.declaration import Declaration
from cb_core.errors import ConfigError
from cb_core.fleet.view import View
from cb_core.history.recorder import Subject
from cb_core.runtime.state import BreakerState
from cb_core.runtime.state_table import StateTable
from cb_core.util.logs import Warnings

_MOST_TRIES = 50  # To find an idle breaker. The next call goes on from there.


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
        self._warnings = Warnings()

    def use(
        self, name: str, group: str, declaration: Declaration, user: object, *, is_key: bool = False
    ) -> BreakerState | None:
        """Return the name's state, or None if there is no room. It is kept while `user` lives."""
        with self._view.locked():
            state = self._states.get(name) or self._add(name, group)
            if state:
                self._hold(state, user)
                if is_key and (not state.parent or state.has_expired_switch):
                    self._table.mark_as_keyed(state, group)
        if state is None:
            self._warnings.once(
                group,
                f"All {self._limit} breakers{f' of group {group!r}' if group else ''} are in use, "
                f"so calls for new names such as {name!r} pass unprotected. Raise max_breakers.",
            )
        elif not declaration.is_in(state.declaration):
            self._declare(state, declaration)
        return state

    def _hold(self, state: BreakerState, user: object) -> None:
        if (group := state.meter.subject.group) is not None:
            state.users.add(ref(user, state.users.discard))
            self._groups[group].move_to_end(state.name)

    def _add(self, name: str, group: str) -> BreakerState | None:
        members = self._groups[group]
        # An operator's switch must hold even when there is no room.
        settings = self._view.settings.get(name)
        if not self._make_room(members) and (settings is None or settings.removed):
            return None
        state = members[name] = self._table.add(name)
        state.meter.subject = Subject(name, group)
        return state

    def _make_room(self, members: OrderedDict[str, BreakerState]) -> bool:
        for _ in range(min(2 * len(members), _MOST_TRIES)):
            if len(members) < self._limit:
                break
            name, state = members.popitem(last=False)
            if not state.made_at_run_time:
                continue  # Code has since declared it, so it is outside the limit.
            if state.fast_path.durations:  # It has been used since, by its fast path.
                state.drain()
                members[name] = state
            elif state.users or not state.is_idle(state.context.now(), self._table.settings(name)):
                members[name] = state
            else:
                state.fast_path.shut()
                state.drain()
                del self._states[name]
        return len(members) < self._limit

    def _declare(self, state: BreakerState, declaration: Declaration) -> None:
        try:
            state.declare(declaration)
        except ConfigError as error:
            # The clash shows only now that a call has met it, and must not fail that call.
            places = frozenset(place for _, place in declaration.fields.values())
            self._warnings.once(places, f"{error} The first stands.")
