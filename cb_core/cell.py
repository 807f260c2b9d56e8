"""One breaker's live state in this worker, shared by every call site that uses its name."""

import os
from math import inf

from cb_core import circuit
from cb_core.circuit import BYSTANDER, Circuit, Outcome, Refusal, State, Step, Ticket
from cb_core.configured import Configured
from cb_core.errors import RejectedError
from cb_core.events import CallFailed, CallRejected, StateChanged
from cb_core.fleet.announcer import announce
from cb_core.fleet.fleet_circuit import NO_FLEET, FleetCircuit
from cb_core.fleet.member import Member
from cb_core.fleet.probes import NO_LEASE
from cb_core.fleet.publisher import HEARTBEAT_SECONDS
from cb_core.fleet.records import NO_SETTINGS, Mode, Origins, Settings, WorkerReport
from cb_core.guards.shedding import Shedder
from cb_core.history import register, spells
from cb_core.lane import Lane
from cb_core.meter import Meter
from cb_core.options import CallOptions, Layer
from cb_core.policy import Policy
from cb_core.priorities import Priority, ambient
from cb_core.process import PerProcess, chance, locked
from cb_core.surroundings import Surroundings
from cb_core.values import YEAR
from cb_core.window import Counts

BUFFER = 1024  # Successes that may wait to be folded into the circuit,
LANE_SECONDS = 1.0  # and for how long while calls keep coming.
ABANDONED_SECONDS = 3600.0  # A circuit that nobody has probed for this long may be dropped.
_JUDGED = (Mode.AUTO, Mode.SHADOW)  # The modes in which the circuit runs.
_REFUSED, _SHADOWED = Counts(refused=1), Counts(shadowed=1)


