"""A worker's breakers by name, kept in step with what the store says of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from math import inf
from typing import NamedTuple

from cb_core.circuit.policy import Policy, running_policy
from cb_core.config import priorities
from cb_core.config.declaration import NO_DECLARATION, Declaration, Layer, layer_for
from cb_core.config.host_names import covers, may_be_a_host, without_port
from cb_core.fleet import declarations
from cb_core.fleet.coordinator import ANSWERED
from cb_core.fleet.injection import Injection
from cb_core.fleet.records import BREAKER, NO_SETTINGS, ORDER, RULE, SETTINGS, Mode, Settings
from cb_core.fleet.view import View
from cb_core.history import intervals
from cb_core.history.recorder import Subject
from cb_core.runtime.circuit_state import FAST_PATH_SECONDS
from cb_core.runtime.context import WorkerContext
from cb_core.runtime.state import BreakerState


class Override(NamedTuple):
    """A mode or a fault that a test has set, in this process alone."""

    patterns: Sequence[str]
    mode: Mode | None = None
    injection: Injection | None = None


class StateTable:
    def __init__(
        self,
        states: dict[str, BreakerState],
        context: WorkerContext,
        view: View,
        layers: Mapping[str, Layer],
        service: str,
    ) -> None:
        self.overrides: list[list[Override]] = []  # One list for each registry that it serves.
        # Tells whether new calls still belong here. Django moves them when tests begin.
        self.is_current: Callable[[], bool] = lambda: True
        self._states = states
        self._context = context
        self._view = view
        self._layers = layers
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
        state = BreakerState(name, self._context, layer_for(self._layers, name))
        self._states[name] = state
        self._inherit_options(state)
        self._adopt(state)
        return state

    def mark_as_keyed(self, state: BreakerState, parent: str) -> None:
        """Give a key's breaker its parent's settings."""
        if not state.parent and parent in self._layers:
            state.configure(state.declaration, layer_for(self._layers, state.name, parent))
        state.parent = parent
        self._parents.add(parent)
        if self.settings(parent) is not NO_SETTINGS:
            self._adopt(state)

    def resume_earlier_switch(self, state: BreakerState) -> None:
        """Its timed switch has ended, which may uncover a pattern's or its parent's."""
        with self._context.locked():
            if state.parent or self._view.patterns_for(state.name):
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
            injection=own.injection_at(now) or above.injection,
        )

    def _with_overrides(self, name: str) -> Settings:
        settings = self._view.settings_of(name)
        for patterns, mode, injection in chain(*self.overrides):
            if not any(covers(pattern, name) for pattern in patterns):
                continue
            if mode:
                settings = replace(
                    settings, mode=mode, until=inf, actor="tests", reason="in a test"
                )
            if injection:
                settings = replace(settings, injection=injection)
        return settings

    def adopt_settings(self) -> None:
        with self._context.locked():
            for state in self._states.values():
                self._adopt(state)

    def _adopt(self, state: BreakerState) -> None:
        state.adopt(self.settings(state.name, state.parent), self._view.circuit(state.name))

    def on_change(self, kind: str, name: str) -> None:
        """Pass on a record that has changed in the store."""
        context = self._context
        if kind == SETTINGS and may_be_a_host(name):
            for port in [each for key, each in self._states.items() if without_port(key) == name]:
                self._adopt(port)
        if kind == RULE:
            context.rules[:] = [
                each
                for each in self._view.rules.values()
                if context.now() < each.until and each.rule.binds(self._service)
            ]
            for each_state in list(self._states.values()):
                each_state.fast_path.shut()
        elif kind == SETTINGS and "*" in name:
            self.adopt_settings()
        elif kind == BREAKER and (state := self._states.get(name)):
            self._inherit_options(state)
        elif kind != ORDER and (state := self._states.get(name)):
            fleet = self._view.circuit(name)
            if kind == SETTINGS:
                others = list(self._states.values()) if name in self._parents else []
                for each_state in (state, *(each for each in others if each.parent == name)):
                    self._adopt(each_state)
            else:
                state.follow(fleet)
            if fleet.is_closed and state.activity():
                # Look again just after the verdict that may be coming.
                context.sync.wake_at(fleet.polled_at + (ANSWERED + 0.2) * context.sync.interval)

    def drain(self) -> None:
        """Count the calls in every fast path's buffers."""
        for state in list(self._states.values()):
            if state.fast_path.durations or state.fast_path.refused:
                state.drain()

    def renew_fast_paths(self) -> bool:
        """Spare a quiet breaker's next call the general path. Tell whether any calls were made."""
        context, states, before = self._context, list(self._states.values()), self._activity
        for state in states:
            if state.fast_path.durations or state.fast_path.refused:
                state.drain_unless_quiet()
        self._activity = sum(each.meter.activity + len(each.fast_path.durations) for each in states)
        # Only the general path notices a rule that begins to apply, or a priority block.
        if not (context.rules or priorities.blocks_are_used) and self.is_current():
            with context.locked():
                now = context.now()
                until = min(context.sync.trusted_until(now), now + FAST_PATH_SECONDS)
                for state in states:
                    state.renew_fast_path(until)
        return self._activity != before

    def note_interval(self, name: str, kind: str, start: float, end: float) -> None:
        if kind == intervals.OPEN and self.fleet_policy(name).shadow:
            return  # It refused nothing.
        state = self._states.get(name)
        subject = state.meter.subject if state else Subject(name)
        self._context.recorder.interval(subject, kind, start, end)

    def would_probe(self, name: str) -> bool:
        state = self._states.get(name)
        return state is None or state.would_probe()

    def fleet_policy(self, name: str) -> Policy:
        """Return the policy of the latest declaration in any worker, as the operator tuned it."""
        state, services = self._states.get(name), self._view.declarations.get(name, {})
        fields = declarations.combined(services).fields
        if state and (not services or fields == state.declared.fields):
            return state.policy
        tuning = self._view.settings_of(name).tuning
        return running_policy({**(fields if services else self._context.defaults.policy), **tuning})

    def _inherit_options(self, state: BreakerState) -> None:
        services = self._view.declarations.get(state.name, {})
        state.inherit(declarations.from_others(services, self._service))
