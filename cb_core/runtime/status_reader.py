"""Gather what a worker knows of a breaker, to make its status."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from cb_core.fleet import declarations
from cb_core.fleet.declarations import Declared
from cb_core.fleet.fleet_circuit import NO_FLEET
from cb_core.fleet.publisher import Publisher
from cb_core.fleet.records import BREAKER, CIRCUIT, SETTINGS, Origins, WorkerReport
from cb_core.fleet.view import View
from cb_core.runtime.callers import Caller, callers
from cb_core.runtime.context import WorkerContext
from cb_core.runtime.state import BreakerState
from cb_core.runtime.state_table import StateTable
from cb_core.runtime.status import Status, StatusInputs, combine


@dataclass(eq=False, repr=False)
class StatusReader:
    states: Mapping[str, BreakerState]
    table: StateTable
    context: WorkerContext
    view: View
    publisher: Publisher
    is_shared: bool

    def own(self, state: BreakerState) -> Status:
        """Return what a call in this process would meet."""
        sync = self.context.sync
        sync.wait()
        with self.context.locked():
            stale = self.is_shared and not sync.is_fresh
            status = self.of(state.name, [self.publisher.report(state)], stale=stale, own=True)
        state.announce()
        return status

    def of(
        self, name: str, reports: Sequence[WorkerReport], *, stale: bool, own: bool = False
    ) -> Status:
        view = self.view
        with self.context.locked():
            problems = (view.damaged.get((kind, name)) for kind in (SETTINGS, BREAKER, CIRCUIT))
            declared = self._declared(name, reports, own)
            inputs = StatusInputs(
                name,
                declared.fields,
                declared.origins,
                self.table.settings(name, next((r.group for r in reports if r.is_keyed), "")),
                (NO_FLEET if own else view.circuit(name)) if self.is_shared else None,
                reports,
                next(filter(None, problems), None),
                stale,
                view.pulled_at,
                [each for each in view.rules.values() if self.context.now() < each.until],
                partial(self.callers, name, reports),
            )
        return combine(inputs, self.context.now(), view.offset)

    def callers(self, name: str, reports: Sequence[WorkerReport], window: float) -> list[Caller]:
        with self.context.locked():
            services, state = self.view.declarations.get(name, {}), self.states.get(name)
            if state and not services:
                services = {self.publisher.service: state.declared}
            declared = {service: each.origins.allows for service, each in services.items()}
        return callers(name, reports, declared, self.context.now(), window)

    def _declared(self, name: str, reports: Sequence[WorkerReport], own: bool) -> Declared:
        services = self.view.declarations.get(name, {})
        if state := self.states.get(name):
            return state.untuned if own else state.declared.under(declarations.combined(services))
        if services:
            return declarations.combined(services)
        newest = max(reports, key=lambda report: report.at, default=None)
        if newest and newest.declared is not None:
            return Declared(newest.declared, newest.origins)
        defaults = self.context.defaults.policy
        return Declared(defaults, Origins(sources=dict.fromkeys(defaults, "defaults")))
