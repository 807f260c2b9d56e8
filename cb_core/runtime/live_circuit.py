"""One breaker's circuit in this worker, kept in step with its lane, the operator and the fleet."""

import os
from abc import abstractmethod
from math import inf

from cb_core.circuit import machine
from cb_core.circuit.machine import BYSTANDER, Circuit, Outcome, State, Step, Ticket
from cb_core.circuit.policy import Policy
from cb_core.circuit.window import Counts
from cb_core.config.declaration import Layer
from cb_core.events import StateChanged
from cb_core.fleet.announcer import announce
from cb_core.fleet.declarations import CIRCUIT_FIELDS, NOTHING, Declared
from cb_core.fleet.fleet_circuit import NO_FLEET, FleetCircuit
from cb_core.fleet.member import Member
from cb_core.fleet.probes import NO_LEASE
from cb_core.fleet.records import NO_SETTINGS, Mode, Settings
from cb_core.history import intervals
from cb_core.runtime.configured import Configured
from cb_core.runtime.context import WorkerContext
from cb_core.runtime.fast_path import BUFFER, FastPath, drain
from cb_core.runtime.meter import Meter
from cb_core.util.process import chance, locked

JUDGED = (Mode.AUTO, Mode.SHADOW)  # The modes in which the circuit runs.


