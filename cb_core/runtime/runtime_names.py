"""Keep the breakers that adapters name at run time, such as one per host, within a limit."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cb_core.config.declaration import Declaration
from cb_core.errors import ConfigError
from cb_core.fleet.view import View
from cb_core.history.recorder import Subject
from cb_core.runtime.state import BreakerState
from cb_core.util.logs import Warnings


class RuntimeNames:
    def __init__(
        self,
        states: dict[str, BreakerState],
        new_state: Callable[[str], BreakerState],
        view: View,
        limit: int,
    ) -> None:
        self._states = states
        self._new_state = new_state
        self._view = view
        self._limit = limit
        # Each group's states, the least recently used first.
        self._groups: defaultdict[str, OrderedDict[str, BreakerState]] = defaultdict(OrderedDict)
        self._warnings = Warnings()

    @contextmanager
    def use(self, name: str, group: str, declaration: Declaration) -> Iterator[BreakerState | None]:
        """Give the name's state, safe from being dropped meanwhile, or None if there is no room."""
        with self._view.locked():
            state = self._find(name, group)
            if state:
                state.holders.append(None)
        try:
            if state is None:
                self._warnings.once(
                    group,
                    f"All {self._limit} breakers{f' of group {group!r}' if group else ''} are in "
                    f"use, so requests for new names such as {name!r} pass unprotected. "
                    "Raise max_breakers.",
                )
            else:
                self._declare(state, declaration)
            yield state
        finally:
            if state:
                state.holders.pop()

    def hold(self, state: BreakerState) -> None:
        """The same without the lock, for a state that exists. The caller pops its `holders`."""
        state.holders.append(None)
        if (group := state.meter.subject.group) is not None:
            with suppress(KeyError):  # It was dropped just now.
                self._groups[group].move_to_end(state.name)

    def _find(self, name: str, group: str) -> BreakerState | None:
        members = self._groups[group]
        if name in members:
            members.move_to_end(name)
        if name in self._states:
            return self._states[name]
        # An operator's switch must hold even when there is no room.
        settings = self._view.settings.get(name)
        if not self._make_room(members) and (settings is None or settings.removed):
            return None
        state = members[name] = self._new_state(name)
        state.meter.subject = Subject(name, group)
        return state

    def _make_room(self, members: OrderedDict[str, BreakerState]) -> bool:
        for _ in range(len(members)):
            if len(members) < self._limit:
                break
            name, state = members.popitem(last=False)
            if not state.made_at_run_time:
                continue  # Code has since declared it, so it is outside the limit.
            if state.holders or not state.is_idle(state.context.now()):
                members[name] = state
            else:
                state.drain()
                del self._states[name]
        return len(members) < self._limit

    def _declare(self, state: BreakerState, declaration: Declaration) -> None:
        try:
            state.declare(declaration)
        except ConfigError as error:
            # The clash shows only now that a request has met it, and must not fail that request.
            places = frozenset(place for _, place in declaration.fields.values())
            self._warnings.once(places, f"{error} The first stands.")