class Cell(Configured):
    """Runs the state machine under the lock, and announces what it did after letting go."""

    def __init__(self, name: str, around: Surroundings, layer: Layer) -> None:
        super().__init__(name, around, layer)
        self.policy = Policy(**self.declared)
        self.news = 0
        self.lane = self._new_lane(Ticket(0))
        self.guards = PerProcess(lambda: around.new_guards(name, self.made_at_run_time))
        self.dropped_probes: list[Ticket] = []  # By the garbage collector.
        self.meter = Meter(self)
        self._shedder = Shedder(name, self.meter.recent)
        self._settings = NO_SETTINGS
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

    def adopt(self, settings: Settings, fleet: FleetCircuit) -> None:
        """Obey an operator's settings. On the sync thread, so announcing is left to a caller."""
        with locked():
            self._fold(self.lane)
            was_reset = settings.reset not in ("", self._settings.reset)
            self._settings = settings
            self.policy = Policy(**{**self.declared, **settings.tuning})
            if was_reset and self.meter.activity:
                self._last_error, self._last_error_at = "", -inf
                self.news += 1
            if was_reset:
                after, transition = circuit.reset(self._circuit, self.around.now())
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

    # Calls.

    def admit(self, options: CallOptions, *, may_shed: bool = True) -> Ticket:
        """Admit a call or raise its rejection, and open the lane for the next ones if it may be."""
        level = options.priority or ambient()
        with locked():
            self._fold(self.lane)
            if level is not Priority.NORMAL:
                self.meter.rank(level)
            now = self.around.now()
            mode = self._settings.mode_at(now)
            rules = self.around.rules and self._shedder.in_force(self.around.rules, now)
            shed = self._shedder.refusal(rules, level, now) if rules and may_shed else None
            verdict = shed or self._decide(mode, now, options.probe)
            if isinstance(verdict, Refusal):
                refused = Counts(refused=1, shed=1) if shed else _REFUSED
                self._note(_SHADOWED if mode is Mode.SHADOW else refused, now)
            elif not rules and self._admits_all(mode, now):
                expiry = inf if mode is Mode.AUTO else self._settings.until
                trusted = self.around.sync.trusted_until(now)
                self.lane.open_until = until = min(trusted, expiry, now + LANE_SECONDS)
                is_plain = not (self.policy.has_guards or self.meter.has_priorities)
                self.lane.until = until if is_plain else -inf
        try:
            self.announce()
        except BaseException:  # A listener was aborted, and no permit will give the probe back.
            if isinstance(verdict, Ticket):
                self.ignore(verdict)
            raise
        if isinstance(verdict, Ticket):
            return verdict
        kind, blame = (options.errors.shed, "") if shed else (options.errors.open, self._blame())
        self.refuse(
            kind(self.name, verdict.retry_after, blame or None, verdict.reason),
            shadow=mode is Mode.SHADOW,
        )
        return BYSTANDER

    def refuse(self, error: RejectedError, *, shadow: bool) -> None:
        """Announce a rejection and, unless it is only a shadow of one, raise it."""
        self.around.listeners.emit(CallRejected(self.name, error, shadow))
        if not shadow:
            try:
                raise error
            finally:
                del error  # Or this frame and the error's traceback would keep each other alive.

    def note(self, counts: Counts) -> None:
        """Count what a guard did."""
        with locked():
            self._note(counts, self.around.now())

    def is_shadow(self) -> bool:
        return self._settings.mode_at(self.around.now()) is Mode.SHADOW

    def lets_calls_through(self) -> bool:
        mode = self._settings.mode_at(self.around.now())
        is_closed = self._circuit.state is State.CLOSED
        return is_closed if mode is Mode.AUTO else mode is not Mode.FORCED_OPEN

    def _decide(self, mode: Mode, now: float, may_probe: bool) -> Ticket | Refusal:
        if mode in _JUDGED:
            after, transition, verdict = circuit.admit(
                self._circuit, self.policy, now, may_probe=may_probe
            )
            if self._member.following and self.around.probes:
                transition = None  # The fleet announces its own.
                if isinstance(verdict, Ticket):
                    if lease := self.around.probes.claim(self.name):
                        self._member.probes[verdict] = (self._fleet.phase, lease)
                    else:
                        after, _, verdict = circuit.admit(
                            self._circuit, self.policy, now, may_probe=False
                        )
            self._take((after, transition))
            return verdict
        self._take((self._circuit, None))
        if mode is Mode.FORCED_CLOSED:
            return BYSTANDER
        settings = self._settings
        why = f" ({settings.reason})" if settings.reason else ""
        wait = settings.until - now if settings.until < inf else self.policy.longest_cool_down
        return Refusal(f"an operator forced it open{why}", wait)

    def _blame(self) -> str:
        return (self._member.following and self._fleet.last_error) or self._last_error

    def would_probe(self) -> bool:
        """Tell whether a call would be the fleet's probe, if this worker had the lease."""
        now = self.around.now()
        if not self._member.following or self._settings.mode_at(now) not in _JUDGED:
            return False
        return isinstance(circuit.admit(self._circuit, self.policy, now)[2], Ticket)

    def is_probing(self, ticket: Ticket) -> bool:
        """Tell whether calls made inside the ticket's call are part of a probe."""
        now = self.around.now()
        forced_open = self._settings.mode_at(now) is Mode.FORCED_OPEN
        return not forced_open and circuit.is_probing(self._circuit, ticket, now)

    def is_ramping(self, ticket: Ticket) -> bool:
        """Tell whether the ticket was admitted on a ramp that is still being climbed."""
        ramping = not circuit.admits_all(self._circuit, self.policy, self.around.now())
        return ramping and ticket != BYSTANDER and ticket == self.lane.ticket

    def succeed(self, ticket: Ticket, started: float, took: float) -> None:
        lane = self.lane
        if ticket != lane.ticket:
            self._settle(ticket, [took], started)
            return
        lane.ended = lane.now()
        lane.durations.append(took)
        if took > lane.slow or len(lane.durations) > lane.limit:
            self.fold(lane)

    def fail(self, ticket: Ticket, started: float, event: CallFailed, retry_after: float) -> None:
        now = self.around.now()
        group = register.group(event.error, event.description)
        first = now - self._last_error_at > HEARTBEAT_SECONDS
        with locked():
            self._last_error, self._last_error_at = event.description, now
            self.around.recorder.fail(self.subject, now, group, event.description)
            # A server may ask for any pause, but a stored report holds only plausible times.
            self._apply(ticket, [event.duration], started, 1, min(retry_after, YEAR))
            self.news += 1
        if first or ticket.probe:
            self.around.sync.hurry()
        self.around.listeners.emit(event)
        self.announce()

    def ignore(self, ticket: Ticket) -> None:
        if ticket.probe:
            self._settle(ticket, [], 0.0)

    def fold(self, lane: Lane) -> None:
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

    # Reports.

    def activity(self) -> int:
        guards = self.guards.peek()
        return (
            self.meter.activity
            + len(self.lane.durations)
            + (guards.bulkhead.changes if guards else 0)
        )

    def slots_in_use(self) -> int:
        guards = self.guards.peek()
        return len(guards.bulkhead.taken) if guards else 0

    def report(self) -> WorkerReport:
        with locked():
            self._fold(self.lane)
            now, current, member = self.around.now(), self._circuit, self._member
            traffic = current.traffic.at(now, self.policy.window)
            return WorkerReport(
                name=self.name,
                at=now,
                state=current.state,
                since=current.since,
                retry_at=-inf if current.state is State.CLOSED else current.retry_at,
                reason=current.reason,
                last_success=current.last_success,
                last_error=self._blame(),
                last_error_at=self._last_error_at,
                counts=traffic.total,
                reset=self._settings.reset,
                declared=self.declared if self.made_at_run_time else None,
                tally=member.tally if self._is_in_fleet() else None,
                era=member.era,
                slots=self.slots_in_use(),
                origins=self.origins if self.made_at_run_time else Origins(self.origins.allows),
                group=self.subject.group or "",
                began=traffic.buckets[0][0] if traffic.buckets else now,
                latency=self.meter.recent.all(),
            )

    def is_idle(self, now: float) -> bool:
        """Tell whether dropping this breaker would lose nothing that protects a call."""
        if self._settings.tuning or self._settings.mode_at(now) is not Mode.AUTO:
            return False
        if self.slots_in_use():
            return False
        if self._circuit.state is not State.CLOSED:
            return now - self._circuit.retry_at > ABANDONED_SECONDS
        return now - self._last_error_at > self.policy.window

    # Under the lock.

    def _note(self, counts: Counts, now: float) -> None:
        self._circuit = circuit.observe(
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

    def _fold(self, lane: Lane) -> None:
        if self._pid != os.getpid():
            # The parent's probes are not running here, and the fleet has the parent's evidence.
            self._pid, self._circuit = os.getpid(), self._circuit._replace(leases=())
            self._member.start_afresh(self._circuit)
            self._member.probes.clear()
        while self.dropped_probes:
            self._step(self.dropped_probes.pop(), Outcome(Counts(), 0.0, 0.0))
        if lane.durations:
            counts = self.meter.calls(lane.drain(), lane.ended, self.policy)
            self._step(lane.ticket, Outcome(counts, lane.ended, lane.ended, luck=chance.random()))

    def _step(self, ticket: Ticket, outcome: Outcome) -> None:
        if not ticket.probe and self._settings.mode_at(outcome.ended) is Mode.FORCED_CLOSED:
            ticket = BYSTANDER
        member, probes = self._member, self.around.probes
        after, transition = circuit.settle(self._circuit, ticket, outcome, self.policy)
        if probes:
            if outcome.counts.slow or (member.tally.run and outcome.counts.calls):
                self.news += 1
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
                self.around.recorder.spell(self.subject, spells.OPEN, before.since, now)
            self.news += 1

        judged = self._circuit.state is State.CLOSED and mode in _JUDGED
        ticket = Ticket(self._circuit.generation) if judged else BYSTANDER
        if ticket != self.lane.ticket:
            self._retire_lane(ticket, now)
        lane = self.lane
        lane.slow = self.policy.slow_call or inf
        lane.limit = 0 if circuit.success_may_open(self._circuit, self.policy) else BUFFER
        if not self._admits_all(mode, now):
            lane.shut()

    def _retire_lane(self, ticket: Ticket, now: float) -> None:
        # Calls still running on the old lane see its limit and fold their own successes.
        old, self.lane = self.lane, self._new_lane(ticket)
        old.shut()
        old.limit = 0
        if old.durations:
            late = self.meter.calls(old.drain(), now, self.policy)
            self._circuit = circuit.observe(self._circuit, late, self.policy, now)

    def _new_lane(self, ticket: Ticket) -> Lane:
        lane = Lane(self.around.now, ticket)
        lane.cell = self
        return lane

    def _is_in_fleet(self) -> bool:
        return self.policy.shared and self.around.probes is not None

    def _admits_all(self, mode: Mode, now: float) -> bool:
        if mode in (Mode.FORCED_OPEN, Mode.FORCED_CLOSED):
            return mode is Mode.FORCED_CLOSED
        return circuit.admits_all(self._circuit, self.policy, now)