class LiveCircuit(Configured):
    """Runs the state machine under the lock, and announces what it did after letting go."""

    def __init__(self, name: str, around: WorkerContext, layer: Layer) -> None:
        super().__init__(name, around, layer)
        self.policy = Policy(**self.declared.fields)
        self.news = 0
        self.lane = self._new_lane(Ticket(0))
        self.dropped_probes: list[Ticket] = []  # By the garbage collector.
        self.meter = Meter(self)
        self._settings = NO_SETTINGS
        self._declared_by_others = NOTHING
        self._circuit = Circuit()
        self._last_error = ""
        self._last_error_at = -inf
        self._unannounced: list[StateChanged] = []
        self._member = Member()
        self._fleet = NO_FLEET  # As the store has it, whether or not this worker takes part.
        self._pid = os.getpid()

    # Configuration.

    def _redeclared(self) -> None:
        self.adopt(self._settings, self._fleet)

    @property
    def untuned(self) -> Declared:
        """Where this worker gives the circuit no option of its own, it has other services'."""
        is_shared = self._settings.tuning.get("shared", self.declared.fields.get("shared", True))
        return self.declared.under(
            self._declared_by_others if is_shared else NOTHING, CIRCUIT_FIELDS
        )

    def inherit(self, declared_by_others: Declared) -> None:
        with locked():
            before, self._declared_by_others = self.untuned, declared_by_others
            if self.untuned != before:
                self._redeclared()

    def adopt(self, settings: Settings, fleet: FleetCircuit) -> None:
        """Obey an operator's settings. On the sync thread, so announcing is left to a caller."""
        with locked():
            self._fold(self.lane)
            was_reset = settings.reset not in ("", self._settings.reset)
            self._settings = settings
            self.policy = Policy(**{**self.untuned.fields, **settings.tuning})
            if was_reset and self.meter.activity:
                self._last_error, self._last_error_at = "", -inf
                self.news += 1
            if was_reset:
                after, transition = machine.reset(self._circuit, self.around.now())
                # The operator's process announces the fleet's closing.
                self._take((after, None if self._member.following else transition))
                self._member.start_afresh(after)
            self.follow(fleet)
            self.lane.shut()

    def follow(self, fleet: FleetCircuit) -> None:
        """Obey the fleet's circuit."""
        with locked():
            self._fold(self.lane)
            self._fleet, member = fleet, self._member
            if not self.policy.shared:
                fleet = NO_FLEET
            is_asked = fleet.is_closed and fleet.ask != member.fleet.ask
            after = member.follow(self._circuit, fleet, self.policy)
            if self.meter.activity and (is_asked or after.generation != self._circuit.generation):
                self.news += 1
            self._take((after, None))

    # Folding and announcing.

    def fold(self, lane: FastPath) -> None:
        with locked():
            self._fold(lane)
        self.announce()

    def drain(self) -> None:
        """Count the successes in the lane, and leave any announcing to a caller."""
        with locked():
            self._fold(self.lane)

    def announce(self) -> None:
        """Log and emit the transitions made so far. Never called on the sync thread."""
        if not self._unannounced:
            return
        with locked():
            changes, self._unannounced = self._unannounced, []
        self.around.sync.hurry()
        for change in changes:
            announce(change, self.around.listeners)

    # Under the lock.

    def _note(self, counts: Counts, now: float) -> None:
        self._circuit = machine.observe(
            self._circuit, self.meter.note(counts, now), self.policy, now
        )

    def _settle(self, ticket: Ticket, took: list[float], started: float) -> None:
        with locked():
            self._apply(ticket, took, started)
        if ticket.probe:
            self.around.sync.hurry()
        self.announce()

    def _apply(
        self, ticket: Ticket, took: list[float], started: float, failures: int = 0, wait: float = 0
    ) -> None:
        self._fold(self.lane)  # The successes that came first must count first.
        now = self.around.now()
        counts = self.meter.calls(took, now, self.policy, failures) if took else Counts()
        self._step(ticket, Outcome(counts, started, now, wait, chance.random()))

    def _fold(self, lane: FastPath) -> None:
        if self._pid != os.getpid():
            # The parent's probes are not running here, and the fleet has the parent's evidence.
            self._pid, self._circuit = os.getpid(), machine.without_calls(self._circuit)
            self._member.start_afresh(self._circuit)
            self._member.probes.clear()
        while self.dropped_probes:
            self._step(self.dropped_probes.pop(), Outcome(Counts(), 0.0, 0.0))
        self._fold_refused(lane)
        if lane.durations:
            counts = self.meter.calls(drain(lane.durations), lane.ended, self.policy)
            self._step(
                lane.ticket, Outcome(counts, lane.ended, lane.ended, jitter_draw=chance.random())
            )

    def _fold_refused(self, lane: FastPath) -> None:
        if lane.refused:
            times = drain(lane.refused)
            self._note(Counts(refused=len(times)), times[-1])

    def _step(self, ticket: Ticket, outcome: Outcome) -> None:
        if not ticket.probe and self._settings.mode_at(outcome.ended) is Mode.FORCED_CLOSED:
            ticket = BYSTANDER
        member, probes = self._member, self.around.probes
        after, transition = machine.settle(self._circuit, ticket, outcome, self.policy)
        if probes:
            if outcome.counts.slow or (member.tally.run and outcome.counts.calls):
                self.news += 1
            if self.around.sync.is_fair_evidence(self.name):
                member.count(ticket, outcome, self.policy)
            if transition and transition.new is State.CLOSED:
                member.start_afresh(after)
            if held := member.probes.pop(ticket, None):
                probes.finish(self.name, *held, outcome, self._last_error)
                transition = transition if held[1] == NO_LEASE else None
        self._take((after, transition))

    def _take(self, step: Step) -> None:
        """Make the machine's answer the present state, and bring the lane in line with it."""
        before, (self._circuit, transition) = self._circuit, step
        now = self.around.now()
        mode = self._settings.mode_at(now)
        if transition:
            cool_down = self._circuit.retry_at - now if transition.new is State.OPEN else None
            change = StateChanged(
                self.name, *transition, cool_down, self._last_error or None, mode is Mode.SHADOW
            )
            self._unannounced.append(change)
            self.around.journal(change)
            if before.state is not State.CLOSED and not self._is_in_fleet():
                self.around.recorder.interval(self.subject, intervals.OPEN, before.since, now)
            self.news += 1

        judged = self._circuit.state is State.CLOSED and mode in JUDGED
        ticket = Ticket(self._circuit.generation) if judged else BYSTANDER
        if ticket != self.lane.ticket:
            self._retire_lane(ticket, now)
        lane = self.lane
        lane.slow = self.policy.slow_call or inf
        lane.limit = 0 if machine.success_may_open(self._circuit, self.policy) else BUFFER
        if not self._admits_all(mode, now):
            lane.shut()

    def _retire_lane(self, ticket: Ticket, now: float) -> None:
        # Calls still running on the old lane see its limit and fold their own successes.
        old, self.lane = self.lane, self._new_lane(ticket)
        old.shut()
        old.limit = 0
        self._fold_refused(old)
        if old.durations:
            late = self.meter.calls(drain(old.durations), now, self.policy)
            self._circuit = machine.observe(self._circuit, late, self.policy, now)

    @abstractmethod
    def _new_lane(self, ticket: Ticket) -> FastPath: ...

    def _is_in_fleet(self) -> bool:
        return self.policy.shared and self.around.probes is not None

    def _admits_all(self, mode: Mode, now: float) -> bool:
        if mode in (Mode.FORCED_OPEN, Mode.FORCED_CLOSED):
            return mode is Mode.FORCED_CLOSED
        return machine.admits_all(self._circuit, self.policy, now)
